"""Prefill over a cached prefix, in bounded memory: read a chunk of latents, expand it, attend, merge."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton

from mla_core.cache.kv_cache import KVCache
from mla_core.expanded import bind
from mla_core.expanded.plan import Chunk, ExtendPlan, check_chunk_tokens
from mla_core.expanded.prefill import check_operands, check_queries, prefill
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.cache.indices import find_slots
from mla_core.kernels.prefill.operands import Operands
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
    the cache, and nothing is written to it. `up_project` gets latents in `q`'s dtype. `out` and `return_lse`
    are as in `prefill`.
    """
    _check(q, latent, k_rope, cache, plan, up_project)
    _check_apart(q, out)
    scale = checks.positive("scale", scale)
    k_nope, v = _expand(up_project, latent, q, k_rope)
    starts = plan._query_starts
    out, lse = prefill(q, (k_nope, k_rope), v, starts, starts, scale=scale, out=out, return_lse=True)
    del k_nope, v
    for group in plan._groups:
        queries, merged, merged_lse = q[group.rows], out[group.rows], lse[group.rows]
        between = merged.new_empty(merged.shape, dtype=torch.float32)
        for index, chunk in enumerate(group.chunks):
            latents, ropes = cache.read(_slots(cache, group.page_table, group.requests, chunk), q.dtype)
            k_nope, v = _expand(up_project, latents, q, ropes)
            mask = bind.Mask(group.query_starts, chunk.key_starts, causal=False)
            running = bind.Running(between, index == 0, index == len(group.chunks) - 1)
            _add(queries, (k_nope, ropes), v, mask, scale, chunk.splits, running, merged, merged_lse)
            del latents, ropes, k_nope, v  # Before the next chunk's are made.
        if isinstance(group.rows, torch.Tensor):  # Rows that are not neighbours were copied.
            out[group.rows], lse[group.rows] = merged, merged_lse
    return (out, lse) if return_lse else out


def extend_bytes(
    spec: CacheSpec,
    heads: int,
    max_tokens: int,
    device: torch.device | str = "cuda",
    *,
    nope_dim: int = 128,
    value_dim: int = 128,
    chunk_tokens: int | None = None,
) -> int:
    """The most that an `extend` with 16-bit queries and results allocates, at any length of the prefixes.

    It counts what `up_project` returns, but not the result.
    """
    checks.instance("spec", spec, CacheSpec)
    for name, value in (("heads", heads), ("max_tokens", max_tokens), ("nope_dim", nope_dim), ("value_dim", value_dim)):
        checks.integer(name, value, 1)
    keys, rows = max(check_chunk_tokens(chunk_tokens, heads), max_tokens), heads * max_tokens
    expanded = keys * (8 + 2 * spec.width + 2 * heads * (nope_dim + value_dim))
    parts = max(rows, tuning.most_split_rows(devices.describe(devices.resolve(device)))) * (2 * value_dim + 4)
    copies = rows * (2 * (nope_dim + spec.rope_dim + value_dim) + 8)  # Of sharers that are not neighbours.
    return expanded + parts + copies + rows * 4 * value_dim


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


@opaque(writes=("lse", "between"))
@bound
def _add(
    q: torch.Tensor,
    k: tuple[torch.Tensor, torch.Tensor],
    v: torch.Tensor,
    mask: bind.Mask,
    scale: float,
    splits: int,
    running: bind.Running,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    """Attends to a chunk, and merges that into the result so far."""
    checks.tensor("up_project's v", v, ("keys", *out.shape[1:]), (q.dtype,), q.device)
    if devices.uses_reference(q.device):
        part, part_lse = reference.prefill(q, k, v, mask.query_starts, mask.key_starts, scale=scale, causal=False)
        before, after = (out if end else running.between for end in (running.first, running.last))
        lse.copy_(merge([before, part], [lse, part_lse], out=after)[1])
    else:
        bind.attend_in_splits(Operands(q, *check_operands(q, k, v), v, out), lse, mask, scale, splits, running)
