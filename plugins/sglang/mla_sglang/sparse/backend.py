"""Puts the core's kernels into SGLang's `dsa` backend, which keeps its tables and the indexer.

Of that backend's routes, FlashAttention's hands over just what `sparse_attention` takes: the query in two parts, the
pool's own rows, and each token's slots and their count. So every phase is sent down that route, and its end is hooked.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

import mla_core as mla
from mla_sglang import NAME, hooking
from mla_sglang.backend import layers
from mla_sglang.sparse import queries, rules
from mla_sglang.sparse.memory import Caches

logger = logging.getLogger(__name__)

ROUTE = "fa3"


def create(runner: Any, create_stock: Callable[[Any], Any]) -> Any:
    _install()
    backend = create_stock(runner)
    if not runner.is_draft_worker:
        _warm_up(backend, runner.model_config)
    return backend


def take_one_route(original: Callable, backend: Any, model_runner: Any, *args: Any, **options: Any) -> None:
    """The arguments keep SGLang's default routes, so the cache has the format that it would have without the flag."""
    original(backend, model_runner, *args, **options)
    backend.dsa_prefill_impl = backend.dsa_decode_impl = ROUTE
    backend.core_caches = Caches(backend)
    found = layers.find(model_runner.model)
    if any(layer.has_adapters for layer in found):
        backend.supports_mha_one_shot = False  # It expands cached tokens too, and LoRA takes any rows for new ones.
    queries.prepare_under_the_indexer(found)


def attend_to_lists(
    original: Callable,
    backend: Any,
    *,
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    sm_scale: float,
    **unused: Any,
) -> torch.Tensor:
    """The table has a page of one token for each chosen key."""
    if more := len(q_nope) - len(cache_seqlens):  # A graph or an exchange between ranks has padded one of them.
        cache_seqlens = torch.nn.functional.pad(cache_seqlens, (0, more)) if more > 0 else cache_seqlens[:more]
    cache = backend.core_caches.over(kv_cache)
    return mla.sparse_attention((q_nope, q_rope), cache, page_table, lengths=cache_seqlens, scale=sm_scale)


def attend_expanded(
    original: Callable,
    backend: Any,
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer: Any,
    metadata: Any,
    **unused: Any,
) -> torch.Tensor:
    """SGLang expands a batch of prefills if none has more keys than the indexer would keep."""
    q, k, v = (x.view(len(x), layer.tp_q_head_num, -1) for x in (q, k, v))
    return mla.prefill(q, k, v, metadata.cu_seqlens_q, metadata.cu_seqlens_k, scale=layer.scaling)


BACKEND = "layers.attention.dsa_backend.DeepseekSparseAttnBackend"  # The drafter builds this class by itself.
LAYER = "models.deepseek_common.attention_forward_methods.forward_mla.DeepseekMLAForwardMixin"
HOOKS: dict[str, Callable] = {
    f"{BACKEND}.__init__": take_one_route,
    f"{BACKEND}._forward_fa3": attend_to_lists,
    f"{BACKEND}._forward_standard_mha": attend_expanded,
    f"{LAYER}._absorb_q": queries.update_and_absorb,
    f"{LAYER}._fuse_rope_for_trtllm_mla": queries.is_rotated,
}


@functools.cache
def _install() -> None:
    hooking.apply(HOOKS)


def _warm_up(backend: Any, model: Any) -> None:
    cache = mla.KVCache.allocate(backend.core_caches.spec, 1, backend.device)
    builder = mla.MetadataBuilder(cache.spec, backend.local_num_q_heads, 1, 1, backend.device)
    choice = mla.warm_up(cache, builder, model.dtype, head_dims=(model.qk_nope_head_dim, model.v_head_dim), sparse=True)
    logger.info("%s: the top %d keys; %s", NAME, backend.dsa_index_topk, choice.summary)
    is_slower = builder.heads >= rules.MANY_HEADS and not cache.spec.is_packed
    for warning in filter(None, (choice.warning, is_slower and rules.SLOWER)):
        logger.warning("%s: %s", NAME, warning)
