"""Absorbed attention over a list of slots for each token.

To the plan and the kernels each token is a request of its own, and its list is a page table with an entry for each key.
"""

from __future__ import annotations

from functools import partial
from typing import Literal, overload

import torch

from mla_core.absorbed import bind
from mla_core.absorbed.bind import Queries, Result
from mla_core.absorbed.planner import Planner, most_tokens
from mla_core.cache.kv_cache import KVCache
from mla_core.kernels.common.pieces import Batch, Mode
from mla_core.kernels.plan.requests import ALL, Requests
from mla_core.reference import decode as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import MAX_LENGTH, Scale
from mla_core.runtime.compile import opaque
from mla_core.tuning import decode as tuning

MAX_SLOTS = (1 << 31) - 1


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
) -> Result:
    """As `decode`, but token t attends to the slots `indices[t]`, with no mask.

    `indices` is `[T, K]`. An entry that is negative or past the cache's end is skipped and loads nothing; a slot that
    is listed twice counts twice. With `lengths`, `[T]`, only that many of a token's entries are read.
    """
    checks.instance("cache", cache, KVCache)
    query, first = bind.check_query(q, cache, "heads", scale, q_scale), bind.parts_of(q)[0]
    bind.check_outputs(q, cache, out, workspace)
    (tokens, heads, _), device, slots = first.shape, cache.device, cache.capacity
    checks.integer("q's head count", heads, 1)
    checks.integer("q's token count", tokens, 0, most_tokens(heads))
    checks.integer("the cache's slot count", slots, 0, MAX_SLOTS)
    checks.tensor("indices", indices, (tokens, "K"), checks.INDICES, device)
    checks.integer("the width of indices", width := indices.shape[1], 0, MAX_LENGTH)
    if lengths is not None:
        checks.tensor("lengths", lengths, (tokens,), checks.INDICES, device)
        if checks.values_wanted(device):
            checks.within("lengths", lengths, 0, width)

    if devices.uses_reference(device):
        out = bind.empty_result(q, cache) if out is None else out
        formula = partial(reference.sparse_attention, cache=cache, indices=indices, scale=scale, lengths=lengths)
        return bind.run_reference(formula, q, query.scale, out, return_lse)
    shape = tuning.Shape(cache.spec, heads, first.dtype, sparse=True)
    planner = Planner(cache.spec, heads, tokens, tokens, device)
    batch = Batch(None, indices, indices.stride(0), heads, tokens * heads, None, slots, Mode(sparse=True))
    requests = Requests(lengths, None, tokens, heads, tokens, 1, width, ALL.value, 0, tokens)
    return bind.run_kernels(shape, query, cache, planner, batch, out, workspace, return_lse, unplanned=requests)
