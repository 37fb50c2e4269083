"""The warpgroup that scores each tile against the piece's rows, and runs the softmax."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from mla_core.kernels import masks, operands, pieces, softmax
from mla_core.kernels.hopper import ring
from mla_core.kernels.hopper.compat import reinterpret, sync_partition
from mla_core.kernels.hopper.decode.loader import hide_keys
from mla_core.kernels.hopper.decode.query import copy_query
from mla_core.kernels.hopper.decode.shared import ROWS, Half, HopperConfig, QueryTiles, Tiles, Weights
from mla_core.kernels.hopper.ring import Turn
from mla_core.kernels.operands import Output, Query
from mla_core.kernels.overlap import admit_next_kernel, await_previous_kernel
from mla_core.kernels.paging import Pool
from mla_core.kernels.pieces import TILE, Batch, Worker
from mla_core.kernels.softmax import Softmax


@gluon.jit
def score_tiles(
    batch: Batch,
    worker: Worker,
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
    row, key = gl.arange(0, ROWS, BY_ROW), gl.arange(0, TILE, gl.SliceLayout(0, SCORES))
    step = 0
    for record in range(worker.first, worker.last):
        piece = pieces.read_piece(batch, record)
        visible = masks.visible_keys(piece.length, piece.horizon, (piece.row + row) // batch.heads)
        seen_by_all = masks.visible_keys(piece.length, piece.horizon, piece.row // batch.heads)
        if config.terms == 1:
            copy_query(batch, piece, query, q)
            scale = operands.score_scale(query, pool)
        else:
            await_previous_kernel()
            mbarrier.wait(q.split, (record - worker.first) & 1)
            scale = operands.score_scale(query, pool) * q.factors.load(BY_ROW)

        state = softmax.begin(gl.zeros([ROWS], gl.float32, BY_ROW))
        if config.fp8 and piece.length <= TILE:  # Too few keys for the FP8 product's errors to average out.
            turn = ring.turn_of(step, config.stages)
            scores = hide_keys(
                _multiply_finely(q, piece.begin, tiles, turn, SCORES, config), key, piece.length, visible, config.box
            )
            state = _weigh(state, scores, scale, weights, turn, True, config.slack)
        else:
            for tile in range(piece.begin, piece.end):
                turn = ring.turn_of(step + tile - piece.begin, config.stages)
                scores = _multiply(q, tile >> 31, tiles, turn, SCORES, config)
                if (tile + 1) * TILE > seen_by_all:
                    scores = hide_keys(scores, key, piece.length - tile * TILE, visible - tile * TILE, config.box)
                state = _weigh(state, scores, scale, weights, turn, tile + 1 == piece.end, config.slack)
        step += piece.end - piece.begin
        operands.store_lse(out, piece, row, softmax.log2_sum(state))
    # Only now: admitted earlier, the merge's programs would crowd onto the first SMs to finish.
    admit_next_kernel()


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


@gluon.jit
def _multiply(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperConfig
) -> gl.tensor:
    """`zero` is 0, but ptxas cannot tell, or it would keep all of the query's wgmma descriptors in registers."""
    nothing = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    left = _accumulate(q.left, zero, _await_keys(tiles.left, turn, config), nothing, False)
    latents, ropes = _await_keys(tiles.right, turn, config), tiles.ropes.index(turn.stage)
    if config.fp8:
        # An FP8 wgmma keeps only about 14 bits of its accumulator: two short sums lose half as much as one long.
        right = _accumulate(q.right, zero, latents, _accumulate(q.rope, zero, ropes, nothing, False), True)
        left, right = warpgroup_mma_wait(0, deps=[left, right])
        scores = left + right
    else:
        scores = _accumulate(q.rope, zero, ropes, _accumulate(q.right, zero, latents, left, True), True)
        scores = warpgroup_mma_wait(0, deps=[scores])
        sync_partition()  # The weights will overwrite the rope tile, which every warp reads.
    return scores


@gluon.jit
def _multiply_finely(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperConfig
) -> gl.tensor:
    """As five short sums, one after another: slower, and about twice as accurate again."""
    nothing = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    left, right = _await_keys(tiles.left, turn, config), _await_keys(tiles.right, turn, config)
    scores = warpgroup_mma_wait(0, deps=[_accumulate(q.rope, zero, tiles.ropes.index(turn.stage), nothing, False)])
    return _add_strips(q.right, right, _add_strips(q.left, left, scores, zero), zero)


@gluon.jit
def _add_strips(
    terms: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, scores: gl.tensor, zero: gl.tensor
) -> gl.tensor:
    TERMS: gl.constexpr = terms.shape[0]
    terms = reinterpret(terms, terms.dtype, [2 * TERMS, ROWS, 128], terms.layout)
    keys = reinterpret(keys, keys.dtype, [2, TILE, 128], keys.layout)
    for strip in range(2 * TERMS + zero):  # Unrolled, it would take more registers than the scorer has.
        scores += warpgroup_mma(terms.index(strip), keys.index(strip % 2).permute((1, 0)), scores, use_acc=False)
    return scores


@gluon.jit
def _await_keys(half: Half, turn: Turn, config: HopperConfig) -> gl.shared_memory_descriptor:
    ring.wait_ready(half.filled, turn)
    if config.box == 0:
        fence_async_shared()
    return half.latents.index(turn.stage)


@gluon.jit
def _accumulate(
    terms: gl.shared_memory_descriptor,
    zero: gl.tensor,
    keys: gl.shared_memory_descriptor,
    acc: gl.tensor,
    ADD: gl.constexpr,
) -> gl.tensor:
    """Starts `acc + sum(terms) @ keys.T`, smallest term first."""
    TERMS: gl.constexpr = terms.shape[0]
    for index in gl.static_range(TERMS):
        term = terms.index(zero + (TERMS - 1 - index))
        acc = warpgroup_mma(term, keys.permute((1, 0)), acc, use_acc=ADD or index > 0, is_async=True)
    return acc
