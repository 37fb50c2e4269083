"""Turns a call of `decode` or `sparse_attention` into launches: attend to each piece of a plan, then merge.

This runs once for each signature of arguments. Later calls replay it; see `runtime.binding`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from mla_core.absorbed import families, projection
from mla_core.absorbed.planner import Planner
from mla_core.cache.kv_cache import KVCache
from mla_core.kernels.combine.invariant import combine_invariant
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.pieces import RECORD, Batch
from mla_core.kernels.common.rows import is_regular, rows_of
from mla_core.kernels.plan.lists import Lists, list_records
from mla_core.reference.projection import per_head
from mla_core.runtime import checks, devices
from mla_core.runtime.checks import FLOATS, FP8, Scale
from mla_core.runtime.launch import UNSCALED, allocate, constants, launch, warn
from mla_core.tuning import decode as tuning

Queries = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Inputs(NamedTuple):
    """What an attention kernel reads. A dense call follows `batch.plan`; for `lists`, the kernel makes the plan."""

    batch: Batch
    query: Query
    cache: KVCache
    lists: Lists = Lists()


class Options(NamedTuple):
    """The keywords by which a caller says what the result is to be, and where the call may write."""

    out: torch.Tensor | None
    return_lse: bool
    w_uv: torch.Tensor | None
    workspace: torch.Tensor | None


def parts_of(q: Queries) -> tuple[torch.Tensor, ...]:
    return (q,) if isinstance(q, torch.Tensor) else tuple(q)


def empty_result(q: Queries, cache: KVCache, w_uv: torch.Tensor | None = None, **_: object) -> torch.Tensor:
    first = parts_of(q)[0]
    width, dtype = (cache.spec.value_width, first.dtype) if w_uv is None else (w_uv.shape[2], w_uv.dtype)
    return allocate((*first.shape[:2], width), _result_dtype(dtype), first.device)


def check_query(q: Queries, cache: KVCache, heads: int | str, scale: float, q_scale: Scale | None) -> Query:
    """Returns the query as kernels take it. A string for `heads` admits any number."""
    spec, device = cache.spec, cache.device
    scale, dtypes = checks.positive("scale", scale), tuning.query_dtypes(spec, devices.describe(device))
    if isinstance(q, tuple | list) and len(q) == 2:
        first, second = q
        checks.tensor("q[0]", first, ("tokens", heads, spec.latent_dim), dtypes, device)
        checks.tensor("q[1]", second, (*first.shape[:2], spec.rope_dim), (first.dtype,), device)
        latent, rope, rope_start = rows_of(first), rows_of(second), 0
    else:
        checks.tensor("q", first := q, ("tokens", heads, spec.width), dtypes, device)
        latent = rope = rows_of(first)
        rope_start = spec.latent_dim
    if q_scale is not None and first.dtype != FP8:
        raise ValueError(f"q_scale is given, but q has dtype {first.dtype}; only a {FP8} query has a scale")
    q_scale = UNSCALED if q_scale is None else checks.scale("q_scale", q_scale, device)
    return Query(latent, rope, rope_start, q_scale, scale)


def check_options(q: Queries, cache: KVCache, options: Options) -> None:
    """Checks what the call writes, but for the workspace's size, which only kernels need."""
    first, (out, _, w_uv, workspace) = parts_of(q)[0], options
    if w_uv is not None:
        projection.check_w_uv(w_uv, first, cache)
    if workspace is not None:
        checks.instance("workspace", workspace, torch.Tensor)
        if workspace.device != cache.device or not workspace.is_contiguous() or workspace.data_ptr() % 16:
            raise ValueError(
                f"workspace must be contiguous, aligned to 16 bytes and on {cache.device}; "
                f"got strides {workspace.stride()} at address {workspace.data_ptr():#x} on {workspace.device}"
            )
    if out is not None:
        width = cache.spec.value_width if w_uv is None else w_uv.shape[2]
        checks.tensor("out", out, (*first.shape[:2], width), FLOATS, cache.device)
        checks.writable("out", out)


def run_reference(
    reference: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
    q: Queries,
    cache: KVCache,
    q_scale: Scale,
    options: Options,
) -> Result:
    """The result by `reference`, which takes the real query in one tensor."""
    out, return_lse, w_uv, _ = options
    out = empty_result(q, cache, w_uv) if out is None else out
    result, lse = reference(torch.cat([part.float() for part in parts_of(q)], -1) * q_scale)
    out.copy_(result if w_uv is None else per_head(result, w_uv))
    return (out, lse) if return_lse else out


def run_projected(
    attend: Callable[[torch.Tensor | None], Result], q: Queries, cache: KVCache, options: Options
) -> Result:
    """`attend(out)`; or, with `w_uv`, attends into scratch and projects that."""
    out, w_uv = options.out, options.w_uv
    if w_uv is None:
        return attend(out)
    latents = allocate((*parts_of(q)[0].shape[:2], cache.spec.value_width), w_uv.dtype, cache.device)
    result = attend(latents)
    out = empty_result(q, cache, w_uv) if out is None else out
    projection.project(latents, w_uv, out)
    return (out, result[1]) if isinstance(result, tuple) else out


