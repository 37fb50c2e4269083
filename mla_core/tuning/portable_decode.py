"""The portable decode kernel's tiles: the largest that a GPU's shared memory and registers hold."""

import torch

from mla_core.formats.spec import CacheSpec
from mla_core.kernels.decode.portable import PortableDecodeConfig
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.runtime.checks import FP8
from mla_core.runtime.devices import Device
from mla_core.tuning.decode import (
    BLOCK_ROWS,
    DecodeConfig,
    Shape,
    has_byte_scales,
    piece_rows,
    plan_config,
    with_combine,
)

# The GPUs whose asynchronous matrix units take 64 rows, and from how many copies of the keys Triton feeds them.
ASYNC_COPIES = {"sm90": 2, "sm100": 3, "sm103": 3}


def plan(spec: CacheSpec, device: Device) -> PlanConfig:
    # Where shared memory is short, whole tiles of keys are worth more than rows.
    most, keys = 64, 64
    if has_byte_scales(spec):  # Each block scales the keys anew, so rows are worth more. `mma.sync` spills at 64.
        most, keys = 64 if device.arch in ASYNC_COPIES else 32, 32
    elif _widens_once(spec, device) and spec.is_packed:  # Its four groups spill at 64.
        most = 32
    fitting = (rows for rows in BLOCK_ROWS if rows <= most and _fits(spec, spec.dtype, rows, keys, device))
    workers = device.processors * (2 if _in_pairs(spec, device) else 1)
    return plan_config(workers, max(fitting, default=16), "interpreter" if device.arch == "cpu" else "portable")


def config(shape: Shape, plan: PlanConfig, device: Device) -> DecodeConfig:
    spec, query_dtype = shape.spec, shape.query_dtype
    widened = spec.codec.query_dtype or torch.float16
    dtype = next((dtype for dtype in (query_dtype, spec.dtype) if dtype != FP8), widened)
    return with_combine(_attend(shape, *piece_rows(shape, plan), device), dtype, shape, plan)


def _attend(shape: Shape, rows: int, few_rows: int, device: Device) -> PortableDecodeConfig:
    spec, query_dtype = shape.spec, shape.query_dtype
    # For float16 values are scaled on their way to the second product, which takes buffers of its own.
    sizes = (16, 32) if spec.fields.scales.width and query_dtype == torch.float16 else (16, 32, 64)
    if has_byte_scales(spec):  # Scaling the keys takes registers, of which more rows leave few.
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
    return spec.is_fp8 and not has_byte_scales(spec) and device.arch.startswith("sm8")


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


def _fits(spec: CacheSpec, query_dtype: torch.dtype, rows: int, keys: int, device: Device) -> bool:
    return _tile_bytes(spec, query_dtype, rows, keys, device) <= device.shared_bytes


def _tile_bytes(spec: CacheSpec, query_dtype: torch.dtype, rows: int, keys: int, device: Device) -> int:
    """The shared memory of the query, the keys and the probabilities, all 16-bit."""
    # Triton lays 16-bit keys out once for each product if they were scaled, or meet an FP8 query.
    copies = 2 if has_byte_scales(spec) or (query_dtype == FP8 and not spec.is_fp8) else 1
    if rows == 64:
        copies = ASYNC_COPIES.get(device.arch, copies)
    ahead = keys * spec.stored_width if has_byte_scales(spec) else 0  # The next keys' bytes wait there as well.
    return 2 * ((rows + copies * keys) * spec.width + rows * keys) + ahead
