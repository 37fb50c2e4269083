"""Absorbed attention over each request's cached keys."""

from __future__ import annotations

from dataclasses import astuple
from functools import partial
from typing import Literal, overload

import torch

from mla_core import settings
from mla_core.absorbed import bind, families
from mla_core.absorbed.bind import Queries, Result
from mla_core.absorbed.plan import Step, check_unchanged
from mla_core.absorbed.planner import check_sizes, partial_rows
from mla_core.absorbed.shard import local_lengths
from mla_core.cache.kv_cache import KVCache
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.common.pieces import Batch
from mla_core.reference import decode as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import Scale
from mla_core.runtime.compile import opaque
from mla_core.tuning import decode as tuning

# Enough for over 1,500 tokens of 128 heads. A longer call allocates its plan, in far less time than its kernels take.
SPARSE_PLAN_BYTES = 1 << 20


@overload
def decode(
    q: Queries,
    cache: KVCache,
    step: Step,
    *,
    scale: float,
    q_scale: Scale | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    return_lse: Literal[False] = False,
    w_uv: torch.Tensor | None = None,
) -> torch.Tensor: ...
@overload
def decode(
    q: Queries,
    cache: KVCache,
    step: Step,
    *,
    scale: float,
    q_scale: Scale | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    return_lse: Literal[True],
    w_uv: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]: ...
@opaque(bind.empty_result, writes=("workspace",))
def decode(
    q: Queries,
    cache: KVCache,
    step: Step,
    *,
    scale: float,
    q_scale: Scale | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    return_lse: bool = False,
    w_uv: torch.Tensor | None = None,
) -> Result:
    """`softmax(scale * q @ keys.T) @ latents` for each query token and head, over its request's cached keys.

    `q` is `[T, H, R + E]`, or the pair of `[T, H, R]` and `[T, H, E]`; an FP8 `q` holds `query / q_scale`. The result
    is `[T, H, R]` in the dtype of `out`, or else of `q` (bfloat16 for FP8). `return_lse` adds the natural-log LSE,
    `[T, H]` in float32. A row that sees no key, or belongs to no request, is 0 with LSE -inf.

    With `w_uv`, `[H, R, V]`, each head's result is multiplied by its matrix, and so is `[T, H, V]`.

    `workspace` is a contiguous tensor of at least `workspace_bytes`; without it, torch's allocator provides one.
    """
    if isinstance(step, Step):
        _check_current(step)  # The builder's latest step is no part of the arguments, so a replay would miss it.
    return _decode(q, cache, step, scale, q_scale, out, workspace, return_lse, w_uv)


@bound
def _decode(
    q: Queries,
    cache: KVCache,
    step: Step,
    scale: float,
    q_scale: Scale | None,
    out: torch.Tensor | None,
    workspace: torch.Tensor | None,
    return_lse: bool,
    w_uv: torch.Tensor | None,
) -> Result:
    check_step(cache, step)
    builder, table = step.builder, step.page_table
    query, first = bind.check_query(q, cache, builder.heads, scale, q_scale), bind.parts_of(q)[0]
    tokens, heads, _ = first.shape
    if tokens > builder.max_tokens:
        raise ValueError(f"q has {tokens} tokens; the builder's max_tokens is {builder.max_tokens}")
    options = bind.Options(out, return_lse, w_uv, workspace)
    bind.check_options(q, cache, options)
    if checks.values_wanted(cache.device):
        check_values(cache, step, tokens)

    if builder.uses_reference:
        formula = partial(reference_decode, cache=cache, step=step, scale=scale)
        return bind.run_reference(formula, q, cache, query.scale, options)
    rows, sharer_rows = heads * step.max_query_len, heads * step.mode.sharing
    shape = tuning.Shape(cache.spec, rows, first.dtype, batch_invariant=step.mode.invariant, sharer_rows=sharer_rows)
    pages = cache.storage.shape[0]
    batch = Batch(builder.plan, table, table.stride(0), heads, tokens * heads, step.tree_mask, pages, step.mode)
    return bind.run_kernels(shape, builder, bind.Inputs(batch, query, cache), options)


def workspace_bytes(
    spec: CacheSpec,
    heads: int,
    max_requests: int,
    max_tokens: int,
    device: torch.device | str = "cuda",
    *,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
) -> int:
    """The most scratch that `decode` needs with a `MetadataBuilder` of these arguments, at any context length.

    Without `batch_invariant`, it is also what `sparse_attention` needs.
    """
    check_sizes(spec, heads, max_requests, max_tokens, batch_invariant, share_prefixes)
    gpu = devices.describe(devices.resolve(device))
    config = families.plan_config(spec, gpu, settings.kernels())
    rows = partial_rows(config, heads, max_tokens, batch_invariant, share_prefixes)
    partials = bind.scratch_bytes(rows, spec.value_width, torch.float32 if gpu.arch == "cpu" else torch.float16)
    return partials if batch_invariant else partials + SPARSE_PLAN_BYTES


def reference_decode(q: torch.Tensor, cache: KVCache, step: Step, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """`reference.decode` on the inputs of `step`."""
    inputs = step.page_table, step.kv_lens, step.query_starts, step.max_query_len, step.builder.max_tokens
    mask = {"causal": step.causal, "tree_mask": step.tree_mask, "shard": astuple(step.shard)}
    return reference.decode(q, cache, *inputs, scale=scale, **mask)  # type: ignore[arg-type]


def check_step(cache: KVCache, step: Step) -> None:
    """Checks that `step` was planned for such a cache, and is its builder's latest."""
    checks.instance("cache", cache, KVCache)
    checks.instance("step", step, Step)
    builder = step.builder
    if builder.spec != cache.spec:
        raise ValueError(f"step was built for {builder.spec}; the cache is {cache.spec}")
    if builder.device != cache.device:
        raise ValueError(f"step was built on {builder.device}; the cache is on {cache.device}")
    _check_current(step)


def _check_current(step: Step) -> None:
    builder = step.builder
    if builder.planned not in (step.identity, None) or builder.planned_query_len > step.max_query_len:
        raise ValueError("step is out of date: its builder has since planned a step from other tensors or options")


def check_values(cache: KVCache, step: Step, tokens: int) -> None:
    check_unchanged(step)
    first_key = torch.arange(step.page_table.shape[1], device=cache.device) * cache.spec.page_size
    live = first_key < local_lengths(step.kv_lens, step.shard)[:, None]
    checks.within("page_table", step.page_table[live], 0, len(cache.storage) - 1)
    checks.within("query_starts (bounded by q's tokens)", step.query_starts, 0, tokens)
