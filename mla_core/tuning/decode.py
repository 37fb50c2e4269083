"""What the families of decode kernels share: the plan's costs, the rows of a piece, and the merge's config.

`hopper_decode` and `portable_decode` choose each one's attention kernel.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from mla_core.formats.spec import CacheSpec
from mla_core.kernels.combine.invariant import InvariantCombineConfig
from mla_core.kernels.combine.splits import VECTOR, CombineConfig, SharedTile
from mla_core.kernels.plan.balanced import Paces, PlanConfig
from mla_core.kernels.plan.invariant import MAX_SPLITS
from mla_core.runtime.checks import FP8
from mla_core.runtime.devices import Device

BLOCK_ROWS = (16, 32, 64)
START_COST = 2  # Of a piece, in tiles.
# A plan's `group_cost` and `row_cost`. Hopper's are fitted to `mla-core bench sharing-cost`. With `mma.sync`, 64 rows
# take twice as long as 16. The interpreter's let short prefixes be shared.
SHARING_COSTS = {"16-bit": (1.15, 0.28), "fp8": (1.3, 0.28), "portable": (2.0, 0.28), "interpreter": (1.1, 0.0)}
# A lone worker waits for memory, a pair almost never does, and beyond that fewer reads only break ties.
PACES = Paces(alone=1.5, team_wait=0.1)
# The merge's tiles for shared rows, and the pieces of a row from which it takes the second and the third.
SHARED_TILES, SHARED_STEPS = (SharedTile(64, 8), SharedTile(32, 16), SharedTile(8, 64)), (8, 24)
PLAN_WARPS = 4
INVARIANT_WARPS = 1  # Of the batch-invariant plan, and of its merge.
WAVE_ROWS = 4096  # Of a batch-invariant call. Smaller waves take less scratch, and leave the GPU idle more often.


class Shape(NamedTuple):
    """All of a call that the choice of its kernels depends on."""

    spec: CacheSpec
    request_rows: int  # Heads x the longest query.
    query_dtype: torch.dtype
    sparse: bool = False  # Whether the keys are lists of slots.
    batch_invariant: bool = False
    sharer_rows: int = 0  # If groups may fill whole blocks: the rows of a request with one token.
    regular: bool = True  # Whether every row of every operand can be copied 16 bytes at a time.


class DecodeConfig(NamedTuple):
    """What a family's two kernels are launched with."""

    plan: PlanConfig
    attend: Any  # The family's own.
    combine: CombineConfig
    programs: int  # Of the merge, for each worker.
    partial_dtype: torch.dtype  # Also that of the probabilities and the values in their product.

    @property
    def workers(self) -> int:
        return self.plan.workers


def plan_config(workers: int, block_rows: int, costs: str) -> PlanConfig:
    """`costs` is a key of `SHARING_COSTS`."""
    return PlanConfig(workers, block_rows, START_COST, *SHARING_COSTS[costs])


def has_byte_scales(spec: CacheSpec) -> bool:
    """A value times such a scale is exact in bfloat16, so both families scale these keys as they load them."""
    return spec.fields.scales.width > 0 and spec.fields.scales.dtype.itemsize == 1


def most_sharer_rows(spec: CacheSpec, query_dtype: torch.dtype) -> int:
    """Beside the products for a group, the Hopper kernel has the registers to widen keys at speed for only 16 rows."""
    return 0 if spec.is_packed else 16 if spec.is_fp8 and query_dtype != FP8 else 32


def wave_tokens(heads: int, max_tokens: int) -> int:
    return min(WAVE_ROWS // heads, max_tokens)


def invariant_combine_config(spec: CacheSpec) -> InvariantCombineConfig:
    return InvariantCombineConfig(min(spec.value_width, 256), lanes=8)


def partial_rows(plan: PlanConfig, heads: int, max_tokens: int, batch_invariant: bool) -> int:
    """Two blocks for each worker; or, under batch invariance, every fixed split of every row of a wave."""
    if batch_invariant:
        return MAX_SPLITS.value * heads * wave_tokens(heads, max_tokens)
    return 2 * plan.workers * plan.block_rows


def piece_rows(shape: Shape, plan: PlanConfig) -> tuple[int, int]:
    """A config's `rows` and `few_rows`. Under sharing, the first is for groups and the second for most requests."""
    most = plan.block_rows
    rows, least = _round_rows(shape.request_rows, plan), _round_rows(shape.sharer_rows, plan)
    if shape.batch_invariant:  # Kernels for fewer rows may sum in another order.
        return most, 0
    if shape.sharer_rows and least < most:
        return most, rows if rows < most else least
    return rows, 0


def with_combine(attend: Any, partial_dtype: torch.dtype, shape: Shape, plan: PlanConfig) -> DecodeConfig:
    """Small programs spread over all SMs. At 64 rows a thread loads twice as much, so that all fit at once."""
    rows = _round_rows(shape.request_rows, plan) if attend.few_rows else attend.rows
    levels = (plan.workers - 1).bit_length()
    warps, registers = (1, 128) if rows == 64 else (2, 80)
    vectors = max(512, 1 << levels)
    combine = CombineConfig(vectors, attend.rows, plan.block_rows, levels, warps, registers, SHARED_TILES, SHARED_STEPS)
    programs = math.ceil(2 * rows * shape.spec.value_width / VECTOR.value / vectors)
    return DecodeConfig(plan, attend, combine, programs, partial_dtype)


@functools.cache
def query_dtypes(spec: CacheSpec, device: Device) -> tuple[torch.dtype, ...]:
    """A 16-bit cache takes no query of the other 16-bit type: one of the two would have to be rounded."""
    dtypes = (torch.bfloat16, torch.float16) if spec.is_fp8 else (spec.dtype,)
    return tuple(dict.fromkeys((*dtypes, FP8, *[torch.float32] * (device.arch == "cpu"))))


def _round_rows(rows: int, plan: PlanConfig) -> int:
    return min(size for size in BLOCK_ROWS if size >= min(rows, plan.block_rows))
