"""The warpgroup that scores each tile against the piece's rows, and runs the softmax."""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from mla_core.kernels.common import masks, operands, pieces, softmax
from mla_core.kernels.common.keys import is_valid
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel, publish
from mla_core.kernels.common.pieces import TILE, Batch, Piece
from mla_core.kernels.common.softmax import Softmax
from mla_core.kernels.decode.hopper import mantissas, scores_widened
from mla_core.kernels.decode.hopper.query import await_query, start_query
from mla_core.kernels.decode.hopper.scores import multiply, multiply_finely
from mla_core.kernels.decode.hopper.shared import (
    ROWS,
    HopperDecodeConfig,
    Probabilities,
    QueryTiles,
    Tiles,
)
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import sync_partition
from mla_core.kernels.sm90.registers import pinned
from mla_core.kernels.sm90.ring import Turn

ALL_THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def score_tiles(
    batch: Batch,
    query: Query,
    sinks: gl.tensor | None,
    pool: Pool,
    out: Output,
    q: QueryTiles,
    tiles: Tiles,
    probs: Probabilities,
    config: HopperDecodeConfig,
) -> None:
    worker, step = pieces.this_worker(batch), 0
    for record in tl.range(worker.first, worker.last, disable_licm=True):
        piece, lap = pieces.read_piece(batch, record), (record - worker.first) & 1
        work = (piece, record, lap, step)
        if config.widen and config.few_rows > 0 and piece.rows <= config.few_rows:
            step = _score_piece(batch, query, sinks, pool, out, q, tiles, probs, config, *work, config.few_rows)
        else:
            HEIGHT: gl.constexpr = config.rows if config.widen or config.narrow else ROWS
            step = _score_piece(batch, query, sinks, pool, out, q, tiles, probs, config, *work, HEIGHT)
    if batch.mode.sparse:  # The merge reads the plan before it waits.
        publish()
    # Only now: admitted earlier, the merge's programs would crowd onto the first SMs to finish.
    admit_next_kernel()


@gluon.jit
def _score_piece(
    batch: Batch,
    query: Query,
    sinks: gl.tensor | None,
    pool: Pool,
    out: Output,
    q: QueryTiles,
    tiles: Tiles,
    probs: Probabilities,
    config: HopperDecodeConfig,
    piece: Piece,
    record: gl.tensor,
    lap: gl.tensor,
    step: gl.tensor,
    HEIGHT: gl.constexpr,
) -> gl.tensor:
    """Scores `HEIGHT` rows. Returns the new `step`, which counts tiles on from piece to piece."""
    SCORES: gl.constexpr = _scores_layout(HEIGHT, config.fp8 and not config.widen)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    mask = _row_mask(batch, piece, _count(HEIGHT, BY_ROW), q)
    if config.widen:
        valid = _is_valid(batch, piece, pool, config)
        await_previous_kernel()
        mbarrier.wait(q.converted, lap)
    else:
        start_query(batch, piece, query, q, config)
        valid = _is_valid(batch, piece, pool, config)
        await_query()
        scale = operands.score_scale(query, pool.scale)

    state = softmax.begin(gl.zeros([HEIGHT], gl.float32, BY_ROW), valid)
    if sinks is not None:  # Only a list's first piece takes them, so they count once.
        head = (piece.row + _count(HEIGHT, BY_ROW)) % batch.heads
        state = softmax.with_sinks(state, gl.load(sinks + head, piece.begin == 0, float("-inf")))
    begin = piece.begin
    # Too few keys for the FP8 product's errors to average out.
    if config.fp8 and not config.widen and _may_see_few_keys(batch, piece):
        turn = ring.turn_of(step, config.stages)
        scores = multiply_finely(q, piece.end >> 31, tiles, turn, SCORES, config)
        scores = _mask(scores, batch, piece, mask, 0, tiles, turn, SCORES, config)
        state = _softmax_step(state, scores, scale, probs, turn, config.slack)
        ring.signal(probs.scored, turn)
        begin += 1
    for tile in tl.range(begin, piece.end, disable_licm=config.widen and config.rows == ROWS):
        turn = ring.turn_of(step + tile - piece.begin, config.stages)
        if config.widen:
            scores = scores_widened.multiply(q, tile >> 31, tiles, turn, HEIGHT, config)
        else:
            scores = multiply(q, tile >> 31, tiles, turn, SCORES, config)
            if config.mantissas:
                scores = mantissas.apply(scores, q, tiles, turn, config)
            if config.narrow:
                scores = scores.permute((1, 0))
            elif config.rope and not config.fp8:
                sync_partition()  # The probabilities will overwrite the rope tile, which every warp reads.
        start = pieces.tile_at(batch, piece, tile) * TILE
        scores = _mask(scores, batch, piece, mask, start, tiles, turn, SCORES, config)
        if config.widen:  # Read again for each tile, since the product leaves no registers for them.
            scale = q.scales.slice(0, HEIGHT).load(BY_ROW)
        state = _softmax_step(state, scores, scale, probs, turn, config.slack)
        # Always true. With it, the arriving thread is chosen once a piece, and not from a spilled thread id.
        ring.signal(probs.scored, turn, pred=piece.begin >= 0)
    piece = pieces.read_piece(batch, record)  # Again, so that it holds fewer registers during the loop.
    operands.store_lse(out, piece, _count(HEIGHT, BY_ROW), softmax.log2_sum(state))
    if config.rows < ROWS:
        operands.void_rows_past(out, batch, piece, gl.arange(0, out.width, ALL_THREADS), config.rows)
    return step + piece.end - piece.begin


