"""A step's plan: built once on the device, used by every layer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from mla_core import settings
from mla_core.absorbed.planner import Planner, check_sizes
from mla_core.absorbed.shard import WHOLE, Shard, local_lengths
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.common.pieces import Mode
from mla_core.kernels.plan.requests import ALL, CAUSAL, TREE, Requests
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import MAX_LENGTH
from mla_core.runtime.compile import opaque
from mla_core.runtime.composite import Composite

MAX_TREE_TOKENS = 64


@dataclass(frozen=True, eq=False)
class Step(Composite):
    """A planned batch, for every layer's `decode`. It refers to its inputs, and lasts until the builder's next one."""

    builder: MetadataBuilder
    page_table: torch.Tensor
    kv_lens: torch.Tensor
    query_starts: torch.Tensor
    max_query_len: int
    causal: bool
    tree_mask: torch.Tensor | None
    shard: Shard

    @cached_property
    def mode(self) -> Mode:
        builder, shard = self.builder, self.shard
        sharing = builder.shares_prefixes and shard.world == 1
        return Mode(shard.world, shard.interleave, builder.batch_invariant, sharing=sharing)

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """What the plan was made from. Steps that agree in this can use one another's plan."""
        addresses = self.page_table.data_ptr(), self.kv_lens.data_ptr(), self.query_starts.data_ptr()
        return *addresses, self.page_table.shape, self.causal, self.tree_mask is None, self.shard


class MetadataBuilder(Planner, Composite):
    """Plans each step for `decode`. It holds one plan, in a buffer that never moves, and no scratch.

    `heads` is the query's head count as `decode` will get it. `max_requests` and `max_tokens` bound a
    step's requests and query tokens, padding included. With `batch_invariant`, the bits of a row depend only on its
    own query and keys. With `share_prefixes`, requests whose tables begin with the same pages read those once.
    """

    # The `identity` of the latest step. A compiled graph may move tensors, so None stands for any.
    planned: tuple[object, ...] | None = None
    planned_query_len = 0
    # Under MLA_CHECK, copies of what it planned from. Once a graph holds `build`, a replay may plan unseen.
    _copies: tuple[torch.Tensor, ...] = ()
    _captured = False

    def __init__(
        self,
        spec: CacheSpec,
        heads: int,
        max_requests: int,
        max_tokens: int,
        device: torch.device | str = "cuda",
        *,
        batch_invariant: bool = False,
        share_prefixes: bool = False,
    ) -> None:
        check_sizes(spec, heads, max_requests, max_tokens, batch_invariant, share_prefixes)
        super().__init__(
            spec, heads, max_requests, max_tokens, devices.resolve(device), batch_invariant, share_prefixes
        )
        # Zeros, because a `build` that is captured has not run yet.
        self.plan = torch.zeros(self.plan_shape, dtype=torch.int32, device=self.device)
        self._fields = tuple(vars(self))  # All but which step is the latest.
        self.planned = ()

    def _traced_step(self, causal: bool = True, tree_mask: Any = None, shard: Any = None, **inputs: Any) -> Step:
        self.planned, self.planned_query_len, self._copies = None, 0, ()
        return Step(self, causal=causal, tree_mask=tree_mask, shard=WHOLE if shard is None else shard, **inputs)

    @opaque(_traced_step, writes=("plan", "split_counts", "groups"))
    def build(
        self,
        page_table: torch.Tensor,
        kv_lens: torch.Tensor,
        query_starts: torch.Tensor,
        max_query_len: int,
        *,
        causal: bool = True,
        tree_mask: torch.Tensor | None = None,
        shard: Shard | None = None,
    ) -> Step:
        """Plans a step on the device, with no sync and no new buffer.

        `page_table` is `[requests, pages]`, `kv_lens` is `[requests]` and includes the new tokens, and request i
        has the query tokens from `query_starts[i]` to `query_starts[i + 1]`: at most `max_query_len` of them.

        `tree_mask` is int64 `[tokens]`: bit j says that a token sees its request's new token j. Under a `shard`,
        `kv_lens` stay global and `page_table` is this rank's.
        """
        shard = WHOLE if shard is None else shard
        step = Step(self, page_table, kv_lens, query_starts, max_query_len, causal, tree_mask, shard)
        self._plan(step)
        self.planned, self.planned_query_len = step.identity, max_query_len
        self._captured |= self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        is_watched = settings.check_values() and not self._captured
        planned_from = (kv_lens, query_starts, page_table)[: 3 if step.mode.sharing else 2]
        self._copies = tuple(tensor.clone() for tensor in planned_from) if is_watched else ()
        return step

    @bound
    def _plan(self, step: Step) -> None:
        self._check(step)
        (size, width), tree_mask = step.page_table.shape, step.tree_mask
        max_length = min(width * self.spec.page_size, MAX_LENGTH)
        if checks.values_wanted(self.device):
            self._check_values(step, max_length)
        if not self.uses_reference:
            max_offset = self.max_tokens if tree_mask is None else min(self.max_tokens, len(tree_mask))
            bounds = (self.max_tokens, min(step.max_query_len, max_offset), max_length)
            rule = TREE if tree_mask is not None else CAUSAL if step.causal else ALL
            mask = (rule.value, step.shard.rank * step.shard.interleave, max_offset)
            requests = Requests(step.kv_lens, step.query_starts, size, self.heads, *bounds, *mask)
            self.deal(self.plan, requests, step.mode, step.page_table)

    def _check(self, step: Step) -> None:
        size = checks.requests(step.page_table, step.kv_lens, step.query_starts, step.max_query_len, self.device)
        checks.instance("causal", step.causal, bool)
        checks.instance("shard", step.shard, Shard)
        if size > self.max_requests:
            raise ValueError(f"page_table has {size} requests; the builder's max_requests is {self.max_requests}")
        if step.tree_mask is not None:
            checks.tensor("tree_mask", step.tree_mask, ("tokens",), (torch.int64,), self.device)
            checks.integer("max_query_len, with a tree_mask,", step.max_query_len, 0, MAX_TREE_TOKENS)
            if not step.causal:
                raise ValueError("tree_mask is given with causal=False; each is a mask of its own, so give only one")

    def _check_values(self, step: Step, max_length: int) -> None:
        if step.shard.world == 1:
            checks.within("kv_lens", step.kv_lens, 0, max_length)
        else:
            checks.within("kv_lens", step.kv_lens, 0, MAX_LENGTH)
            checks.within("this rank's share of kv_lens", local_lengths(step.kv_lens, step.shard), 0, max_length)
        starts = step.query_starts
        checks.within("query_starts (bounded by max_tokens)", starts, 0, self.max_tokens)
        if step.tree_mask is not None:
            checks.within("query_starts (bounded by tree_mask's tokens)", starts, 0, len(step.tree_mask))
        checks.within("query_starts.diff() (bounded by max_query_len)", starts.diff(), 0, step.max_query_len)


def check_unchanged(step: Step) -> None:
    """The plan holds the lengths and the groups as they were, so a later change would read wrong keys in silence."""
    for name, copy in zip(("kv_lens", "query_starts", "page_table"), step.builder._copies, strict=False):
        if not torch.equal(getattr(step, name), copy):
            raise ValueError(f"{name} has changed since build; build the step again after each change")
