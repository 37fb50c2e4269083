"""DeepSeek-V4 and V4.1: one softmax over a window of recent tokens, entries of a compressed cache, and a sink.

SGLang projects, compresses, selects, writes both caches and lists each token's slots. Then it calls one of FlashMLA's
two kernels, and only those calls are replaced.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

import mla_core as mla
from mla_sglang import NAME, hooking
from mla_sglang.compressed import rules

logger = logging.getLogger(__name__)

UNPACKED = mla.CacheSpec(page_size=1, rope_dim=0)

# A `KVCache` keeps its bound launches, but SGLang makes a new view for each call. So each is found by its address.
_pools: dict[int, mla.KVCache] = {}
_scratch: dict[int, mla.KVCache] = {}


def attend_in_place(
    original: Callable,
    *,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    indices: torch.Tensor,
    topk_length: torch.Tensor,
    extra_k_cache: torch.Tensor | None,
    extra_indices_in_kvcache: torch.Tensor,
    extra_topk_length: torch.Tensor,
    attn_sink: torch.Tensor,
    softmax_scale: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """For decodes and drafts. Each token comes as a request of one query, with one head of keys."""
    window, extra = _pool(k_cache), None
    if extra_k_cache is not None:
        extra = _pool(extra_k_cache), extra_indices_in_kvcache[:, 0], extra_topk_length
    out = mla.sparse_attention(
        q[:, 0], window, indices[:, 0], lengths=topk_length, extra=extra, sinks=attn_sink, scale=softmax_scale
    )
    return out[:, None], None


def attend_unpacked(
    original: Callable,
    *,
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    topk_length: torch.Tensor,
    attn_sink: torch.Tensor,
    sm_scale: float,
    **_: Any,
) -> tuple[torch.Tensor, None, None]:
    """A prefill's many tokens repay unpacking both caches once. `kv` begins a buffer that SGLang may replace."""
    if (address := kv.data_ptr()) not in _scratch:
        _scratch.clear()
        _scratch[address] = mla.KVCache(UNPACKED, kv.new_empty(0).set_(kv.untyped_storage()).view(-1, *kv.shape[1:]))
    keys = _scratch[address]
    out = mla.sparse_attention(q, keys, indices[:, 0], lengths=topk_length, sinks=attn_sink, scale=sm_scale)
    return out, None, None


def pad_no_heads(original: Callable, layer: Any, tokens: int) -> int:
    return layer.n_local_heads


def drop_padding(
    original: Callable, backend: Any, q: Any, k: Any, v: Any, layer: Any, *args: Any, attn_sink: Any, **options: Any
) -> torch.Tensor:
    """DSpark's layer pads without asking, and takes a result of either width."""
    heads = layer.tp_q_head_num
    if q.shape[1] > heads:
        q, attn_sink = q[:, :heads], attn_sink[:heads]
    return original(backend, q, k, v, layer, *args, attn_sink=attn_sink, **options)


FLASHMLA: dict[str, Callable] = {"flash_mla_with_kvcache": attend_in_place, "flash_mla_sparse_fwd": attend_unpacked}
HOOKS: dict[str, Callable] = {
    "layers.attention.deepseek_v4_backend.DeepseekV4AttnBackend._forward_attention": drop_padding,
    "models.deepseek_v4.MqaAttentionBase._kernel_num_heads": pad_no_heads,
}


def create(runner: Any, create_stock: Callable[[Any], Any]) -> Any:
    _install()
    backend = create_stock(runner)
    if not runner.is_draft_worker:
        heads = next(layer.n_local_heads for layer in runner.model.modules() if hasattr(layer, "attn_sink"))
        _warm_up_prefill(heads, backend.device)
        _report(_packed(backend.token_to_kv_pool.get_swa_key_page_size()), heads, backend.device)
    return backend


@functools.cache
def _install() -> None:
    hooking.apply(HOOKS)
    hooking.apply(FLASHMLA, below="sglang.kernels.ops.attention.flash_mla_interface")


def _packed(page_size: int) -> mla.CacheSpec:
    return mla.CacheSpec(page_size, rope_dim=0, dtype=torch.float8_e4m3fn, format=rules.FORMAT)


def _pool(pages: torch.Tensor) -> mla.KVCache:
    if (address := pages.data_ptr()) not in _pools:
        _pools[address] = mla.KVCache(_packed(pages.shape[1]), pages[:, :, 0].view(torch.uint8))
    return _pools[address]


def _warm_up_prefill(heads: int, device: torch.device) -> None:
    """A decode's kernels compile as its graphs are captured."""
    q = torch.zeros(1, heads, UNPACKED.width, dtype=torch.bfloat16, device=device)
    sinks, no_keys = torch.zeros(heads, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    keys = mla.KVCache.allocate(UNPACKED, 1, device)
    mla.sparse_attention(q, keys, no_keys[None], lengths=no_keys, sinks=sinks, scale=1.0)


def _report(window: mla.CacheSpec, heads: int, device: torch.device) -> None:
    choice = mla.choose_decode(window, heads, device=device, sparse=True)
    logger.info("%s: %d heads, both caches in %s; %s", NAME, heads, window.format, choice.summary)
    for warning in filter(None, (choice.warning, heads >= rules.MANY_HEADS and rules.SLOWER)):
        logger.warning("%s: %s", NAME, warning)
