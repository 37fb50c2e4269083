"""One step's lengths and pages, and the core's plan for whichever path the step takes."""

import functools
from typing import Any

import torch

import mla_core as mla


class Metadata:
    """Copies what it needs of the batch at once, since the overlap scheduler goes on to change its tables.

    Nothing here waits for the device or outlives the step, so a graph can hold all of it.
    """

    def __init__(self, batch: Any, slot_table: torch.Tensor, spec: mla.CacheSpec, model: Any, heads: int, ahead: int):
        """`ahead` counts the draft tokens that a decode sees beyond the batch's lengths."""
        self.spec, self.model, self.heads = spec, model, heads
        self._step: mla.Step | None = None
        self.host_lens: tuple[list[int], list[int]] | None = None  # A prefill's new tokens and prefixes.
        mode, lens = batch.forward_mode, batch.seq_lens
        if mode.is_extend_without_speculative():
            self.host_lens = batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu
            self.max_query_len = int(max(batch.extend_seq_lens_cpu))
            self.query_starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        else:
            if mode.is_target_verify():
                width = ahead = batch.spec_info.draft_token_num
            else:
                width = batch.spec_info.num_tokens_per_req if mode.is_draft_extend_v2() else 1
            self.max_query_len = width
            self.query_starts = torch.arange(0, (len(lens) + 1) * width, width, dtype=torch.int32, device=lens.device)
        self.kv_lens = lens + ahead
        self.page_table = mla.page_table_from_slots(slot_table, batch.req_pool_indices, self.kv_lens, spec.page_size)

    def step(self, tokens: int) -> mla.Step:
        """The first layer plans for all: only it knows to how many tokens the batch has been padded."""
        if self._step is None:
            builder = mla.MetadataBuilder(self.spec, self.heads, len(self.kv_lens), tokens, self.kv_lens.device)
            self._step = builder.build(self.page_table, self.kv_lens, self.query_starts, self.max_query_len)
        return self._step

    @functools.cached_property
    def extend_plan(self) -> mla.ExtendPlan:
        assert self.host_lens
        return mla.ExtendPlan(self.spec, self.page_table, *self.host_lens, heads=self.heads)

    @functools.cached_property
    def expands(self) -> bool:
        return self.host_lens is not None and expanding_is_cheaper(self.spec, self.model, self.heads, *self.host_lens)


def count_pairs(query_lens: list[int], prefix_lens: list[int]) -> int:
    return sum(new * (prefix + new) for new, prefix in zip(query_lens, prefix_lens, strict=True))


def expanding_is_cheaper(spec: mla.CacheSpec, model: Any, heads: int, news: list[int], prefixes: list[int]) -> bool:
    """A batch takes one path. It is judged as one request, with as many queries as its average key meets."""
    queries = count_pairs(news, prefixes) // (sum(news) + sum(prefixes))
    sizes = {"heads": heads, "nope_dim": model.qk_nope_head_dim, "value_dim": model.v_head_dim}
    return not mla.decode_is_cheaper(spec, queries, sum(prefixes), **sizes)
