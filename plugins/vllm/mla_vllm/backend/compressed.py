"""DeepSeek-V4's attention: one softmax over a window of recent tokens, entries of a compressed cache, and a sink.

vLLM's layer projects, compresses, selects and writes both caches. Only its last step is replaced.
"""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens

import mla_core as mla
from mla_vllm import SPARSE_NAME
from mla_vllm.backend.memory import FP8, CacheViews

logger = init_logger("vllm.mla_core")

FORMATS = {584: "fp8_ds_mla_v4", 528: "fp8_ds_mla_v41", 288: "nvfp4_ds_mla_v41"}  # By a token's bytes.


def spec(page_size: int, token_bytes: int) -> mla.CacheSpec:
    return mla.CacheSpec(page_size, rope_dim=0, dtype=FP8, format=FORMATS[token_bytes])


def _pages(storage: torch.Tensor, _: object) -> mla.KVCache:
    """Kernels take bytes without a further view, so layers whose caches interleave still share a binding."""
    return mla.KVCache(spec(*storage.shape[1:]), storage.view(torch.uint8))


class CompressedAttention:
    """Goes before one of vLLM's layers in a class's bases."""

    attn_sink: torch.Tensor
    compress_ratio: int
    n_local_heads: int
    scale: float
    swa_cache_layer: Any
    topk_indices_buffer: torch.Tensor
    source: str | None  # The layer that owns this one's compressed cache, if it has one.
    token_bytes: tuple[int, int]  # In the window, and in the compressed cache.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.caches = CacheViews(_pages)

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def forward_mqa(self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor) -> None:
        context = get_forward_context()
        if context.attn_metadata is None:
            return self._attend_to_nothing(q, output)
        step = context.attn_metadata[self.swa_cache_layer.prefix]
        decodes, tokens = step.num_decode_tokens, step.num_decode_tokens + step.num_prefill_tokens
        window, extra = self.caches(self.swa_cache_layer.kv_cache, 1.0), None
        if self.source and tokens:
            compressed = self.caches(context.no_compile_layers[self.source].kv_cache, 1.0)
            extra = compressed, *self._entries(step, context.attn_metadata[self.source], tokens)
        for rows, slots, lengths in (
            (slice(0, decodes), step.decode_swa_indices, step.decode_swa_lens),
            (slice(decodes, tokens), step.prefill_swa_indices, step.prefill_swa_lens),
        ):
            if rows.start < rows.stop:
                others = extra and (extra[0], extra[1][rows], extra[2][rows])
                self._attend(q[rows], (window, slots[:, 0], lengths), others, output[rows])

    def _entries(self, step: Any, compressed: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token, the slots of its compressed entries, and how many they are."""
        if self.compress_ratio == 128:  # There is no indexer, and `V4Builder` has listed them all.
            return compressed.c128a_global_decode_topk_indices[:, 0], compressed.c128a_decode_topk_lens
        chosen, page_size = self.topk_indices_buffer[:tokens], compressed.block_size // self.compress_ratio
        requests, table = step.token_to_req_indices, compressed.block_table
        return compute_global_topk_indices_and_lens(chosen, requests, table, page_size, step.is_valid_token)

    def _attend(self, q: torch.Tensor, window: Any, extra: Any, out: torch.Tensor) -> None:
        cache, slots, lengths = window
        mla.sparse_attention(
            q, cache, slots, lengths=lengths, extra=extra, sinks=self.attn_sink, scale=self.scale, out=out
        )

    def _attend_to_nothing(self, q: torch.Tensor, out: torch.Tensor) -> None:
        """While vLLM measures memory there is no cache yet, and empty lists take as much scratch as any."""
        slots, window = torch.zeros_like(self.topk_indices_buffer[: len(q)]), self.swa_cache_layer

        def empty(page_size: int, token_bytes: int) -> Any:
            return mla.KVCache.allocate(spec(page_size, token_bytes), 1, q.device), slots, slots.new_zeros(len(q))

        extra = None
        if self.source:
            extra = empty(window.cache_config.block_size // self.compress_ratio, self.token_bytes[1])
        self._attend(q, empty(window.block_size, self.token_bytes[0]), extra, out)

    def report(self) -> None:
        for cache, size in zip(("window", "compressed cache"), self.token_bytes, strict=True):
            heads, device = self.n_local_heads, self.attn_sink.device
            choice = mla.choose_decode(spec(self.swa_cache_layer.block_size, size), heads, device=device, sparse=True)
            logger.info_once("%s: %d heads, the %s in %s; %s", SPARSE_NAME, heads, cache, FORMATS[size], choice.summary)
            if choice.warning:
                logger.warning_once("%s: %s", SPARSE_NAME, choice.warning)
