"""The private names of vLLM that the backend rebinds. Only a flag that names us imports this module."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.forward_context import get_forward_context

import mla_core as mla
from mla_vllm import NAME, SPARSE_NAME, is_from, is_ours, rules, versions
from mla_vllm.backend import fusion, indexer, lora


def _cache_dtype(canonicalize: Callable[..., str], backend: Any, cache_dtype: str) -> str:
    """For a sparse model `fp8` means `fp8_ds_mla`, as it does without the flag."""
    if backend.get_name() == SPARSE_NAME and cache_dtype == "fp8":
        return "fp8_ds_mla"
    return canonicalize(backend, cache_dtype)


def _latent_dtype(choose: Callable[..., Any], projection: Any, fp8_prefill: bool) -> torch.dtype | None:
    """vLLM would cast a cached prefix to the dtype of integer weights. A linear layer quantises its input itself."""
    dtype = choose(projection, fp8_prefill)
    return dtype if dtype is None or dtype.is_floating_point else projection.params_dtype


def _takes_shared_forward(use_mha: Callable[..., bool], layer: Any, metadata: Any) -> bool:
    """DeepSeek-V3.2's own absorbed way knows no adapters. Where this holds, it hands the step to the shared layer's."""
    return getattr(layer.impl, "adapted", False) or use_mha(layer, metadata)


def _kimi_query(
    concatenate: Callable[..., torch.Tensor],
    layer: Any,
    ql_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_c_normed: torch.Tensor,
    k_pe: torch.Tensor,
    positions: torch.Tensor | None,
    cos_sin_cache: torch.Tensor | None,
    slot_mapping: torch.Tensor,
) -> torch.Tensor:
    """Over an FP8 cache, Kimi's own launch rounds the query to FP8 even for a backend that wants 16 bits."""
    impl = layer.impl
    if layer.attn_backend.get_name() != NAME or impl.cache_dtype == impl.query_dtype:
        return concatenate(layer, ql_nope, q_pe, kv_c_normed, k_pe, positions, cos_sin_cache, slot_mapping)
    cache, keys = impl.cache(layer.kv_cache, layer._k_scale), (slot_mapping, kv_c_normed, k_pe.squeeze(1))
    return mla.update_cache(cache, *keys, ql_nope, q_pe, rotary=layer.rotary, positions=positions)


def _one_product(make: Callable[..., None], projection: Any, *args: Any, **kwargs: Any) -> None:
    """At DeepSeek-V3's sizes, vLLM would project up to 16 tokens with one kernel, and more with another."""
    make(projection, *args, **kwargs)
    projection._use_min_latency_gemm = False


def _leave_unstored(normalise_and_store: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    """DeepSeek-V3.2's fused kernel rounds to four bits with an instruction that only Blackwell has."""
    if options.get("mla_kv_cache_dtype") == rules.FOUR_BITS:
        options |= {"mla_kv_cache": None, "mla_kv_cache_dtype": "auto"}
    return normalise_and_store(*args, **options)


def _store_four_bits(
    attend: Callable[..., None],
    layer: Any,
    positions: torch.Tensor,
    q_c: torch.Tensor,
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    index_q: torch.Tensor | None,
    index_k: torch.Tensor | None,
    weights: torch.Tensor | None,
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    *others: Any,
) -> None:
    """That kernel hands the keys back normalised and rotated."""
    context = get_forward_context()
    if layer.kv_cache_dtype == rules.FOUR_BITS and context.attn_metadata is not None:
        slots = context.slot_mapping[layer.layer_name]
        layer.impl.do_kv_cache_update(kv_c, k_pe[:, None], layer.kv_cache, slots, rules.FOUR_BITS, layer._k_scale)
    attend(layer, positions, q_c, q_nope, q_pe, index_q, index_k, weights, kv_c, k_pe, *others)


def _v4_layer(select: Callable[..., type], vllm_config: Any) -> type:
    if not is_ours(vllm_config.attention_config.backend):
        return select(vllm_config)
    return versions.layer_class("deepseek_v4:V4Attention")


def _v41_layer(select: Callable[..., type], vllm_config: Any) -> type:
    if not is_ours(vllm_config.attention_config.backend):
        return select(vllm_config)
    name = "V41FourBitAttention" if _has_four_bits(vllm_config) else "V41Attention"
    return versions.layer_class(f"deepseek_v41:{name}")


def _v41_tokens(by_gpu: Callable[[], bool]) -> bool:
    """Whether V4.1 has its own 528-byte and 288-byte tokens. On Hopper vLLM gives it V4's, and no four bits."""
    return by_gpu() or _has_four_bits(get_current_vllm_config_or_none())


def _has_four_bits(config: Any) -> bool:
    return (
        bool(config) and is_ours(config.attention_config.backend) and config.cache_config.cache_dtype == rules.FOUR_BITS
    )


SHARED, KIMI = "model_executor.layers.attention.mla_attention", "models.kimi_k3.nvidia.mla"
HOOKS: dict[str, Callable[..., Any]] = {
    f"{SHARED}._canonicalize_sparse_mla_kv_cache_dtype": _cache_dtype,
    f"{SHARED}._get_kv_b_proj_input_dtype": _latent_dtype,
    f"{SHARED}.MLAAttention._use_sparse_mha": _takes_shared_forward,
}
KIMI_HOOKS: dict[str, Callable[..., Any]] = {
    f"{KIMI}._get_kv_b_proj_input_dtype": _latent_dtype,
    f"{KIMI}.MultiHeadLatentAttention._decode_concat_cache": _kimi_query,
}
INVARIANCE_HOOKS: dict[str, Callable[..., Any]] = {
    "model_executor.models.deepseek_v2.DeepSeekV2FusedQkvAProjLinear.__init__": _one_product
}
FOUR_BIT_HOOKS: dict[str, Callable[..., Any]] = {
    f"{indexer.LAYER}.fused_norm_rope": _leave_unstored,
    f"{indexer.LAYER}.DeepseekV32Attention._sparse_indexer_and_attn": _store_four_bits,
}
V4_HOOKS: dict[str, Callable[..., Any]] = {"models.deepseek_v4.nvidia.model._select_dsv4_attn_cls": _v4_layer}
V41_HOOKS: dict[str, Callable[..., Any]] = {
    "models.deepseek_v41.nvidia.model._select_dsv4_attn_cls": _v41_layer,
    "models.deepseek_v41.attention._use_v41_mxfp8_kv_record": _v41_tokens,
}


versions.install(HOOKS)


def adapt(layer: Any) -> None:
    """Readies a loaded layer that took one of our backends. Kimi's module is touched only for Kimi's layers."""
    if not hasattr(layer, "impl"):  # DeepSeek-V4's layers attend themselves.
        return layer.report()
    lora.check(layer)
    layer.impl.adapted = lora.is_adapted(layer)
    if getattr(layer.impl, "our_indexer", False):
        indexer.adapt(layer)
    elif layer.kv_cache_dtype == rules.FOUR_BITS and is_from(layer, indexer.LAYER):
        versions.install(FOUR_BIT_HOOKS)
    if not is_from(layer, KIMI):
        return
    versions.install(KIMI_HOOKS)
    layer.impl.trial_bytes = 0
    layer.rotary = layer.rotary_emb and fusion.rotary_of(layer.rotary_emb)

    def reserve_once(*unused: Any) -> None:
        """Its first call is the one in which vLLM measures memory, but it does not ask the backend to reserve any."""
        handle.remove()
        layer.impl.reserve_workspace()

    handle = layer.register_forward_pre_hook(reserve_once)
