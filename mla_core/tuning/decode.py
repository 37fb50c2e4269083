"""The configs of a step's plan, its attention kernel and its merge."""

import functools
import math
from typing import Any, NamedTuple

import torch

from mla_core.formats.spec import CacheSpec
from mla_core.kernels.combine.invariant import InvariantCombineConfig
from mla_core.kernels.combine.splits import VECTOR, CombineConfig
from mla_core.kernels.decode.hopper.shared import HALF, HopperDecodeConfig
from mla_core.kernels.decode.portable import PortableDecodeConfig
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.invariant import MAX_SPLITS
from mla_core.runtime.checks import FP8
from mla_core.runtime.devices import Device

BLOCK_ROWS = (16, 32, 64)
SLACK = 3.875  # In binades; see `softmax.update`. More would leave float16 less room below.
# What each partition of the Hopper kernel can afford, by what the value warpgroups hold. The scorer gets the rest.
BUDGETS: dict[str, dict[str, Any]] = {
    "16-bit": {"value_registers": 192, "loader_registers": 40, "lanes": 8},
    "fp8": {"value_registers": 192, "loader_registers": 24, "lanes": 4},
    "fp8 gather": {"value_registers": 192, "loader_registers": 32, "lanes": 8},
    "odd pages": {"value_registers": 192, "loader_registers": 32, "lanes": 4},
    "narrow": {"value_registers": 144, "loader_registers": 88, "lanes": 8},
    "dequantised 64": {"value_registers": 160, "loader_registers": 112, "ahead": 5},
    "dequantised 32": {"value_registers": 112, "loader_registers": 88, "ahead": 9, "loaders": 2},
    "dequantised 16": {"value_registers": 72, "loader_registers": 128, "ahead": 9, "loaders": 2},
    "packed 32": {"value_registers": 160, "loader_registers": 72, "lanes": 8},
    "packed 16": {"value_registers": 136, "loader_registers": 72, "lanes": 8},
}
# The GPUs whose asynchronous matrix units take 64 rows, and from how many copies of the keys Triton feeds them.
ASYNC_COPIES = {"sm90": 2, "sm100": 3, "sm103": 3}
START_COST = 2
# A plan's `group_cost` and `row_cost`. Hopper's are fitted to `mla-core bench sharing-cost`. With `mma.sync`, 64 rows
# take twice as long as 16. The interpreter's let short prefixes be shared.
SHARING_COSTS = {"16-bit": (1.15, 0.28), "fp8": (1.3, 0.28), "portable": (2.0, 0.28), "interpreter": (1.1, 0.0)}
PLAN_WARPS = 4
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


def hopper_obstacle(spec: CacheSpec, query_dtype: torch.dtype) -> str | None:
    """Why the Hopper kernel cannot take this shape, if it cannot."""
    if spec.format not in HOPPER_FORMATS:
        return f"the Hopper kernel does not read the {spec.format} format"
    if spec.latent_dim not in (256, 512) or spec.rope_dim not in (0, 64):
        return f"the Hopper kernel takes 256 or 512, + 64 or 0, not {spec.latent_dim} + {spec.rope_dim}"
    if spec.codec.query_dtype not in (None, query_dtype):
        return f"the Hopper kernel takes only a {spec.query_dtype} query over the {spec.format} format"
    if query_dtype == FP8 and not spec.is_fp8:
        return "the Hopper kernel takes an FP8 query only over an FP8 cache"
    return None


def hopper_joins(spec: CacheSpec, other: CacheSpec) -> bool:
    """The loader can turn either's tokens into bfloat16, with nothing left over for the scorer."""
    return _scales_keys(spec) and _scales_keys(other)


def hopper_plan(spec: CacheSpec, device: Device) -> PlanConfig:
    return PlanConfig(device.processors, 64, START_COST, *SHARING_COSTS["fp8" if spec.is_fp8 else "16-bit"])


def portable_plan(spec: CacheSpec, device: Device) -> PlanConfig:
    # Where shared memory is short, whole tiles of keys are worth more than rows.
    most, keys = 64, 64
    if _scales_keys(spec):  # Each block does that anew, so rows are worth more. With `mma.sync`, 64 would spill.
        most, keys = 64 if device.arch in ASYNC_COPIES else 32, 32
    elif _widens_once(spec, device) and spec.is_packed:  # Its four groups spill at 64.
        most = 32
    fitting = (rows for rows in BLOCK_ROWS if rows <= most and _fits(spec, spec.dtype, rows, keys, device))
    sharing = SHARING_COSTS["interpreter" if device.arch == "cpu" else "portable"]
    workers = device.processors * (2 if _in_pairs(spec, device) else 1)
    return PlanConfig(workers, max(fitting, default=16), START_COST, *sharing)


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


def hopper_config(shape: Shape, plan: PlanConfig) -> DecodeConfig:
    spec, query_dtype = shape.spec, shape.query_dtype
    attend = HOPPER_FORMATS[spec.format](spec, *_rows(shape, plan), query_dtype, shape.sparse)
    return _with_combine(attend, torch.float16 if spec.takes_scale else query_dtype, shape, plan)


