"""The two warpgroups that sum the weighted values, each for one half of the latent.

A finished piece leaves through the half tile that its warpgroup has just used up, which turns the accumulator's
layout into whole rows.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from mla_core.kernels.common import operands, pieces
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.pieces import Batch, Piece
from mla_core.kernels.decode.hopper import packed, sums_16bit, sums_fp8, sums_narrow
from mla_core.kernels.decode.hopper.query import convert_query
from mla_core.kernels.decode.hopper.shared import HALF, Half, HopperDecodeConfig, Probabilities, QueryTiles
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.ring import Turn


@gluon.jit
def sum_values(
    batch: Batch,
    query: Query,
    out: Output,
    scale: gl.tensor,
    q: QueryTiles,
    half: Half,
    probs: Probabilities,
    config: HopperDecodeConfig,
    SIDE: gl.constexpr,
) -> None:
    """`SIDE` is 0 for the left half and 1 for the right."""
    if config.halves > SIDE:
        worker, step = pieces.this_worker(batch), 0
        for record in tl.range(worker.first, worker.last, disable_licm=True):
            piece = pieces.read_piece(batch, record)
            work = (piece, record, step)
            if config.few_rows > 0 and piece.rows <= config.few_rows:
                step = _sum_piece(batch, query, out, scale, q, half, probs, config, *work, SIDE, config.few_rows)
            else:
                step = _sum_piece(batch, query, out, scale, q, half, probs, config, *work, SIDE, config.rows)


@gluon.jit
def _sum_piece(
    batch: Batch,
    query: Query,
    out: Output,
    scale: gl.tensor,
    q: QueryTiles,
    half: Half,
    probs: Probabilities,
    config: HopperDecodeConfig,
    piece: Piece,
    record: gl.tensor,
    step: gl.tensor,
    SIDE: gl.constexpr,
    HEIGHT: gl.constexpr,
) -> gl.tensor:
    """Sums for `HEIGHT` rows. Returns the new `step`, which counts tiles on from piece to piece."""
    if config.widen:
        for part in gl.static_range(SIDE, 2, config.halves):
            convert_query(batch, piece, query, scale, q, config, part * HEIGHT // 2, HEIGHT // 2)
    sums = _zeros(config, HEIGHT)
    last = step + piece.end - piece.begin - 1
    for current in range(step, last + 1):
        turn = ring.turn_of(current, config.stages)
        sums = _add_tile(sums, half, probs, turn, config, HEIGHT)
        if current < last:
            ring.signal(half.emptied, turn)

    turn = ring.turn_of(last, config.stages)
    piece = pieces.read_piece(batch, record)  # Again, so that it holds no registers during the loop.
    output = _output(sums, probs.norms.index(turn.stage), half.latents.index(turn.stage), config, HEIGHT)
    fence_async_shared()
    ring.signal(half.emptied, turn)
    _store(out, batch, piece, output, SIDE * HALF, scale)
    return last + 1


# The product for each config. These name each function in full, or Triton's cache would miss a change in it.


@gluon.jit
def _zeros(config: HopperDecodeConfig, HEIGHT: gl.constexpr) -> gl.base_value:
    if config.fp8:
        return sums_fp8.zeros(HEIGHT)
    else:
        return (sums_16bit.zeros if HEIGHT == 64 else sums_narrow.zeros)(HEIGHT)


@gluon.jit
def _add_tile(
    sums: gl.base_value, half: Half, probs: Probabilities, turn: Turn, config: HopperDecodeConfig, HEIGHT: gl.constexpr
) -> gl.base_value:
    if config.fp8:
        return (packed.add_tile if config.packed else sums_fp8.add_tile)(sums, half, probs, turn)
    elif HEIGHT == 64:
        return sums_16bit.add_tile(sums, half, probs, turn, config.ahead > 0)
    else:
        return sums_narrow.add_tile(sums, half, probs, turn)


@gluon.jit
def _output(
    sums: gl.base_value,
    norms: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    config: HopperDecodeConfig,
    HEIGHT: gl.constexpr,
) -> gl.tuple:
    if config.fp8:
        return (packed.output if config.packed else sums_fp8.output)(sums, norms, staging)
    else:
        return (sums_16bit.output if HEIGHT == 64 else sums_narrow.output)(sums, norms, staging)


@gluon.jit
def _store(out: Output, batch: Batch, piece: Piece, strips: gl.tuple, FIRST: gl.constexpr, scale: gl.tensor) -> None:
    LAYOUT: gl.constexpr = strips[0].type.layout
    WIDTH: gl.constexpr = strips[0].shape[1]
    row = gl.arange(0, strips[0].shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    for index in gl.static_range(len(strips)):
        operands.store_values(out, batch, piece, row, column + (FIRST + index * WIDTH), strips[index], scale)
