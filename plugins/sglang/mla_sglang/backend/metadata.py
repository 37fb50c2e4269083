"""One step's lengths and pages, and the core's plan for whichever path the step takes."""

import functools
from typing import Any, NamedTuple

import torch

import mla_core as mla


class Keys(NamedTuple):
    """Keys that a step's queries see: the arguments of `MetadataBuilder.build`."""

    page_table: torch.Tensor
    kv_lens: torch.Tensor
    query_starts: torch.Tensor
    max_query_len: int
    causal: bool = True
    tree_mask: torch.Tensor | None = None


class Metadata:
    """Copies what it needs of the batch at once, since the overlap scheduler goes on to change its tables.

    Nothing of the absorbed path waits for the device, so a graph can hold all of it.
    """

    def __init__(self, backend: Any, batch: Any) -> None:
        self.backend, self.slot_table = backend, backend.req_to_token_pool.req_to_token
        self.host_lens: tuple[list[int], list[int]] | None = None  # A prefill's new tokens and prefixes.
        self._steps: list[mla.Step] = []
        self._own_slots: torch.Tensor | None = None
        mode, rows, lens = batch.forward_mode, batch.req_pool_indices, batch.seq_lens
        if mode.is_extend_without_speculative():
            self.host_lens = batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu
            self.uses_adapters = uses_adapters(backend, batch)
            starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
            # An idle data-parallel rank makes up one request as long as the step, which a row may not hold.
            kv_lens = lens.clamp(max=self.slot_table.shape[1])
            self.parts = [Keys(*self._pages(rows, kv_lens), starts, int(max(batch.extend_seq_lens_cpu)))]
        elif mode.is_target_verify():
            self.parts = [self._verify(rows, lens, batch.spec_info.draft_token_num)]
        elif backend.ahead and backend.branches > 1:
            self.parts = self._trunk_and_branches(rows, lens)
        else:
            width = batch.spec_info.num_tokens_per_req if mode.is_draft_extend_v2() else 1
            self.parts = [_uniform(*self._pages(rows, lens + backend.ahead), width)]

    def _pages(self, rows: torch.Tensor, kv_lens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Under --dcp-size, one of SGLang's pages is a page on each rank, all with the same number."""
        shard = self.backend.shard
        page_size = self.backend.spec.page_size * (shard.world if shard else 1)
        return mla.page_table_from_slots(self.slot_table, rows, kv_lens, page_size), kv_lens

    def own_slots(self, batch: Any) -> torch.Tensor:
        """Where this rank stores the new tokens. Under --dcp-size the ranks take SGLang's slots in turn."""
        slots, shard = batch.out_cache_loc, self.backend.shard
        if shard is None:
            return slots
        if self._own_slots is None:
            self._own_slots = torch.where(slots % shard.world == shard.rank, slots // shard.world, -1)
        return self._own_slots

    def _verify(self, rows: torch.Tensor, lens: torch.Tensor, drafts: int) -> Keys:
        """The drafter writes a tree's mask straight into the backend's buffer; a graph's batch holds a stale one."""
        keys = _uniform(*self._pages(rows, lens + drafts), drafts)
        if self.backend.branches == 1:
            return keys
        mask = self.backend.verify_mask.buffer.view(-1, drafts)[: len(lens) * drafts]
        return keys._replace(tree_mask=mla.pack_tree_mask(mask))

    def _trunk_and_branches(self, rows: torch.Tensor, lens: torch.Tensor) -> list[Keys]:
        """While a tree is drafted, its branches share the request's full pages, which are read once for all.

        After those, each branch has pages of its own: a copy of the request's last tokens, and room for its drafts.
        """
        backend, page_size = self.backend, self.backend.spec.page_size
        count = functools.partial(torch.arange, device=lens.device)
        tail = lens % page_size
        trunk = _uniform(*self._pages(rows, lens - tail), backend.branches)._replace(causal=False)
        room = (tail + backend.draft_steps + page_size - 1) // page_size * page_size
        firsts = trunk.kv_lens[:, None] + room[:, None] * count(backend.branches)
        positions = firsts[..., None] + count(0, page_size - 1 + backend.ahead, page_size)
        slots = self.slot_table[rows[:, None, None], positions.clamp(max=self.slot_table.shape[1] - 1)]
        kv_lens = (tail + backend.ahead).repeat_interleave(backend.branches)
        return [trunk, _uniform(slots.flatten(0, 1) // page_size, kv_lens, 1)]

    def steps(self, tokens: int) -> list[mla.Step]:
        """The first layer plans for all: only it knows to how many tokens the batch has been padded."""
        if not self._steps:
            for part, keys in enumerate(self.parts):
                size = 1 << (max(tokens, len(keys.kv_lens)) - 1).bit_length()  # A few builders serve all batches.
                self._steps.append(self.backend.builder(part, size).build(**keys._asdict(), shard=self.backend.shard))
        return self._steps

    @functools.cached_property
    def shared_prefixes(self) -> list[tuple[list[int], int]]:
        """Finding them may wait for the device."""
        assert self.host_lens
        backend, table = self.backend, self.parts[0].page_table
        return mla.find_shared_prefixes(backend.spec, table, sharable(backend, *self.host_lens), heads=backend.heads)

    @functools.cached_property
    def extend_plan(self) -> mla.ExtendPlan:
        assert self.host_lens
        batch = self.backend.spec, self.parts[0].page_table, *self.host_lens
        return mla.ExtendPlan(*batch, heads=self.backend.heads, shared_prefixes=self.shared_prefixes)

    @functools.cached_property
    def expands(self) -> bool:
        if self.host_lens is None or not can_expand(self.backend, self.host_lens[1], self.uses_adapters):
            return False
        return should_expand(self.backend, *self.host_lens, self.shared_prefixes)


def _uniform(page_table: torch.Tensor, kv_lens: torch.Tensor, width: int) -> Keys:
    starts = torch.arange(0, (len(kv_lens) + 1) * width, width, dtype=torch.int32, device=kv_lens.device)
    return Keys(page_table, kv_lens, starts, width)


def count_pairs(query_lens: list[int], prefix_lens: list[int]) -> int:
    return sum(new * (prefix + new) for new, prefix in zip(query_lens, prefix_lens, strict=True))


def uses_adapters(backend: Any, batch: Any) -> bool:
    """Whether LoRA may change the up-projection for any of the batch's requests."""
    return backend.has_adapters and any(batch.lora_ids or ())


def sharable(backend: Any, news: list[int], prefixes: list[int]) -> list[int]:
    """The prefixes worth comparing. The decodes of a mixed batch would make every step wait."""
    return [prefix if backend.shares_prefixes and new > 1 else 0 for new, prefix in zip(news, prefixes, strict=True)]


def can_expand(backend: Any, prefixes: list[int], adapters: bool) -> bool:
    """Not cached tokens if other ranks hold some, or with adapters, which SGLang picks for new tokens only."""
    return backend.head_dims is not None and not ((adapters or backend.shard) and any(prefixes))


def should_expand(backend: Any, news: list[int], prefixes: list[int], shared_prefixes: Any = None) -> bool:
    """A batch takes one path."""
    sizes = {"heads": backend.heads, "nope_dim": backend.head_dims[0], "value_dim": backend.head_dims[1]}
    among = [0, len(news)]
    return mla.count_absorbed(backend.spec, news, prefixes, **sizes, shared_prefixes=shared_prefixes, among=among) == 0