def portable_config(shape: Shape, plan: PlanConfig, device: Device) -> DecodeConfig:
    spec, query_dtype = shape.spec, shape.query_dtype
    widened = spec.codec.query_dtype or torch.float16
    dtype = next((dtype for dtype in (query_dtype, spec.dtype) if dtype != FP8), widened)
    return _with_combine(_portable(shape, *_rows(shape, plan), device), dtype, shape, plan)


def _rows(shape: Shape, plan: PlanConfig) -> tuple[int, int]:
    """A config's `rows` and `few_rows`. Under sharing, the first is for groups and the second for most requests."""
    most = plan.block_rows
    rows, least = _round_rows(shape.request_rows, plan), _round_rows(shape.sharer_rows, plan)
    if shape.batch_invariant:  # Kernels for fewer rows may sum in another order.
        return most, 0
    if shape.sharer_rows and least < most:
        return most, rows if rows < most else least
    return rows, 0


def _round_rows(rows: int, plan: PlanConfig) -> int:
    return min(size for size in BLOCK_ROWS if size >= min(rows, plan.block_rows))


def _with_combine(attend: Any, partial_dtype: torch.dtype, shape: Shape, plan: PlanConfig) -> DecodeConfig:
    """Small programs spread over all SMs. At 64 rows a thread loads twice as much, so that all fit at once."""
    rows, levels = (
        _round_rows(shape.request_rows, plan) if attend.few_rows else attend.rows,
        (plan.workers - 1).bit_length(),
    )
    warps, registers = (1, 128) if rows == 64 else (2, 80)
    combine = CombineConfig(max(512, 1 << levels), attend.rows, plan.block_rows, levels, warps, registers)
    programs = math.ceil(2 * rows * shape.spec.value_width / VECTOR.value / combine.vectors)
    return DecodeConfig(plan, attend, combine, programs, partial_dtype)


def _hopper_uniform(
    spec: CacheSpec, rows: int, few_rows: int, query_dtype: torch.dtype, sparse: bool
) -> HopperDecodeConfig:
    # With 64 rows of 16-bit values, 36 small copies cost the products more than a gather does.
    box, least_box = math.gcd(spec.page_size, 64), 32 if rows == 64 and not spec.is_fp8 else 16
    if box < least_box or spec.layout == "shuffled" or sparse:
        box = 0
    # With 8 lanes, a list's loader would spill on Triton 3.9.
    fp8 = "fp8" if box or sparse else "odd pages" if _divides(spec, rows, sparse) else "fp8 gather"
    budget = BUDGETS["narrow" if rows < 64 else fp8 if spec.is_fp8 else "16-bit"]
    halves, widen = spec.latent_dim // HALF.value, spec.is_fp8 and query_dtype != FP8
    # About 72 KB are on their way at once.
    stages, in_flight = ((3 if widen else 4, 2) if spec.is_fp8 else (2, 1)) if halves == 2 else (4, 2 + spec.is_fp8)
    slack = SLACK + 2 * (query_dtype == FP8)  # There the value products set the pace, and a decay holds them up.
    sizes = (halves, spec.rope_dim > 0, rows, few_rows)
    # A prompt's lists mostly hit L2, and then shared memory sets the pace.
    narrow = sparse and rows < 64 and not spec.is_fp8
    in_flight = max(in_flight, 2 * narrow)
    return HopperDecodeConfig(spec.is_fp8, *sizes, widen, box, stages, in_flight, slack, narrow=narrow, **budget)


def _hopper_packed(
    spec: CacheSpec, rows: int, few_rows: int, query_dtype: torch.dtype, sparse: bool
) -> HopperDecodeConfig:
    if rows == 64:  # Widening the keys for each product then costs more than storing them widened.
        return _hopper_dequantised(spec, rows, few_rows, query_dtype, sparse)
    budget = BUDGETS[f"packed {rows}"]
    # The probabilities end as bfloat16. Without slack a row's largest is exact, and a few rows can afford the decays.
    stages = 4 if rows == 16 else 3
    sizes = (2, spec.rope_dim > 0, rows, 0)  # Its registers have no room for a second product.
    return HopperDecodeConfig(True, *sizes, True, box=0, stages=stages, in_flight=2, slack=0, packed=True, **budget)


def _hopper_dequantised(
    spec: CacheSpec, rows: int, few_rows: int, query_dtype: torch.dtype, sparse: bool
) -> HopperDecodeConfig:
    sizes, slack = (2, spec.rope_dim > 0, rows, 0), SLACK if rows == 64 else 0
    mantissas, budget = spec.fields.scales.dtype == torch.float32, BUDGETS[f"dequantised {rows}"]
    if _divides(spec, rows, sparse):
        budget = budget | {"ahead": 3}
    elif rows == 64 and not sparse:  # Pages take the registers of a strip, and a tree's mask or the mantissas more.
        budget = budget | {"ahead": 4, "loader_registers": 112 if mantissas else 104}
    return HopperDecodeConfig(
        False, *sizes, False, box=0, stages=2, in_flight=0, slack=slack, narrow=rows < 64, mantissas=mantissas, **budget
    )


