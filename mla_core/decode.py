"""Absorbed attention over the cache: attend to each piece of the plan, then merge the blocks that it cut."""

from __future__ import annotations

import warnings
import weakref
from typing import Literal, overload

import torch

from mla_core import checks, devices
from mla_core.cache import KVCache
from mla_core.checks import FLOATS, FP8, Scale
from mla_core.kernels.hopper.decode import launch as hopper
from mla_core.kernels.hopper.decode.shared import HopperConfig
from mla_core.kernels.launch import constants, launch
from mla_core.kernels.operands import LSE_ROOM, Output, Query
from mla_core.kernels.pieces import Batch
from mla_core.kernels.portable.combine import portable_combine
from mla_core.kernels.portable.decode import portable_decode
from mla_core.kernels.portable.plan import PlanConfig
from mla_core.kernels.rows import rows_of
from mla_core.metadata import Step, check_sizes
from mla_core.reference import decode as twin
from mla_core.spec import CacheSpec
from mla_core.tuning import decode as tuning

Queries = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

_descriptors: weakref.WeakKeyDictionary[KVCache, hopper.Descriptors] = weakref.WeakKeyDictionary()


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
) -> tuple[torch.Tensor, torch.Tensor]: ...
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
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`softmax(scale * q @ keys.T) @ latents` for each query token and head, over its request's cached keys.

    `q` is `[T, H, R + E]`, or the pair of `[T, H, R]` and `[T, H, E]`; an FP8 `q` holds `query / q_scale`. The result
    is `[T, H, R]` in the dtype of `out`, or else of `q` (bfloat16 for FP8). `return_lse` adds the natural-log LSE,
    `[T, H]` in float32. A row that sees no key, or belongs to no request, is 0 with LSE -inf.

    `workspace` is a contiguous tensor of at least `workspace_bytes`; without it, torch's allocator provides one.
    """
    _check_step(cache, step)
    query = _query(q, cache, step, checks.positive("scale", scale), q_scale)
    first = q if isinstance(q, torch.Tensor) else q[0]
    shape = (first.shape[0], step.builder.heads, cache.spec.latent_dim)
    if checks.values_wanted(cache.device):
        _check_values(cache, step, shape[0])
    if out is None:
        out = first.new_empty(shape, dtype=torch.bfloat16 if first.dtype == FP8 else None)
    else:
        checks.tensor("out", out, shape, FLOATS, cache.device)
        checks.writable("out", out)
    lse = out.new_empty(shape[:2], dtype=torch.float32) if return_lse else None

    if step.builder.family == "torch":
        real = torch.cat([part.float() for part in ([q] if isinstance(q, torch.Tensor) else q)], -1) * query.scale
        values, log_sums = twin.decode(real, cache, step, scale=scale)
        out.copy_(values)
        return (out, log_sums) if return_lse else out
    _attend_and_merge(query, first.dtype, cache, step, out, lse, workspace)
    return out if lse is None else (out, lse)


def workspace_bytes(
    spec: CacheSpec, heads: int, max_requests: int, max_tokens: int, device: torch.device | str = "cuda"
) -> int:
    """The most scratch that `decode` needs with a `MetadataBuilder` of these arguments, at any context length."""
    check_sizes(spec, heads, max_requests, max_tokens)
    gpu = devices.describe(devices.resolve(device))
    plan = tuning.plan_config(spec, gpu, devices.family(gpu))
    return _partial_elements(plan, spec) * (4 if gpu.arch == "cpu" else 2)


def _attend_and_merge(
    query: Query,
    query_dtype: torch.dtype,
    cache: KVCache,
    step: Step,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    workspace: torch.Tensor | None,
) -> None:
    builder, spec, pool, device = step.builder, cache.spec, cache.pool, cache.device
    gpu, plan, heads, family, result = builder.gpu, builder.config, builder.heads, builder.family, rows_of(out)
    if family == "hopper" and not hopper.is_regular(pool, query.latent, query.rope, result):
        warnings.warn(hopper.IRREGULAR, stacklevel=3)
        family = "portable"
    request_rows = heads * step.max_query_len
    attend, combine, programs, dtype = tuning.decode_config(spec, request_rows, query_dtype, plan, gpu, family)
    partials = _scratch(workspace, _partial_elements(plan, spec), dtype, device)
    batch = Batch(builder.plan, step.page_table, step.page_table.stride(0), heads, out.shape[0] * heads)
    output = Output(result, lse, partials, *constants((plan.block_rows, spec.latent_dim)))
    if not batch.total_rows:
        return

    if isinstance(attend, HopperConfig):
        descriptors = _descriptors.get(cache)
        if descriptors is None:
            descriptors = _descriptors[cache] = hopper.describe_pages(cache.storage, spec.segments, attend.box)
        hopper.attend_and_merge(
            (plan.workers, programs), batch, query, pool, output, (attend, combine), descriptors, spec
        )
        return
    overlap = {"launch_pdl": True} if gpu.overlaps_launches else {}
    options = {"num_warps": attend.warps, "num_stages": attend.stages, **overlap}
    launch(portable_decode, (plan.workers,), device, *batch, query, pool, output, constants(attend), **options)
    arguments = (batch.plan, heads, batch.total_rows, output, pool.scale, constants(combine))
    launch(portable_combine, (plan.workers, programs), device, *arguments, num_warps=combine.warps, **overlap)


def _partial_elements(plan: PlanConfig, spec: CacheSpec) -> int:
    return 2 * plan.workers * (plan.block_rows * spec.latent_dim + LSE_ROOM.value)


def _scratch(workspace: torch.Tensor | None, elements: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if workspace is None:
        return torch.empty(elements, dtype=dtype, device=device)
    checks.instance("workspace", workspace, torch.Tensor)
    size = elements * dtype.itemsize
    if workspace.device != device or not workspace.is_contiguous() or workspace.data_ptr() % 16:
        raise ValueError(
            f"workspace must be contiguous, aligned to 16 bytes and on {device}; "
            f"got strides {workspace.stride()} at address {workspace.data_ptr():#x} on {workspace.device}"
        )
    if workspace.nbytes < size:
        raise ValueError(f"workspace has {workspace.nbytes} bytes; this call needs {size} (see workspace_bytes)")
    return workspace.view(-1).view(torch.uint8)[:size].view(dtype)


def _check_step(cache: KVCache, step: Step) -> None:
    checks.instance("cache", cache, KVCache)
    checks.instance("step", step, Step)
    builder = step.builder
    if builder.spec is not cache.spec and builder.spec != cache.spec:
        raise ValueError(f"step was built for {builder.spec}; the cache is {cache.spec}")
    if builder.device != cache.device:
        raise ValueError(f"step was built on {builder.device}; the cache is on {cache.device}")
    if builder.planned != step.addresses:
        raise ValueError("step is out of date: its builder has since planned a step from other tensors")


def _check_values(cache: KVCache, step: Step, tokens: int) -> None:
    first_key = torch.arange(step.page_table.shape[1], device=cache.device) * cache.spec.page_size
    checks.within("page_table", step.page_table[first_key < step.kv_lens[:, None]], 0, len(cache.storage) - 1)
    checks.within("query_starts (bounded by q's tokens)", step.query_starts, 0, tokens)


def _query(q: Queries, cache: KVCache, step: Step, scale: float, q_scale: Scale | None) -> Query:
    """Checks `q` and `q_scale`."""
    spec, device, heads = cache.spec, cache.device, step.builder.heads
    dtypes = tuning.query_dtypes(spec, step.builder.gpu)
    if isinstance(q, tuple | list) and len(q) == 2:
        first, second = q
        checks.tensor("q[0]", first, ("tokens", heads, spec.latent_dim), dtypes, device)
        checks.tensor("q[1]", second, (first.shape[0], heads, spec.rope_dim), (first.dtype,), device)
        latent, rope, rope_start = rows_of(first), rows_of(second), 0
    else:
        checks.tensor("q", first := q, ("tokens", heads, spec.width), dtypes, device)
        latent = rope = rows_of(first)
        rope_start = spec.latent_dim
    tokens = first.shape[0]
    if tokens > step.builder.max_tokens:
        raise ValueError(f"q has {tokens} tokens; the builder's max_tokens is {step.builder.max_tokens}")
    if q_scale is not None and first.dtype != FP8:
        raise ValueError(f"q_scale is given, but q has dtype {first.dtype}; only a {FP8} query has a scale")
    return Query(latent, rope, rope_start, 1.0 if q_scale is None else checks.scale("q_scale", q_scale, device), scale)
