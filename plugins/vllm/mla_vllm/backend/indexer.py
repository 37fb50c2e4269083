"""The core's indexer in place of vLLM's, which needs DeepGEMM and keeps no order among its keys.

DeepSeek-V3.2's CUDA layer keeps its own projections and norms. Its two fused kernels also rotate, quantise and store,
with casts that Triton lacks before SM89. So here the first only normalises, the second does nothing, and the core's
ops do the rest just before the layer attends.
"""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

import mla_core as mla
from mla_vllm import NAME, is_from, rules, versions
from mla_vllm.backend import fusion
from mla_vllm.backend.routing import SHORT_EXTEND

PAGE = rules.INDEXER_PAGE
NO_ANSWER = -2  # Throughout a row of `select_keys`.
LAYER = "models.deepseek_v32.attention"

_switch = SimpleNamespace(is_on=False)


def is_needed() -> bool:
    capability = current_platform.get_device_capability()
    return envs.VLLM_BATCH_INVARIANT or (capability is not None and capability.major < rules.INDEXER_MAJOR)


def refusals(config: VllmConfig, cache_dtype: str | None) -> Iterator[str]:
    if cache_dtype == "fp8_e4m3" and mla.settings.fp8_query():
        yield "MLA_FP8_QUERY is on, but beside the core's indexer the query stays in 16 bits: unset it"
    if (key_dtype := config.attention_config.resolve_indexer_kv_dtype("fp8")) != "fp8":
        yield f"indexer_kv_dtype is {key_dtype}, but the core's indexer has FP8 keys: drop it from --attention-config"


def install() -> None:
    """Before the model is built: vLLM makes a layer's indexer first, and chooses its backend afterwards."""
    versions.install({target: _switched(hook) for target, hook in INDEXER_HOOKS.items()} | WORKER_HOOKS)
    _switch.is_on = True


