"""What `decode` and `sparse_attention` have in common: attend to each piece of a plan, then merge the partials."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from mla_core.absorbed.planner import Planner
from mla_core.cache.kv_cache import KVCache
from mla_core.kernels.combine.invariant import combine_invariant
from mla_core.kernels.combine.portable import portable_combine
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.pieces import Batch, Mode
from mla_core.kernels.common.rows import is_regular, rows_of
from mla_core.kernels.decode.hopper import launch as hopper
from mla_core.kernels.decode.hopper.shared import HopperDecodeConfig
from mla_core.kernels.decode.portable import portable_decode
from mla_core.runtime import checks, devices
from mla_core.runtime.checks import FLOATS, FP8, Scale
from mla_core.runtime.launch import constants, launch
from mla_core.tuning import decode as tuning

Queries = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Call(NamedTuple):
    """The checked arguments that do not say which keys a row sees."""

    parts: tuple[torch.Tensor, ...]  # Of the query.
    query: Query
    cache: KVCache
    out: torch.Tensor | None
    return_lse: bool
    workspace: torch.Tensor | None


class Lookup(NamedTuple):
    """Where a call's keys are, and which of them each row sees. See `pieces.Batch`."""

    table: torch.Tensor
    max_query_len: int
    mode: Mode
    capacity: int
    tree: torch.Tensor | None = None


def empty_result(q: Queries, cache: KVCache, **_: object) -> torch.Tensor:
    first = q if isinstance(q, torch.Tensor) else q[0]
    tokens, heads, _width = first.shape
    return first.new_empty(tokens, heads, cache.spec.value_dim, dtype=torch.bfloat16 if first.dtype == FP8 else None)


def check_call(
    q: Queries,
    cache: KVCache,
    builder: Planner | None,
    scale: float,
    q_scale: Scale | None,
    out: torch.Tensor | None,
    workspace: torch.Tensor | None,
    return_lse: bool,
) -> Call:
    """Without a `builder`, the query may have any number of tokens and heads."""
    spec, device, heads = cache.spec, cache.device, builder.heads if builder else "heads"
    scale, dtypes = checks.positive("scale", scale), tuning.query_dtypes(spec, devices.describe(device))
    if isinstance(q, tuple | list) and len(q) == 2:
        parts = first, second = tuple(q)
        checks.tensor("q[0]", first, ("tokens", heads, spec.latent_dim), dtypes, device)
        checks.tensor("q[1]", second, (*first.shape[:2], spec.rope_dim), (first.dtype,), device)
        latent, rope, rope_start = rows_of(first), rows_of(second), 0
    else:
        checks.tensor("q", first := q, ("tokens", heads, spec.width), dtypes, device)
        latent = rope = rows_of(first)
        parts, rope_start = (first,), spec.latent_dim
    if builder and first.shape[0] > builder.max_tokens:
        raise ValueError(f"q has {first.shape[0]} tokens; the builder's max_tokens is {builder.max_tokens}")
    if q_scale is not None and first.dtype != FP8:
        raise ValueError(f"q_scale is given, but q has dtype {first.dtype}; only a {FP8} query has a scale")
    query = Query(latent, rope, rope_start, 1.0 if q_scale is None else checks.scale("q_scale", q_scale, device), scale)

    if workspace is not None:
        _check_workspace(workspace, device)
    if out is not None:
        checks.tensor("out", out, (*first.shape[:2], spec.value_dim), FLOATS, device)
        checks.writable("out", out)
    return Call(parts, query, cache, out, return_lse, workspace)


def run_reference(call: Call, reference: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]) -> Result:
    """`reference` takes the real query."""
    out, lse = reference(torch.cat([part.float() for part in call.parts], -1) * call.query.scale)
    out = (empty_result(call.parts[0], call.cache) if call.out is None else call.out).copy_(out)
    return (out, lse) if call.return_lse else out


