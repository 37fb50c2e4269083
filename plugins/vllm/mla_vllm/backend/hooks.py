"""The private names of vLLM that the backend rebinds. Only a flag that names us imports this module."""

from collections.abc import Callable
from typing import Any

import torch

import mla_core as mla
from mla_vllm import NAME, SPARSE_NAME, is_from, wrap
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

for target, hook in HOOKS.items():
    wrap(target, hook)


def adapt(layer: Any) -> None:
    """Readies a loaded layer that took one of our backends. Kimi's module is touched only for Kimi's layers."""
    lora.check(layer)
    layer.impl.adapted = lora.is_adapted(layer)
    if getattr(layer.impl, "our_indexer", False):
        indexer.adapt(layer)
    if not is_from(layer, KIMI):
        return
    for target, hook in KIMI_HOOKS.items():
        wrap(target, hook)
    layer.impl.trial_bytes = 0
    layer.rotary = layer.rotary_emb and fusion.rotary_of(layer.rotary_emb)

    def reserve_once(*unused: Any) -> None:
        """Its first call is the one in which vLLM measures memory, but it does not ask the backend to reserve any."""
        handle.remove()
        layer.impl.reserve_workspace()

    handle = layer.register_forward_pre_hook(reserve_once)