@gluon.constexpr_function
def _scores_layout(height: int, fp8_product: bool) -> object:
    """That of a wgmma's result. Fewer rows come through shared memory, and can be spread over all four warps."""
    if height < 64:
        return gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32 if fp8_product else 16])


@gluon.jit
def _count(END: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return pinned(gl.arange(0, END, LAYOUT))


@gluon.jit
def _row_mask(batch: Batch, piece: Piece, row: gl.tensor, q: QueryTiles) -> masks.RowMask:
    """A tree's bits wait in shared memory: few tiles need them, and the loop over tiles has no registers to spare."""
    if batch.tree is None:
        return masks.row_mask(batch, piece, row)
    else:
        await_previous_kernel()  # It may have written the tree.
        common, bits = masks.row_mask(batch, piece, row)
        parked = q.tree.slice(0, row.shape[0])
        parked.store(bits)
        return masks.RowMask(common, parked)


@gluon.jit
def _is_valid(batch: Batch, piece: Piece, pool: Pool, config: HopperDecodeConfig) -> gl.tensor:
    """This runs while the query is on its way. Most pieces take one round of loads."""
    ENTRIES: gl.constexpr = 256 if pool.page_size >= 16 or config.ahead > 0 else 2048
    return is_valid(batch, piece, pool, _count(ENTRIES, ALL_THREADS), config.rows)


@gluon.jit
def _may_see_few_keys(batch: Batch, piece: Piece) -> gl.tensor:
    """In the piece's first tile. An invariant row may not go by its request's length, and a list's says little."""
    if batch.mode.invariant or batch.mode.sparse:
        few = piece.begin == 0
    else:
        few = piece.length <= TILE
    return few


@gluon.jit
def _mask(
    scores: gl.tensor,
    batch: Batch,
    piece: Piece,
    mask: masks.RowMask,
    start: gl.tensor,
    tiles: Tiles,
    turn: Turn,
    SCORES: gl.constexpr,
    config: HopperDecodeConfig,
) -> gl.tensor:
    """Hides the keys that a row does not see, and leaves the scores in the softmax's layout."""
    if batch.mode.sparse:  # The loader has read the list already.
        validity = tiles.validity.index(2 * turn.stage).load(gl.SliceLayout(0, scores.type.layout))
        scores = masks.hide_unlisted(scores, validity[None, :])
    if config.widen or config.narrow:
        scores = scores_widened.turn_round(scores, SCORES)
    if not batch.mode.sparse and start + TILE > mask.common:  # Few tiles have keys to hide.
        own = mask.own if batch.tree is None else mask.own.load(gl.SliceLayout(1, SCORES))
        column = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))
        scores = masks.hide_unseen(scores, batch, piece, masks.RowMask(mask.common, own), start, column)
    return scores


@gluon.jit
def _softmax_step(
    state: Softmax,
    scores: gl.tensor,
    scale: gl.tensor,
    probs: Probabilities,
    turn: Turn,
    SLACK: gl.constexpr,
) -> Softmax:
    """Takes a tile into the softmax, and leaves in shared memory what the value warpgroups need of it."""
    HEIGHT: gl.constexpr = scores.shape[0]
    state, matrix, decay = softmax.update(state, scores, scale, probs.matrices.dtype, SLACK)
    probs.matrices.index(turn.stage).slice(0, HEIGHT).store(matrix.to(probs.matrices.dtype))
    probs.decays.index(turn.stage).slice(0, HEIGHT).store(decay)
    probs.norms.index(turn.stage).slice(0, HEIGHT).store(softmax.normaliser(state.row_sum))
    fence_async_shared()
    return state
