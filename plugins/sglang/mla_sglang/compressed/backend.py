"""DeepSeek-V4 and V4.1: one softmax over a window of recent tokens, entries of a compressed cache, and a sink.

SGLang's layer projects, compresses, selects, writes both caches and lists each token's slots. Its backend then calls
FlashMLA, and only that call is replaced.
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


def spec(page_size: int) -> mla.CacheSpec:
    return mla.CacheSpec(page_size, rope_dim=0, dtype=torch.float8_e4m3fn, format=rules.FORMAT)


class Attention:
    """Is called as `flash_mla_with_kvcache` is. Each token comes as a request of one query, with one head of keys."""

    def __init__(self) -> None:
        self._caches: dict[int, mla.KVCache] = {}

    def __call__(
        self,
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
        window, extra = self._cache(k_cache), None
        if extra_k_cache is not None:
            extra = self._cache(extra_k_cache), extra_indices_in_kvcache[:, 0], extra_topk_length
        out = mla.sparse_attention(
            q[:, 0], window, indices[:, 0], lengths=topk_length, extra=extra, sinks=attn_sink, scale=softmax_scale
        )
        return out[:, None], None

    def _cache(self, pages: torch.Tensor) -> mla.KVCache:
        """SGLang makes a new view for each call, and a `KVCache` keeps its bound launches."""
        if (address := pages.data_ptr()) not in self._caches:
            self._caches[address] = mla.KVCache(spec(pages.shape[1]), pages[:, :, 0].view(torch.uint8))
        return self._caches[address]


def replace_flashmla(original: Callable, backend: Any, *args: Any, **options: Any) -> None:
    """The drafter's backends are built here too, and not by the registry."""
    original(backend, *args, **options)
    backend._flash_mla_with_kvcache = Attention()


def prefill_in_place(original: Callable, backend: Any, batch: Any, *, num_qo_tokens: int) -> bool:
    """A prefill then makes a decode's call, and unpacks neither cache."""
    return False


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


BACKEND = "layers.attention.deepseek_v4_backend.DeepseekV4AttnBackend"
HOOKS: dict[str, Callable] = {
    f"{BACKEND}.__init__": replace_flashmla,
    f"{BACKEND}._use_sparse_prefill": prefill_in_place,
    f"{BACKEND}._forward_attention": drop_padding,
    "models.deepseek_v4.MqaAttentionBase._kernel_num_heads": pad_no_heads,
}


def create(runner: Any, create_stock: Callable[[Any], Any]) -> Any:
    _install()
    backend = create_stock(runner)
    if not runner.is_draft_worker:
        heads = next(layer.n_local_heads for layer in runner.model.modules() if hasattr(layer, "attn_sink"))
        _report(spec(backend.token_to_kv_pool.get_swa_key_page_size()), heads, backend.device)
    return backend


@functools.cache
def _install() -> None:
    hooking.apply(HOOKS)


def _report(window: mla.CacheSpec, heads: int, device: torch.device) -> None:
    choice = mla.choose_decode(window, heads, device=device, sparse=True)
    logger.info("%s: %d heads, both caches in %s; %s", NAME, heads, window.format, choice.summary)
    for warning in filter(None, (choice.warning, heads >= rules.MANY_HEADS and rules.SLOWER)):
        logger.warning("%s: %s", NAME, warning)
