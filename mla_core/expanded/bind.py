"""Turns a call of `prefill`, or a chunk of `extend`, into launches: schedule, attend, and merge any splits."""

import math
from typing import NamedTuple

import torch
import triton

from mla_core import settings
from mla_core.expanded import families
from mla_core.kernels.combine.merge import IN_OUT, IN_RUNNING, NOWHERE, fold_splits
from mla_core.kernels.common.rows import rows_of
from mla_core.kernels.prefill import schedule
from mla_core.kernels.prefill.operands import Operands
from mla_core.runtime import devices
from mla_core.runtime.launch import allocate, launch, warn
from mla_core.tuning import copying
from mla_core.tuning import prefill as tuning


class Mask(NamedTuple):
    """Which keys each query sees."""

    query_starts: torch.Tensor
    key_starts: torch.Tensor
    causal: bool


class Running(NamedTuple):
    """A result to which several chunks of keys add. It is in `out` before the first and after the last."""

    between: torch.Tensor  # In float32, so that rounding does not build up.
    first: bool
    last: bool


def attend(operands: Operands, lse: torch.Tensor, mask: Mask, scale: float) -> None:
    """Writes a schedule of tiles, and attends to them. The heads of `out` and `lse` are those of each split in turn."""
    (tokens, heads, width), (keys, _, value_width) = operands.q.shape, operands.v.shape
    requests, splits, gpu = len(mask.query_starts) - 1, lse.shape[1] // heads, devices.describe(lse.device)
    family, obstacles = families.choose(operands, gpu, settings.kernels())
    if obstacles and keys:
        warn(f"prefill runs the slower {family.name} kernel: {obstacles[0]}")
    plan = family.plan_config(operands, requests, gpu)

    records = allocate((schedule.schedule_size(requests),), torch.int32, lse.device)
    extents = (mask.query_starts, mask.key_starts, requests, tokens, keys, splits * heads)
    launch(schedule.plan_tiles, (1,), lse.device, *extents, records, plan.rows, **gpu.options(tuning.PLAN_WARPS))
    cached_keys = tuning.cached_keys(width, value_width)
    batch = schedule.PrefillBatch(records, requests + 2, heads, splits, int(mask.causal), cached_keys)
    family.attend(plan.workers, batch, operands, lse, scale * math.log2(math.e), family.config(operands, gpu))


def attend_in_splits(
    operands: Operands, lse: torch.Tensor, mask: Mask, scale: float, splits: int, running: Running | None = None
) -> None:
    """As `attend`, through scratch. With `running`, it adds to the result so far."""
    out, (tokens, heads, width) = operands.out, operands.out.shape
    parts = allocate((tokens, splits * heads, width), out.dtype, out.device)
    part_lses = allocate((tokens, splits * heads), torch.float32, out.device)
    attend(operands._replace(out=parts), part_lses, mask, scale)

    between, source, target = part_lses, NOWHERE, IN_OUT  # Any float32 tensor will do for one that is not used.
    if running is not None:
        between = running.between
        source, target = (IN_OUT if end else IN_RUNNING for end in (running.first, running.last))
    count, rows = tokens * heads, copying.merge(width).rows
    arguments = (rows_of(out), lse, between, parts, part_lses, count, splits, source.value, target.value)
    launch(fold_splits, (triton.cdiv(count, rows),), out.device, *arguments, heads, width, rows)
