"""Loads a whole tile by TMA, as boxes of keys that each lie in one page."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_core.kernels.common.keys import find_in_pages
from mla_core.kernels.common.paging import Pool, address
from mla_core.kernels.common.pieces import TILE, Batch, Piece
from mla_core.kernels.decode.hopper.shared import HALF, ROPE, HopperDecodeConfig, Tiles, await_turn
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret, tma_load


class Descriptors(NamedTuple):
    """The two segments, as `launch.describe` gives them."""

    latent: gl.base_value
    rope: gl.base_value


@gluon.jit
def copy_tile(
    batch: Batch,
    piece: Piece,
    pool: Pool,
    tile: gl.tensor,
    descriptors: Descriptors,
    tiles: Tiles,
    step: gl.tensor,
    config: HopperDecodeConfig,
) -> None:
    BYTES: gl.constexpr = TILE * descriptors.latent.dtype.primitive_bitwidth // 8
    boxes: gl.tuple = ()
    for first in gl.static_range(0, TILE, config.box):
        page, token, _ = find_in_pages(batch, piece, pool, tile * TILE + first)  # TMA checks the page itself.
        boxes = boxes + ((page.to(gl.int32), token),)
    # A zero that the compiler cannot see keeps the loop over strips rolled. Up to 36 copies in a row would spill.
    zero = tile >> 31 if config.box == 16 else 0
    turn = await_turn(tiles, step, config)
    for side in gl.static_range(config.halves):
        half = tiles.halves[side]
        ring.wait_free(half.emptied, turn)
        filled = half.filled.index(turn.stage)
        mbarrier.expect(filled, (HALF + ROPE * (config.rope and side == config.halves - 1)) * BYTES)
        _copy_boxes(descriptors.latent, boxes, HALF * side, zero, filled, half.latents.index(turn.stage))
    if config.rope:
        _copy_boxes(descriptors.rope, boxes, 0, 0, filled, tiles.ropes.index(turn.stage))


@gluon.jit
def prefetch_first_tile(batch: Batch, piece: Piece, pool: Pool) -> None:
    """Into L2, which is coherent: this may overlap the previous kernel, whatever that one writes.

    Each warp takes a quarter, which is no larger than a box and so lies in one page.
    """
    QUARTER: gl.constexpr = TILE // 4
    warp = gl.arange(0, 4, gl.SliceLayout(1, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
    start = piece.begin * TILE + warp * QUARTER
    page, token, live = find_in_pages(batch, piece, pool, start)
    keys = gl.where(live, gl.minimum(piece.length - start, QUARTER), 0)
    _prefetch(address(pool, pool.latent, page, token, 0), keys * pool.latent.token_stride)
    if pool.rope.width > 0 and pool.latent.token_stride == pool.latent.width:  # They are not between the latents.
        _prefetch(address(pool, pool.rope, page, token, 0), keys * pool.rope.token_stride)


@gluon.jit
def _copy_boxes(
    descriptor: gl.base_value,
    boxes: gl.tuple,
    column: gl.constexpr,
    zero: gl.tensor,
    filled: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    """A swizzled matrix is stored as strips of one swizzle width, so each box of each strip is contiguous."""
    AT_ONCE: gl.constexpr = descriptor.block_shape[1]
    STRIP: gl.constexpr = descriptor.block_shape[3]
    COPIES: gl.constexpr = target.shape[1] // STRIP // AT_ONCE
    SHAPE: gl.constexpr = [COPIES * len(boxes), AT_ONCE * TILE // len(boxes), STRIP]
    blocks = reinterpret(target, target.dtype, SHAPE, target.layout)
    for copy in tl.range(COPIES + zero, disable_licm=True):
        for index in gl.static_range(len(boxes)):
            block = ring.as_block(blocks.index(copy * len(boxes) + index), descriptor)
            page, token = boxes[index]
            tma_load(descriptor, [page, column // STRIP + copy * AT_ONCE, token, 0], filled, block)


@gluon.jit
def _prefetch(pointer: gl.tensor, elements: gl.tensor) -> None:
    """Once for each warp."""
    gl.inline_asm_elementwise(
        "{ .reg .pred one; elect.sync $0|one, -1; setp.gt.and.s32 one, $2, 0, one;"
        " @one cp.async.bulk.prefetch.L2.global [$1], $2; }", "=&r,l,r",
        [pointer.to(gl.int64), elements * (pointer.dtype.element_ty.primitive_bitwidth // 8)],
        gl.int32, is_pure=False, pack=1,
    )  # fmt: skip
