"""Absorbed attention over a list of slots for each token.

To the plan and the kernels each token is a request of its own, and its list is a page table with an entry for each key.
"""

from __future__ import annotations

from functools import partial
from typing import Literal, overload

import torch

from mla_core import settings
from mla_core.absorbed import bind, families
from mla_core.absorbed.bind import Options, Queries, Result
from mla_core.absorbed.planner import Planner, most_tokens
from mla_core.cache.kv_cache import KVCache
from mla_core.kernels.common.operands import Query
from mla_core.kernels.common.pieces import Batch, Mode
from mla_core.kernels.plan.lists import Lists as KernelLists
from mla_core.merge import merge_pair
from mla_core.reference import decode as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import MAX_LENGTH, Scale
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate
from mla_core.tuning import decode as tuning

MAX_SLOTS = (1 << 31) - 1
MAX_ENTRIES = 1 << 36  # With 256 more for each list, this keeps the plan's line within 30 bits.

Lists = tuple[KVCache, torch.Tensor, torch.Tensor | None]
"""A cache, each token's slots in it, and how many of those count."""


@overload
def sparse_attention(
    q: Queries,
    cache: KVCache,
    indices: torch.Tensor,
    *,
    scale: float,
    lengths: torch.Tensor | None = None,
    q_scale: Scale | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    return_lse: Literal[False] = False,
    w_uv: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    extra: Lists | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor: ...
@overload
def sparse_attention(
    q: Queries,
    cache: KVCache,
    indices: torch.Tensor,
    *,
    scale: float,
    lengths: torch.Tensor | None = None,
    q_scale: Scale | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    return_lse: Literal[True],
    w_uv: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    extra: Lists | None = None,
    batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]: ...
@opaque(bind.empty_result, writes=("workspace",))
@bound
def sparse_attention(
    q: Queries,
    cache: KVCache,
    indices: torch.Tensor,
    *,
    scale: float,
    lengths: torch.Tensor | None = None,
    q_scale: Scale | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    return_lse: bool = False,
    w_uv: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    extra: Lists | None = None,
    batch_invariant: bool = False,
) -> Result:
    """As `decode`, but token t attends to the slots `indices[t]`, with no mask.

    `indices` is `[T, K]`. An entry that is negative or past the cache's end is skipped and loads nothing; a slot that
    is listed twice counts twice. With `lengths`, `[T]`, only that many of a token's entries are read.

    `extra` is `(cache, indices, lengths or None)`: more keys in the same softmax, from a cache of the same widths.
    `sinks`, float32 `[H]`, adds to each head's softmax one logit, unscaled, that has no value. The LSE includes it.
    With `batch_invariant`, a token's bits depend only on its own query, lists and keys.
    """
    checks.instance("cache", cache, KVCache)
    query, first = bind.check_query(q, cache, "heads", scale, q_scale), bind.parts_of(q)[0]
    options = Options(out, return_lse, w_uv, workspace)
    bind.check_options(q, cache, options)
    (tokens, heads, _), device = first.shape, cache.device
    checks.integer("q's head count", heads, 1)
    checks.integer("q's token count", tokens, 0, most_tokens(heads))
    checks.instance("batch_invariant", batch_invariant, bool)
    own = (cache, indices, lengths)
    _check_lists(own, tokens, "the cache", "indices", "lengths")
    if extra is not None:
        _check_extra(extra, cache, first)
    width = indices.shape[1] + (0 if extra is None else extra[1].shape[1])
    checks.integer("the width of a token's lists", width, 0, MAX_LENGTH)
    checks.integer("the lists' entries for each 64 heads", tokens * -(-heads // 64) * (width + 256), 0, MAX_ENTRIES)
    if sinks is not None:
        checks.tensor("sinks", sinks, (heads,), (torch.float32,), device)

    if devices.uses_reference(device):
        more = {"lengths": lengths, "sinks": sinks, "extra": extra}
        formula = partial(reference.sparse_attention, cache=cache, indices=indices, scale=scale, **more)  # type: ignore[arg-type]
        return bind.run_reference(formula, q, cache, query.scale, options)
    over = partial(_attend, query, first.dtype, batch_invariant)
    if (extra is None and sinks is None) or _joins(query, first.dtype, own, extra, out if w_uv is None else None):
        return over(own, options, sinks, extra)

    def partial_result(lists: Lists, out: torch.Tensor) -> Result:
        return over(lists, Options(out, return_lse=True, w_uv=None, workspace=workspace))

    def attend(out: torch.Tensor | None) -> Result:
        """Each cache gets a kernel of its own. A sink joins in the merge, and so only once."""
        out = bind.empty_result(q, cache) if out is None else out
        other = None if extra is None else partial_result(extra, allocate(out.shape, out.dtype, device))
        merged = merge_pair(partial_result(own, out), other, out, sinks)  # type: ignore[arg-type]
        return merged if return_lse else out

    return bind.run_projected(attend, q, cache, options)


def _attend(
    query: Query,
    query_dtype: torch.dtype,
    batch_invariant: bool,
    own: Lists,
    options: Options,
    sinks: torch.Tensor | None = None,
    extra: Lists | None = None,
) -> Result:
    (cache, indices, lengths), (tokens, heads, _) = own, query.latent.base.shape
    shape = tuning.Shape(cache.spec, heads, query_dtype, sparse=True)
    planner = Planner(cache.spec, heads, tokens, tokens, cache.device)
    mode = Mode(sparse=True, extra=extra is not None, whole=batch_invariant)
    batch = Batch(None, indices, indices.stride(0), heads, tokens * heads, None, cache.capacity, mode)
    lists = KernelLists(lengths, indices.shape[1], sinks=sinks)
    if extra is not None:
        other, slots, counts = extra
        more = (counts, slots.shape[1], slots, slots.stride(0), other.capacity)
        lists = KernelLists(lengths, indices.shape[1], *more, sinks, other.pool)
    return bind.run_kernels(shape, planner, bind.Inputs(batch, query, cache, lists), options)


def _joins(query: Query, query_dtype: torch.dtype, own: Lists, extra: Lists | None, out: torch.Tensor | None) -> bool:
    """Whether one attention kernel takes the sinks and both caches."""
    cache, other = own[0], (extra or own)[0]
    regular = bind.are_regular(query, out, cache, other)
    shape = tuning.Shape(cache.spec, query.latent.base.shape[1], query_dtype, sparse=True, regular=regular)
    family, _ = families.choose(shape, devices.describe(cache.device), settings.kernels())
    return family.joins(cache.spec, None if extra is None else other.spec)


def _check_lists(lists: Lists, tokens: int, *names: str) -> None:
    (cache, indices, lengths), device = lists, lists[0].device
    checks.integer(f"{names[0]}'s slot count", cache.capacity, 0, MAX_SLOTS)
    checks.tensor(names[1], indices, (tokens, "K"), checks.INDICES, device)
    checks.integer(f"the width of {names[1]}", width := indices.shape[1], 0, MAX_LENGTH)
    if lengths is not None:
        checks.tensor(names[2], lengths, (tokens,), checks.INDICES, device)
        if checks.values_wanted(device):
            checks.within(names[2], lengths, 0, width)


def _check_extra(extra: Lists, cache: KVCache, q: torch.Tensor) -> None:
    if not isinstance(extra, tuple | list) or len(extra) != 3:
        raise TypeError(f"extra must be (cache, indices, lengths or None); got {type(extra).__name__}")
    checks.instance("extra[0]", other := extra[0], KVCache)
    got, wanted = (f"{c.spec.latent_dim} + {c.spec.rope_dim} wide, on {c.device}" for c in (other, cache))
    if got != wanted:
        raise ValueError(f"extra[0] is {got}; it must be {wanted}, as cache is")
    if q.dtype not in tuning.query_dtypes(other.spec, devices.describe(cache.device)):
        raise TypeError(f"extra[0] holds {other.spec.dtype}, and so takes no q of {q.dtype}")
    _check_lists(extra, len(q), "extra[0]", "extra[1]", "extra[2]")