HOPPER_FORMATS = {"uniform": _hopper_uniform, "fp8_ds_mla": _hopper_packed} | dict.fromkeys(
    ("nvfp4_ds_mla", "fp8_ds_mla_v4", "fp8_ds_mla_v41", "nvfp4_ds_mla_v41"), _hopper_dequantised
)


def _divides(spec: CacheSpec, rows: int, sparse: bool) -> bool:
    """Whether a loader with no registers to spare must divide its keys' positions by the page size, and not shift."""
    return rows == 64 and not sparse and spec.page_size.bit_count() > 1


def _portable(shape: Shape, rows: int, few_rows: int, device: Device) -> PortableDecodeConfig:
    spec, query_dtype = shape.spec, shape.query_dtype
    # For float16 values are scaled on their way to the second product, which takes buffers of its own.
    sizes = (16, 32) if spec.fields.scales.width and query_dtype == torch.float16 else (16, 32, 64)
    if _scales_keys(spec):  # That takes registers, of which more rows leave few.
        sizes = (16, 32) if rows > 16 else (16, 32, 64)
    keys = max(keys for keys in sizes if keys == 16 or _fits(spec, query_dtype, rows, keys, device))
    if not device.is_nvidia:
        return PortableDecodeConfig(rows, few_rows, keys, warps=8 if rows == 64 else 4, stages=2, registers=None)
    # Left to itself, ptxas squeezes the smallest kernel into 128 registers, to fit two programs that are not there.
    registers = 216 if rows == 16 and not spec.is_fp8 else 255
    if not _widens_once(spec, device):
        return PortableDecodeConfig(rows, few_rows, keys, warps=8, stages=2, registers=registers)
    if _in_pairs(spec, device):
        return PortableDecodeConfig(rows, few_rows, 32, warps=4, stages=1, registers=registers, prefetch=True)
    # Widening takes as long as loading, so the two must overlap. Behind a page table, a second buffer takes 5 stages.
    stages = (1, 2, 5)[_byte_buffers(shape, rows, keys, device)]
    return PortableDecodeConfig(rows, few_rows, keys, warps=8, stages=stages, registers=registers, prefetch=stages < 5)


def _widens_once(spec: CacheSpec, device: Device) -> bool:
    """Whether the keys take `numerics.widen_once`'s own way."""
    return spec.is_fp8 and not _scales_keys(spec) and device.arch.startswith("sm8")


def _in_pairs(spec: CacheSpec, device: Device) -> bool:
    """Whether two small programs share each SM. The groups of 656 bytes have many barriers, which that hides."""
    return _widens_once(spec, device) and spec.is_packed and device.shared_bytes >= 160 * 1024


def _byte_buffers(shape: Shape, rows: int, keys: int, device: Device) -> int:
    """For how many steps' FP8 bytes there is room beside the widened keys, up to two."""
    spec = shape.spec
    room = device.shared_bytes - _tile_bytes(spec, shape.query_dtype, rows, keys, device)
    if spec.rope_dim >= rows and spec.page_size % keys == 0 and not shape.sparse:
        room += 2 * rows * keys - 1024  # The probabilities follow the widened rope part, and the table takes little.
    else:
        room -= 4096
    return max(0, min(room // (keys * spec.stored_width), 2 if rows == 16 and spec.takes_scale else 1))


def _scales_keys(spec: CacheSpec) -> bool:
    """Whether the portable kernel multiplies the keys by their scales as it loads them: where those are bytes."""
    return spec.fields.scales.width > 0 and spec.fields.scales.dtype.itemsize == 1


def _fits(spec: CacheSpec, query_dtype: torch.dtype, rows: int, keys: int, device: Device) -> bool:
    return _tile_bytes(spec, query_dtype, rows, keys, device) <= device.shared_bytes


def _tile_bytes(spec: CacheSpec, query_dtype: torch.dtype, rows: int, keys: int, device: Device) -> int:
    """The shared memory of the query, the keys and the probabilities, all 16-bit."""
    # Triton lays 16-bit keys out once for each product if they were scaled, or meet an FP8 query.
    copies = 2 if _scales_keys(spec) or (query_dtype == FP8 and not spec.is_fp8) else 1
    if rows == 64:
        copies = ASYNC_COPIES.get(device.arch, copies)
    ahead = keys * spec.stored_width if _scales_keys(spec) else 0  # The next keys' bytes wait there as well.
    return 2 * ((rows + copies * keys) * spec.width + rows * keys) + ahead


@functools.cache
def query_dtypes(spec: CacheSpec, device: Device) -> tuple[torch.dtype, ...]:
    """A 16-bit cache takes no query of the other 16-bit type: one of the two would have to be rounded."""
    dtypes = (torch.bfloat16, torch.float16) if spec.is_fp8 else (spec.dtype,)
    return tuple(dict.fromkeys((*dtypes, FP8, *[torch.float32] * (device.arch == "cpu"))))
