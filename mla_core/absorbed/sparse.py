"""Absorbed attention over a list of slots for each token.

To the plan and the kernels each token is a request of its own, and its list is a page table with an entry for each key.
"""

from __future__ import annotations

from typing import Literal, overload

import torch

from mla_core.absorbed import bind
from mla_core.absorbed.bind import Queries, Result
from mla_core.absorbed.planner import Planner, most_tokens
from mla_core.cache.kv_cache import KVCache
from mla_core.kernels.common.pieces import Mode
from mla_core.kernels.plan.requests import ALL, Requests
from mla_core.reference import decode as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.checks import MAX_LENGTH, Scale
from mla_core.runtime.compile import opaque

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
    call = bind.check_call(q, cache, None, scale, q_scale, out, workspace, return_lse)
    (tokens, heads, _), device, slots = call.parts[0].shape, cache.device, cache.capacity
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
        return bind.run_reference(
            call, lambda q: reference.sparse_attention(q, cache, indices, scale=scale, lengths=lengths)
        )
    planner, lookup = (
        Planner(cache.spec, heads, tokens, tokens, device),
        bind.Lookup(indices, 1, Mode(sparse=True), slots),
    )
    planner.deal(Requests(lengths, None, tokens, heads, tokens, 1, width, ALL.value, 0, tokens), lookup.mode)
    return bind.run_kernels(call, planner, lookup)