@functools.cache
def _switched(hook: Callable[..., Any]) -> Callable[..., Any]:
    def call(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return hook(theirs, *args, **kwargs) if _switch.is_on else theirs(*args, **kwargs)

    return call


def _switch_off(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A later engine in this process gets vLLM's indexer back, unless its start calls `install` again."""
    _switch.is_on = False
    start(*args, **kwargs)


def adapt(layer: Any) -> None:
    if not is_from(layer, LAYER):
        raise ValueError(f"the core's indexer reaches only vLLM's CUDA layer, not {type(layer).__name__}: {rules.DROP}")
    layer.rotary, layer.index_rotary = map(fusion.rotary_of, (layer.rotary_emb, layer.indexer_rope_emb))


class Requests(NamedTuple):
    """Neighbours in the batch, as `select_keys` takes them."""

    page_table: torch.Tensor
    kv_lens: torch.Tensor
    query_starts: torch.Tensor
    max_query_len: int


class IndexerBuilder(AttentionMetadataBuilder):
    """A step's metadata is the tokens and requests of each call. Beside a prompt, a decode would get one program."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.decode_len = max_decode_query_len(vllm_config)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> list[tuple[slice, Requests]]:
        batch, short = common_attn_metadata, max(SHORT_EXTEND, self.decode_len)
        decodes, prefills, tokens, _ = split_decodes_and_prefills(batch, short)
        table, lengths, starts = batch.block_table_tensor, batch.seq_lens, batch.query_start_loc
        longest, calls = max(batch.max_query_len, self.decode_len), []
        if decodes:
            requests = Requests(table[:decodes], lengths[:decodes], starts[: decodes + 1], min(longest, short))
            calls.append((slice(tokens), requests))
        if prefills:
            end = decodes + prefills
            requests = Requests(table[decodes:end], lengths[decodes:end], starts[decodes : end + 1] - tokens, longest)
            calls.append((slice(tokens, batch.num_actual_tokens), requests))
        return calls

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The drafter advances the lengths in place, and `select_keys` plans at each call."""


class IndexerBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return f"{NAME}_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return IndexerBuilder

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("the indexer's cache has no attention of its own")

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE]  # As vLLM's own: a page's size decides where its scales lie.

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def _settings_only(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The layer only reads two of its settings. The real one asks for DeepGEMM, and has an FP8 kernel compiled."""
    return SimpleNamespace(topk_backend=None, logits_dtype=None)


def _backend(theirs: Callable[..., type], cache: Any) -> type:
    return IndexerBackend


def _trial_page(keys: torch.Tensor) -> torch.Tensor:
    """While vLLM measures memory, there is no cache. The ops run all the same, so that no request waits for Triton."""
    return keys.new_zeros(1, PAGE, keys.shape[-1] + 4, dtype=torch.uint8)


def _no_slot(keys: torch.Tensor) -> torch.Tensor:
    return keys.new_full((1,), -1, dtype=torch.int64)


def _normalise(
    normalise_and_store: Callable[..., torch.Tensor],
    *operands: Any,
    slot_mapping: torch.Tensor | None = None,
    indexer_slot_mapping: torch.Tensor | None = None,
    indexer_k_cache: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """Given no cache, vLLM's kernel holds no FP8 type, and hands the index key back normalised and rotated."""
    k_rope, index_key = operands[7], operands[9]
    options.pop("k_pe_out").copy_(k_rope)  # Not yet rotated.
    if index_key is not None:
        index_key = options["index_k_out"] = torch.empty_like(index_key, dtype=torch.float32)
    q = normalise_and_store(*operands, **options | {"mla_kv_cache": None, "mla_kv_cache_dtype": "auto"})
    if index_key is not None:
        slots = slot_mapping if indexer_slot_mapping is None else indexer_slot_mapping
        if indexer_k_cache is None or slots is None:
            indexer_k_cache, slots = _trial_page(index_key), _no_slot(index_key)
        mla.write_index_keys(indexer_k_cache, slots[: len(index_key)], index_key)
    return q


def _pass_queries_on(
    rotate_and_quantise: Callable[..., Any],
    positions: torch.Tensor,
    q_pe: torch.Tensor,
    q_pe_cos_sin_cache: torch.Tensor,
    index_q: torch.Tensor | None,
    index_q_cos_sin_cache: torch.Tensor | None,
    ql_nope: torch.Tensor,
    q_scale: torch.Tensor,
    index_weights: torch.Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    return index_q, index_weights, q_pe


def _rotate_and_store(
    attend: Callable[..., None],
    layer: Any,
    positions: torch.Tensor,
    q_c: torch.Tensor,
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    index_q: torch.Tensor | None,
    index_k: None,
    weights: torch.Tensor | None,
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    *others: Any,
) -> None:
    """It rotates in place, so `q_pe` is also rotated where it comes again among the `others`."""
    metadata, _, kv_cache, slots = get_attention_context(layer.layer_name)
    if metadata is None:
        cache, slots = mla.KVCache.allocate(layer.impl.spec(PAGE), 1, kv_c.device, layer._k_scale), _no_slot(kv_c)
    else:
        cache = layer.impl.cache(kv_cache, layer._k_scale)
    mla.update_cache_(cache, slots[: len(q_pe)], kv_c, k_pe, q_pe, rotary=layer.rotary, positions=positions)
    if index_q is not None and weights is not None:  # With no slots and a spare key, the update only rotates.
        rope = index_q[..., : layer.qk_rope_head_dim]
        mla.update_cache_(cache, slots[:0], kv_c, k_pe.clone(), rope, rotary=layer.index_rotary, positions=positions)
        index_q, weights = mla.quantise_index_query(index_q, weights, scale=index_q.shape[1:].numel() ** -0.5)
    attend(layer, positions, q_c, q_nope, q_pe, index_q, index_k, weights, kv_c, k_pe, *others)


def _select(
    theirs: Callable[..., Any],
    hidden_states: torch.Tensor,
    k_cache_prefix: str,
    kv_cache: torch.Tensor,
    q_quant: torch.Tensor,
    q_scale: None,
    k: None,
    weights: torch.Tensor,
    quant_block_size: int,
    scale_fmt: str,
    topk_tokens: int,
    head_dim: int,
    max_model_len: int,
    total_seq_lens: int,
    topk_indices_buffer: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    calls = get_attention_context(k_cache_prefix)[0]
    if calls is None:  # While vLLM measures memory, an empty request takes as much scratch as any.
        kv_cache, zeros = _trial_page(q_quant), topk_indices_buffer.new_zeros
        calls = [(slice(len(q_quant)), Requests(zeros(1, -(-max_model_len // PAGE)), zeros(1), zeros(2), 1))]
    for rows, requests in calls:
        positions = mla.select_keys(q_quant[rows], weights[rows], kv_cache, *requests, top_k=topk_tokens)
        topk_indices_buffer[rows] = positions


INDEXER_HOOKS: dict[str, Callable[..., Any]] = {
    f"{LAYER}.SparseAttnIndexer": _settings_only,
    f"{LAYER}.DeepseekV32IndexerCache.get_attn_backend": _backend,
    f"{LAYER}.fused_norm_rope": _normalise,
    f"{LAYER}.fused_q": _pass_queries_on,
    f"{LAYER}.DeepseekV32Attention._sparse_indexer_and_attn": _rotate_and_store,
    f"{LAYER}.sparse_attn_indexer": _select,
}
WORKER_HOOKS: dict[str, Callable[..., Any]] = {"v1.worker.worker_base.WorkerBase.__init__": _switch_off}
