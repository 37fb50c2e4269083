"""The warpgroup that scores each tile against the piece's rows, and runs the softmax."""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from mla_core.kernels.common import masks, operands, pieces, softmax
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.pieces import TILE, Batch, Piece
from mla_core.kernels.common.softmax import Softmax
from mla_core.kernels.decode.hopper import packed
from mla_core.kernels.decode.hopper.query import copy_query
from mla_core.kernels.decode.hopper.scores import multiply, multiply_finely
from mla_core.kernels.decode.hopper.shared import (
    ROWS,
    HopperConfig,
    QueryTiles,
    Tiles,
    Weights,
)
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.ring import Turn


@gluon.jit
def score_tiles(
    batch: Batch,
    query: Query,
    pool: Pool,
    out: Output,
    q: QueryTiles,
    tiles: Tiles,
    weights: Weights,
    config: HopperConfig,
) -> None:
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 32 if config.fp8 else 16])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    row = gl.arange(0, ROWS, BY_ROW)
    product: gl.constexpr = packed.multiply if config.packed else multiply
    worker, step = pieces.this_worker(batch), 0
    for record in tl.range(worker.first, worker.last, disable_licm=True):
        piece = pieces.read_piece(batch, record)
        sight = _sight_of(batch, piece, row, q)
        if config.terms == 1:
            copy_query(batch, piece, query, q)
            scale = operands.score_scale(query, pool)
        else:
            await_previous_kernel()
            mbarrier.wait(q.split, (record - worker.first) & 1)
            scale = operands.score_scale(query, pool) * q.factors.load(BY_ROW)

        state = softmax.begin(gl.zeros([ROWS], gl.float32, BY_ROW))
        begin = piece.begin
        # Too few keys for the FP8 product's errors to average out. The packed format always takes short sums.
        if config.fp8 and not config.packed and _may_see_few_keys(batch, piece):
            turn = ring.turn_of(step, config.stages)
            scores = multiply_finely(q, piece.end >> 31, tiles, turn, SCORES, config)
            scores = _mask(scores, batch, piece, sight, 0, tiles, turn)
            state = _weigh(state, scores, scale, weights, turn, piece.end == 1, config.slack)
            begin += 1
        for tile in range(begin, piece.end):
            turn = ring.turn_of(step + tile - piece.begin, config.stages)
            scores = product(q, tile >> 31, tiles, turn, SCORES, config)
            scores = _mask(scores, batch, piece, sight, tile * TILE, tiles, turn)
            state = _weigh(state, scores, scale, weights, turn, tile + 1 == piece.end, config.slack)
        piece = pieces.read_piece(batch, record)  # Again, so that it holds fewer registers during the loop.
        step += piece.end - piece.begin
        operands.store_lse(out, piece, row, softmax.log2_sum(state))
    # Only now: admitted earlier, the merge's programs would crowd onto the first SMs to finish.
    admit_next_kernel()


@gluon.jit
def _sight_of(batch: Batch, piece: Piece, row: gl.tensor, q: QueryTiles) -> masks.Sight:
    """A tree's bits wait in shared memory: few tiles need them, and the loop over tiles has no registers to spare."""
    if batch.tree is None:
        return masks.sight_of(batch, piece, row)
    else:
        await_previous_kernel()  # It may have written the tree.
        common, bits = masks.sight_of(batch, piece, row)
        q.tree.store(bits)
        return masks.Sight(common, q.tree)


@gluon.jit
def _may_see_few_keys(batch: Batch, piece: Piece) -> gl.tensor:
    """In the piece's first tile. An invariant row may not go by its request's length, and a list's says little."""
    if batch.mode.invariant or batch.slots is not None:
        few = piece.begin == 0
    else:
        few = piece.length <= TILE
    return few


@gluon.jit
def _mask(
    scores: gl.tensor, batch: Batch, piece: Piece, sight: masks.Sight, start: gl.tensor, tiles: Tiles, turn: Turn
) -> gl.tensor:
    """The loader has read a list already, and few tiles of a request have keys to hide."""
    BY_KEY: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    if batch.slots is not None:
        scores = masks.hide_unlisted(scores, tiles.ceilings.index(2 * turn.stage).load(BY_KEY)[None, :])
    elif start + TILE > sight.common:
        own = sight.own if batch.tree is None else sight.own.load(gl.SliceLayout(1, scores.type.layout))
        column = gl.arange(0, TILE, BY_KEY)
        scores = masks.hide_unseen(scores, batch, piece, masks.Sight(sight.common, own), start, column)
    return scores


@gluon.jit
def _weigh(
    state: Softmax,
    scores: gl.tensor,
    scale: gl.tensor,
    weights: Weights,
    turn: Turn,
    last: gl.tensor,
    SLACK: gl.constexpr,
) -> Softmax:
    """One step of the softmax, handed on to the value warpgroups."""
    state, matrix, decay = softmax.update(state, scores, scale, SLACK)
    weights.matrices.index(turn.stage).store(matrix.to(weights.matrices.dtype))
    weights.decays.index(turn.stage).store(decay)
    if last:
        weights.norms.index(turn.stage).store(softmax.normaliser(state.total))
    fence_async_shared()
    ring.signal(weights.scored, turn)
    return state
