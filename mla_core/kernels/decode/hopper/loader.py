"""The partition that keeps the ring of tiles full, across piece boundaries.

TMA copies whole tiles, where the pages allow it. The others are gathered, with zeros for keys that are not live.
Tokens that are dequantised go through registers instead.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.common import pieces
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pieces import TILE, Batch, Piece
from mla_core.kernels.decode.hopper import boxes, dequantise, gather
from mla_core.kernels.decode.hopper.shared import HopperDecodeConfig, Tiles


@gluon.jit
def load_tiles(
    batch: Batch,
    pool: Pool,
    extra: Batch,
    extra_pool: Pool | None,
    descriptors: boxes.Descriptors,
    tiles: Tiles,
    config: HopperDecodeConfig,
) -> None:
    worker, step = pieces.this_worker(batch), 0
    for record in tl.range(worker.first, worker.last, disable_licm=True):
        piece = pieces.read_piece(batch, record)
        if batch.mode.extra:
            own, rest = pieces.by_list(piece)
            if own.begin < own.end:
                step = dequantise.load_run(batch, own, pool, tiles, step, config)
            if rest.begin < rest.end:
                step = dequantise.load_run(extra, rest, extra_pool, tiles, step, config)
        elif config.ahead > 0:
            step = dequantise.load_run(batch, piece, pool, tiles, step, config)
        else:
            step = _copy_run(batch, piece, pool, descriptors, tiles, step, config)


@gluon.jit
def _copy_run(
    batch: Batch,
    piece: Piece,
    pool: Pool,
    descriptors: boxes.Descriptors,
    tiles: Tiles,
    step: gl.tensor,
    config: HopperDecodeConfig,
) -> gl.tensor:
    """Returns the new `step`."""
    rest = piece.begin
    if config.box > 0:
        if step == 0:
            boxes.prefetch_first_tile(batch, piece, pool)
        rest = piece.end - (pieces.tile_at(batch, piece, piece.end - 1) >= piece.length // TILE).to(gl.int32)
        for tile in tl.range(piece.begin, rest, disable_licm=True):
            boxes.copy_tile(batch, piece, pool, pieces.tile_at(batch, piece, tile), descriptors, tiles, step, config)
            step += 1
    # Only the packed format has so few addresses that keeping them takes fewer registers than finding them.
    for tile in tl.range(rest, piece.end, disable_licm=not config.packed):
        gather.gather_tile(batch, piece, pool, pieces.tile_at(batch, piece, tile) * TILE, tiles, step, config)
        step += 1
    return step