def run_kernels(call: Call, planner: Planner, lookup: Lookup) -> Result:
    cache, query, heads, family = call.cache, call.query, planner.heads, planner.family
    given = [] if call.out is None else [rows_of(call.out)]
    invariant, listed = planner.batch_invariant, lookup.mode.sparse
    if family == "hopper" and not (cache.is_regular and is_regular(query.latent, query.rope, *given)):
        if invariant:  # Whether strides count depends on the batch, and the kernels' bits differ.
            raise ValueError(f"with batch_invariant=True, {hopper.NEEDS}")
        warnings.warn(f"attention runs the slower portable kernel: {hopper.NEEDS}", stacklevel=4)
        family = "portable"
    shape = tuning.Shape(cache.spec, heads * lookup.max_query_len, call.parts[0].dtype, listed, invariant)
    config = tuning.decode_config(shape, planner.config, planner.gpu, family)
    partials = _scratch(call.workspace, planner, config.partial_dtype)
    result = empty_result(call.parts[0], cache) if call.out is None else call.out
    lse = result.new_empty(result.shape[:2], dtype=torch.float32) if call.return_lse else None
    out = Output(rows_of(result), lse, partials, planner.partial_rows, constants(cache.spec.value_dim))
    tokens, table = result.shape[0], lookup.table
    batch = Batch(
        planner.plan, table, table.stride(0), heads, tokens * heads, lookup.tree, lookup.capacity, lookup.mode
    )
    if invariant:
        for wave, first in enumerate(range(0, tokens, planner.wave_tokens)):
            _attend(batch := batch._replace(plan=planner.plan[wave]), call, out, planner, config.attend)
            _combine_invariant(batch, cache, out, planner, first, min(tokens - first, planner.wave_tokens))
    elif tokens:
        _attend(batch, call, out, planner, config.attend)
        _combine(batch, cache, out, planner, config)
    return result if lse is None else (result, lse)


def scratch_bytes(partial_rows: int, value_dim: int, dtype: torch.dtype) -> int:
    """A partial row is its output and a float32 LSE."""
    return partial_rows * (value_dim * dtype.itemsize + 4)


def _attend(batch: Batch, call: Call, out: Output, planner: Planner, config: tuning.AttendConfig) -> None:
    cache, workers = call.cache, planner.config.workers
    if isinstance(config, HopperDecodeConfig):
        hopper.attend(workers, batch, call.query, cache, out, config)
    else:
        arguments = (*batch[:-1], constants(batch.mode), call.query, cache.pool, out, constants(config))
        options = {"num_warps": config.warps, "num_stages": config.stages, **planner.gpu.overlap}
        options |= {"maxnreg": config.registers} if config.registers else {}
        launch(portable_decode, (workers,), cache.device, *arguments, **options)


def _combine(batch: Batch, cache: KVCache, out: Output, planner: Planner, config: tuning.DecodeConfig) -> None:
    grid, combine = (planner.config.workers, config.programs), config.combine
    if isinstance(config.attend, HopperDecodeConfig):
        hopper.combine(grid, batch, cache.pool, out, combine)
    else:
        arguments = (batch.plan, batch.heads, batch.total_rows, out, cache.pool.scale, constants(combine))
        launch(portable_combine, grid, cache.device, *arguments, num_warps=combine.warps, **planner.gpu.overlap)


def _combine_invariant(
    batch: Batch, cache: KVCache, out: Output, planner: Planner, first_token: int, tokens: int
) -> None:
    heads, config = batch.heads, tuning.invariant_combine_config(cache.spec)
    grid = (tokens * heads, cache.spec.value_dim // config.columns)
    wave = (planner.split_counts, first_token * heads, planner.wave_tokens * heads)
    arguments = (batch.plan, heads, *wave, out, cache.pool.scale, constants(config))
    launch(combine_invariant, grid, cache.device, *arguments, num_warps=1, **planner.gpu.overlap)


def _check_workspace(workspace: torch.Tensor, device: torch.device) -> None:
    """All but its size, which only kernels need."""
    checks.instance("workspace", workspace, torch.Tensor)
    if workspace.device != device or not workspace.is_contiguous() or workspace.data_ptr() % 16:
        raise ValueError(
            f"workspace must be contiguous, aligned to 16 bytes and on {device}; "
            f"got strides {workspace.stride()} at address {workspace.data_ptr():#x} on {workspace.device}"
        )


def _scratch(workspace: torch.Tensor | None, planner: Planner, dtype: torch.dtype) -> torch.Tensor:
    size, device = scratch_bytes(planner.partial_rows, planner.spec.value_dim, dtype), planner.device
    if workspace is None:
        return torch.empty(size // dtype.itemsize, dtype=dtype, device=device)
    if workspace.nbytes < size:
        raise ValueError(f"workspace has {workspace.nbytes} bytes; this call needs {size} (see workspace_bytes)")
    if workspace.dim() != 1 or workspace.nbytes % 4:
        workspace = workspace.view(-1).view(torch.uint8)[:size]
    return workspace.view(dtype)
