"""The host's side of the Hopper decode kernels."""

import weakref
from typing import Any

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
from mla_core.kernels.decode.hopper.shared import HALF, HopperDecodeConfig
from mla_core.runtime.launch import constants, launch

_descriptors: weakref.WeakKeyDictionary[Any, tuple[TensorDescriptor, ...]] = weakref.WeakKeyDictionary()
SWIZZLE_BYTES = 128
NEEDS = (
    "the Hopper kernel needs q, out and the cache to start at a multiple of 16 bytes, "
    "with strides that are multiples of 16 elements and below 2^31"
)


def attend(workers: int, batch: Batch, query: Query, cache: Any, out: Output, config: HopperDecodeConfig) -> None:
    """The operands must be regular. `cache` is a `KVCache`, which keeps its descriptors for as long as it lives."""
    pool, spec, descriptors = cache.pool, cache.spec, _descriptors.get(cache) if config.box else (None, None)
    if descriptors is None:
        parts = spec.segments.latent, spec.segments.rope
        descriptors = _descriptors[cache] = tuple(describe(cache.storage, part, config.box) for part in parts)
    options = (batch.page_table.dtype, batch.tree is None, batch.capacity >> 31, batch.mode)
    variant = (spec, config, options, query.latent.base.dtype, type(query.scale), _kind(out, pool))
    arguments = (*batch[:-1], constants(batch.mode), query, pool, out, constants(config), *descriptors)
    # Four warpgroups share the register file; the partitions then trade registers.
    launch(
        hopper_decode, (workers,), cache.device, *arguments, variant=variant, num_warps=4, maxnreg=128, launch_pdl=True
    )


def combine(grid: tuple[int, int], batch: Batch, pool: Pool, out: Output, config: CombineConfig) -> None:
    arguments = (batch.plan, batch.heads, batch.total_rows, out, pool.scale, constants(config))
    options = {"num_warps": config.warps, "maxnreg": config.registers, "launch_pdl": True}
    launch(hopper_combine, grid, batch.plan.device, *arguments, variant=(config, _kind(out, pool)), **options)


def describe(storage: torch.Tensor, segment: Segment, box: int) -> TensorDescriptor:
    """A segment as `[pages, strips, tokens, columns]`. Plain and segmented pages differ only in the strides.

    A box of 64 keys takes all of a half tile's strips in one copy. A smaller box's strips do not land side by side.
    """
    (pages, page_size), columns = storage.shape[:2], min(SWIZZLE_BYTES // storage.itemsize, segment.width)
    shape = (pages, segment.width // columns, page_size, columns)
    strides = (storage.stride(0), columns, segment.token_stride, 1)
    view = storage.as_strided(shape, strides, storage.storage_offset() + segment.start)
    strips = min(HALF.value, segment.width) // columns if box == TILE.value else 1
    layout = gl.NVMMASharedLayout(columns * storage.itemsize, 8 * storage.itemsize, rank=4)
    return TensorDescriptor.from_tensor(view, [1, strips, box, columns], layout)


def _kind(out: Output, pool: Pool) -> tuple[Any, ...]:
    return out.result.base.dtype, out.partials.dtype, type(out.lse), type(pool.scale)
