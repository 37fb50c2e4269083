"""Prefill over a cached prefix, in bounded memory: read a chunk of latents, expand it, attend, merge."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton

from mla_core.cache.kv_cache import KVCache
from mla_core.expanded.plan import Chunk, ExtendPlan, Group
from mla_core.expanded.prefill import check_queries, prefill
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.cache.indices import find_slots
from mla_core.kernels.combine.merge import fold_splits
from mla_core.kernels.common.rows import rows_of
from mla_core.merge import merge
from mla_core.reference import prefill as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate, launch
from mla_core.tuning import copying
from mla_core.tuning import prefill as tuning

UpProjection = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From latents, `[K, R]`, to each head's key without its rope part, `[K, H, nope]`, and value, `[K, H, V]`."""


def extend(
    q: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    cache: KVCache,
    plan: ExtendPlan,
    up_project: UpProjection,
    *,
    scale: float,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention of new tokens over their cached prefixes and themselves. Returns `[T, H, V]`.

    `q`, `[T, H, nope + E]`, and `k_rope`, `[T, E]`, are rotated; `latent` is `[T, R]`. Only prefixes are read from
    the cache, and nothing is written to it. `up_project` gets latents in `q`'s dtype. The options are `prefill`'s.
    """
    _check(q, latent, k_rope, cache, plan, up_project)
    _check_apart(q, out)
    scale = checks.positive("scale", scale)
    k_nope, v = _expand(up_project, latent, q, k_rope)
    starts = plan._query_starts
    out, lse = prefill(q, (k_nope, k_rope), v, starts, starts, scale=scale, out=out, return_lse=True)
    del k_nope, v
    for group in plan._groups:
        queries = q[group.rows].repeat(group.splits, 1, 1) if group.splits > 1 else q[group.rows]
        merged, merged_lse = out[group.rows], lse[group.rows]
        running = merged.new_empty(merged.shape, dtype=torch.float32)  # So that rounding does not build up.
        for index, chunk in enumerate(group.chunks):
            slots = _slots(cache, group.page_table, group.requests, chunk)
            parts = _attend(queries, cache, slots, group, chunk, up_project, scale)
            _fold(merged, merged_lse, running, *parts, index == 0, index == len(group.chunks) - 1)
            del slots, parts
        if isinstance(group.rows, torch.Tensor):  # Rows that are not neighbours were copied.
            out[group.rows], lse[group.rows] = merged, merged_lse
    return (out, lse) if return_lse else out


def decode_is_cheaper(
    spec: CacheSpec, query_len: int, prefix_len: int, *, heads: int, nope_dim: int = 128, value_dim: int = 128
) -> bool:
    """Whether `decode` serves a request sooner than `extend`.

    `decode` does several times the arithmetic for each pair of a query and a key; `extend` expands each key first.
    """
    checks.instance("spec", spec, CacheSpec)
    for name, value in (("query_len", query_len), ("prefix_len", prefix_len)):
        checks.integer(name, value, 0)
    for name, value in (("heads", heads), ("nope_dim", nope_dim), ("value_dim", value_dim)):
        checks.integer(name, value, 1)
    request = (spec, query_len, prefix_len, heads)
    return tuning.absorbed_time(*request) <= tuning.expanded_time(*request, nope_dim + value_dim)


def _check(
    q: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, cache: KVCache, plan: ExtendPlan, up_project: object
) -> None:
    checks.instance("cache", cache, KVCache)
    checks.instance("plan", plan, ExtendPlan)
    spec, device = cache.spec, cache.device
    if plan._spec != spec or plan._page_table.device != device:
        raise ValueError(f"plan is for {plan._spec} on {plan._page_table.device}; it must be for {spec} on {device}")
    check_queries(q, plan._heads, device)
    if (tokens := q.shape[0]) < plan._starts[-1]:
        raise ValueError(f"q has {tokens} tokens; it must have at least the plan's {plan._starts[-1]}")
    checks.tensor("latent", latent, (tokens, spec.latent_dim), (q.dtype,), device)
    checks.tensor("k_rope", k_rope, (tokens, spec.rope_dim), (q.dtype,), device)
    if not callable(up_project):
        raise TypeError(f"up_project must be a function from latents to (k_nope, v); got {type(up_project).__name__}")
    if checks.values_wanted(device):
        plan._check_pages(len(cache.storage))


def _check_apart(q: torch.Tensor, out: object) -> None:
    """Refuses an `out` inside `q`, which each chunk reads again. A traced tensor has no address to compare."""
    if isinstance(out, torch.Tensor) and not torch.compiler.is_compiling() and q.numel():
        column = (out.data_ptr() - q.data_ptr()) // q.itemsize
        if 0 <= column < q.shape[2]:
            raise ValueError(f"out is a view of q, from column {column}; it must have memory of its own")


def _expand(
    up_project: UpProjection, latent: torch.Tensor, q: torch.Tensor, k_rope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    expanded = up_project(latent)
    if not isinstance(expanded, (tuple, list)) or len(expanded) != 2:
        raise TypeError(f"up_project returned a {type(expanded).__name__}; it must return the pair (k_nope, v)")
    (k_nope, v), (keys, rope_dim), (_, heads, width) = expanded, k_rope.shape, q.shape
    checks.tensor("up_project's k_nope", k_nope, (keys, heads, width - rope_dim), (q.dtype,), q.device)
    checks.tensor("up_project's v", v, (keys, heads, "width"), (q.dtype,), q.device)
    return k_nope, v


@opaque(lambda table, chunk, **_: table.new_empty(chunk.keys, dtype=torch.int64))
@bound
def _slots(cache: KVCache, table: torch.Tensor, requests: torch.Tensor, chunk: Chunk) -> torch.Tensor:
    """The slots of a chunk's keys, run after run."""
    if devices.uses_reference(table.device):
        return reference.find_slots(table, cache.spec.page_size, requests[:-1], chunk.positions[:-1], chunk.key_starts)
    slots = allocate((chunk.keys,), torch.int64, table.device)
    grid = (requests.shape[0] - 1, triton.cdiv(chunk.longest, copying.RUN_SLOTS))
    runs = (requests, chunk.positions, chunk.key_starts)
    launch(find_slots, grid, table.device, cache.pool, table, table.stride(0), *runs, slots, copying.RUN_SLOTS)
    return slots


def _attend(
    q: torch.Tensor,
    cache: KVCache,
    slots: torch.Tensor,
    group: Group,
    chunk: Chunk,
    up_project: UpProjection,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each split's output and LSE, one after another. The expanded keys and values die on return."""
    latent, k_rope = cache.read(slots, q.dtype)
    k_nope, v = _expand(up_project, latent, q, k_rope)
    starts = (group.query_starts, chunk.key_starts)
    return prefill(q, (k_nope, k_rope), v, *starts, scale=scale, causal=False, return_lse=True)


@opaque(writes=("lse", "running"))
@bound
def _fold(
    out: torch.Tensor,
    lse: torch.Tensor,
    running: torch.Tensor,
    parts: torch.Tensor,
    part_lses: torch.Tensor,
    first: bool,
    last: bool,
) -> None:
    """Merges a chunk's splits into the result so far, which is in float32 `running` between chunks."""
    tokens, heads, width = out.shape
    if devices.uses_reference(out.device):
        outs, lses = [out if first else running, *parts.split(tokens)], [lse, *part_lses.split(tokens)]
        lse.copy_(merge(outs, lses, out=out if last else running)[1])
        return
    count, rows = tokens * heads, copying.merge(width).rows
    sizes = (count, parts.shape[0] // tokens, int(first), int(last), heads, width, rows)
    launch(fold_splits, (triton.cdiv(count, rows),), out.device, rows_of(out), lse, running, parts, part_lses, *sizes)
