"""The host's side of the Hopper decode kernels."""

import functools
from collections.abc import Sequence

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mla_core.formats.layouts import Segment
from mla_core.kernels.combine.hopper import hopper_combine
from mla_core.kernels.combine.splits import CombineConfig
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pieces import TILE, Batch
from mla_core.kernels.decode.hopper.kernel import hopper_decode
from mla_core.kernels.decode.hopper.shared import HALF, HopperDecodeConfig, registers_at_entry
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.lists import Lists
from mla_core.runtime.launch import constants, launch

SWIZZLE_BYTES = 128
NEEDS = (
    "the Hopper kernel needs q, out and the cache to start at a multiple of 16 bytes, "
    "with strides that are multiples of 16 elements and below 2^31"
)


def attend(
    workers: int,
    batch: Batch,
    lists: Lists,
    planning: PlanConfig | None,
    query: Query,
    pool: Pool,
    out: Output,
    config: HopperDecodeConfig,
    descriptors: Sequence[TensorDescriptor | None],
) -> None:
    """Launches the attention kernel on regular operands. The descriptors are the latents' and the rope parts'."""
    arguments = (
        *batch[:-1],
        constants(batch.mode),
        *lists,
        planning,
        query,
        pool,
        out,
        constants(config),
        *descriptors,
    )
    options = {"num_warps": 4 * config.loaders, "maxnreg": registers_at_entry(config.loaders), "launch_pdl": True}
    launch(hopper_decode, (workers,), pool.base.device, *arguments, **options)


def combine(grid: tuple[int, int], batch: Batch, pool: Pool, out: Output, config: CombineConfig) -> None:
    arguments = (batch.plan, batch.heads, batch.total_rows, out, pool.scale, constants(config), batch.mode.sharing)
    options = {"num_warps": config.warps, "maxnreg": config.registers, "launch_pdl": True}
    launch(hopper_combine, grid, batch.plan.device, *arguments, **options)


def describe(storage: torch.Tensor, segment: Segment, box: int) -> TensorDescriptor:
    """A segment as `[pages, strips, tokens, columns]`. Plain and segmented pages differ only in the strides.

    A box of 64 keys takes all of a half tile's strips in one copy. A smaller box's strips do not land side by side.
    """
    (pages, page_size), columns = storage.shape[:2], min(SWIZZLE_BYTES // storage.itemsize, segment.width)
    shape = (pages, segment.width // columns, page_size, columns)
    strides = (storage.stride(0), columns, segment.token_stride, 1)
    view = storage.as_strided(shape, strides, storage.storage_offset() + segment.start)
    strips = min(HALF.value, segment.width) // columns if box == TILE.value else 1
    return TensorDescriptor.from_tensor(view, [1, strips, box, columns], _layout(columns, storage.itemsize))


@functools.cache
def _layout(columns: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(columns * itemsize, 8 * itemsize, rank=4)
