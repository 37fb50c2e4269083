"""The host's side of the Hopper decode kernel."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mla_core.kernels.hopper.decode.kernel import hopper_decode
from mla_core.kernels.hopper.decode.shared import HopperConfig
from mla_core.kernels.launch import constants, launch
from mla_core.kernels.operands import Output, Query
from mla_core.kernels.paging import Pool
from mla_core.kernels.pieces import Batch
from mla_core.kernels.rows import Rows
from mla_core.layouts import Segment

Descriptors = tuple[TensorDescriptor | None, ...]
SWIZZLE_BYTES = 128


def is_aligned(query: Query, pool: Pool) -> bool:
    """Whether every row starts where Triton knows that it can copy 16 bytes at a time."""
    return not (_misalignment(query.latent) | _misalignment(query.rope) | pool.base.data_ptr() | pool.page_stride) % 16


def _misalignment(rows: Rows) -> int:
    return rows.base.data_ptr() | rows.token_stride | rows.head_stride


def describe_pages(storage: torch.Tensor, segments: tuple[Segment, Segment], box: int) -> Descriptors:
    """A TMA descriptor for each segment. Plain and segmented pages differ only in these strides."""
    return tuple(_describe(storage, segment, box) if box else None for segment in segments)


def _describe(storage: torch.Tensor, segment: Segment, box: int) -> TensorDescriptor:
    shape, strides = (*storage.shape[:2], segment.width), (storage.stride(0), segment.token_stride, 1)
    view = storage.as_strided(shape, strides, storage.storage_offset() + segment.start)
    strip_bytes = min(SWIZZLE_BYTES, segment.width * storage.itemsize)
    layout = gl.NVMMASharedLayout(strip_bytes, 8 * storage.itemsize, rank=3)
    return TensorDescriptor.from_tensor(view, [1, box, strip_bytes // storage.itemsize], layout)


def attend(
    workers: int, batch: Batch, query: Query, pool: Pool, out: Output, config: HopperConfig, descriptors: Descriptors
) -> None:
    arguments = (*batch, query, pool, out, constants(config), *descriptors)
    # Four warpgroups' worth of warps share the register file; the partitions then trade registers.
    launch(hopper_decode, (workers,), batch.plan.device, *arguments, num_warps=4, maxnreg=128, launch_pdl=True)