def run_kernels(shape: tuning.Shape, planner: Planner, inputs: Inputs, options: Options) -> Result:
    """Attends, merges, and projects if there is a `w_uv`. It allocates after its last check."""
    batch, query, cache, lists = inputs
    (tokens, heads, _), w_uv = query.latent.base.shape, options.w_uv
    regular = are_regular(query, options.out if w_uv is None else None, cache)
    family = _choose_family(shape._replace(regular=regular), planner, batch.mode.whole)
    config = family.config(shape, planner.config, planner.gpu)

    partials, batch = _divide_scratch(planner, batch, config.partial_dtype, options.workspace)
    latents, out, lse = _result_tensors(inputs, shape.query_dtype, options)
    output = Output(rows_of(latents), lse, partials, planner.partial_rows, constants(cache.spec.value_width))
    result = out if lse is None else (out, lse)

    if planner.batch_invariant:
        _attend_in_waves(family, config, planner, inputs, output)
    elif tokens:
        family.attend(batch, lists, query, cache, output, config)
        if not batch.mode.whole:
            requests = math.ceil(tokens * heads / max(shape.request_rows, heads))
            if w_uv is not None and (tiles := family.merge_tiling(tokens, requests, w_uv.shape, planner.gpu)):
                projection.merge_and_project(family, batch, cache, output, w_uv, out, config, tiles)
                return result
            family.combine(batch, cache, output, config)
    if w_uv is not None:
        projection.project(latents, w_uv, out)
    return result


def are_regular(query: Query, out: torch.Tensor | None, *caches: KVCache) -> bool:
    """A `Shape`'s `regular`. A result that is yet to be allocated will be."""
    given = [query.latent, query.rope, *([] if out is None else [rows_of(out)])]
    return all(cache.is_regular for cache in caches) and is_regular(*given)


def scratch_bytes(partial_rows: int, value_width: int, dtype: torch.dtype) -> int:
    """The size of a call's partials. Each row is its output and a float32 LSE."""
    return partial_rows * (value_width * dtype.itemsize + 4)


def _result_dtype(query_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if query_dtype == FP8 else query_dtype


def _choose_family(shape: tuning.Shape, planner: Planner, whole: bool) -> families.Family:
    """Warns where strides or alignment cost a faster family. `choose_decode` reports every other obstacle."""
    family, obstacles = families.choose(shape, planner.gpu, planner.kernels)
    if not shape.regular:
        usual, passed = families.choose(shape._replace(regular=True), planner.gpu, planner.kernels)
        if usual is not family:
            # Whether strides count depends on the batch, and the kernels' bits differ.
            if shape.batch_invariant or whole:
                raise ValueError(f"with batch_invariant=True, {obstacles[len(passed)]}")
            warn(f"attention runs the slower {family.name} kernel: {obstacles[len(passed)]}")
    return family


def _divide_scratch(
    planner: Planner, batch: Batch, dtype: torch.dtype, workspace: torch.Tensor | None
) -> tuple[torch.Tensor, Batch]:
    """Room for partials of `dtype`, and the batch with room for its plan if it has none.

    A sparse call's plan goes behind the partials where it fits, and so is as safe as they are in any stream.
    """
    device, size = planner.device, scratch_bytes(planner.partial_rows, planner.spec.value_width, dtype)
    if workspace is not None and workspace.nbytes < size:
        raise ValueError(f"workspace has {workspace.nbytes} bytes; this call needs {size} (see workspace_bytes)")
    records = list_records(planner.config, batch.heads, batch.total_rows // batch.heads) if batch.mode.sparse else 0
    end = size + 4 * RECORD.value * records
    scratch = allocate((end,), torch.uint8, device) if workspace is None else workspace.view(-1).view(torch.uint8)
    if batch.mode.sparse:
        room = scratch[size:end] if len(scratch) >= end else allocate((end - size,), torch.uint8, device)
        batch = batch._replace(plan=room.view(torch.int32))
    return scratch[:size].view(dtype), batch


def _result_tensors(
    inputs: Inputs, query_dtype: torch.dtype, options: Options
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Where attention leaves its result; the call's `out`, which is the same unless there is a `w_uv`; and the LSE."""
    (tokens, heads, _), cache, (out, return_lse, w_uv, _) = inputs.query.latent.base.shape, inputs.cache, options
    shape, device = (tokens, heads, cache.spec.value_width), cache.device
    if w_uv is None:
        latents = out = allocate(shape, _result_dtype(query_dtype), device) if out is None else out
    else:
        latents = allocate(shape, w_uv.dtype, device)
        out = allocate((tokens, heads, w_uv.shape[2]), w_uv.dtype, device) if out is None else out
    return latents, out, allocate((tokens, heads), torch.float32, device) if return_lse else None


def _attend_in_waves(
    family: families.Family, config: tuning.DecodeConfig, planner: Planner, inputs: Inputs, out: Output
) -> None:
    """Under batch invariance each wave has its own plan, and is merged before the next takes the scratch."""
    batch, query, cache, lists = inputs
    (tokens, heads, _), merge = query.latent.base.shape, tuning.invariant_combine_config(cache.spec)
    options = planner.gpu.options(tuning.INVARIANT_WARPS)
    for wave, first in enumerate(range(0, tokens, planner.wave_tokens)):
        plan = batch.plan[wave]
        family.attend(batch._replace(plan=plan), lists, query, cache, out, config)
        grid = (min(tokens - first, planner.wave_tokens) * heads, cache.spec.value_width // merge.columns)
        rows = (planner.split_counts, first * heads, planner.wave_tokens * heads)
        arguments = (plan, heads, *rows, out, cache.pool.scale, constants(merge))
        launch(combine_invariant, grid, cache.device, *arguments, **options)
