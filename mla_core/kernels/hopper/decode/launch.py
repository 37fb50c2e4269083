"""The host's side of the Hopper decode kernels."""

from collections.abc import Hashable

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mla_core.kernels.cuts import CombineConfig
from mla_core.kernels.hopper.combine import hopper_combine
from mla_core.kernels.hopper.decode.kernel import hopper_decode
from mla_core.kernels.hopper.decode.shared import HopperConfig
from mla_core.kernels.launch import Launcher, constants
from mla_core.kernels.operands import Output, Query
from mla_core.kernels.paging import Pool
from mla_core.kernels.pieces import Batch
from mla_core.kernels.rows import Rows
from mla_core.layouts import Segment

Descriptors = tuple[TensorDescriptor | None, ...]
SWIZZLE_BYTES = 128
IRREGULAR = (
    "decode runs the slower portable kernel: the Hopper kernel needs q, out and the cache to start at a multiple of "
    "16 bytes, with strides that are multiples of 16 elements and below 2^31"
)


def is_regular(pool: Pool, *operands: Rows) -> bool:
    """Whether Triton knows that every row can be copied 16 bytes at a time, and every stride has 32 bits."""
    addresses, strides = pool.base.data_ptr(), pool.page_stride
    for base, token_stride, head_stride in operands:
        addresses, strides = addresses | base.data_ptr(), strides | token_stride | head_stride
    return (addresses | strides) % 16 == 0 and strides < 1 << 31


def describe_pages(storage: torch.Tensor, segments: tuple[Segment, Segment], box: int) -> Descriptors:
    """A TMA descriptor for each segment. Plain and segmented pages differ only in these strides."""
    return tuple(_describe(storage, segment, box) if box else None for segment in segments)


def _describe(storage: torch.Tensor, segment: Segment, box: int) -> TensorDescriptor:
    shape, strides = (*storage.shape[:2], segment.width), (storage.stride(0), segment.token_stride, 1)
    view = storage.as_strided(shape, strides, storage.storage_offset() + segment.start)
    strip_bytes = min(SWIZZLE_BYTES, segment.width * storage.itemsize)
    layout = gl.NVMMASharedLayout(strip_bytes, 8 * storage.itemsize, rank=3)
    return TensorDescriptor.from_tensor(view, [1, box, strip_bytes // storage.itemsize], layout)


def attend_and_merge(
    grid: tuple[int, int],
    batch: Batch,
    query: Query,
    pool: Pool,
    out: Output,
    configs: tuple[HopperConfig, CombineConfig],
    descriptors: Descriptors,
    spec: Hashable,
) -> None:
    """The operands must be regular. `spec` stands for the constants in `pool`."""
    combine = configs[1]
    dtypes = (batch.page_table.dtype, query.latent.base.dtype, out.result.base.dtype)
    variant = (spec, configs, grid, dtypes, type(query.scale), type(pool.scale), type(out.lse))
    attend_constants, combine_constants = constants(configs)
    with Launcher(batch.plan.device, variant) as launch:
        # Four warpgroups share the register file; the partitions then trade registers.
        arguments = (*batch, query, pool, out, attend_constants, *descriptors)
        launch(hopper_decode, (grid[0], 1, 1), arguments, num_warps=4, maxnreg=128, launch_pdl=True)
        arguments = (batch.plan, batch.heads, batch.total_rows, out, pool.scale, combine_constants)
        launch(
            hopper_combine, (*grid, 1), arguments, num_warps=combine.warps, maxnreg=combine.registers, launch_pdl=True
        )
