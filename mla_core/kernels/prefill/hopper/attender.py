"""A warpgroup that attends with one half of each tile's rows."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_core.kernels.common import masks, softmax
from mla_core.kernels.common.pieces import INVALID
from mla_core.kernels.common.rows import Rows, row_start
from mla_core.kernels.prefill import schedule
from mla_core.kernels.prefill.hopper.shared import (
    FIELDS,
    HALF,
    ROWS,
    STAGES,
    Channel,
    Shared,
    block_of,
)
from mla_core.kernels.prefill.schedule import PrefillBatch, QueryTile
from mla_core.kernels.sm90 import registers, ring
from mla_core.kernels.sm90.ring import Turn, turn_of


@gluon.jit
def _receive(shared: Shared, turn: Turn) -> QueryTile:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    ring.wait_ready(shared.q.ready, turn)
    fields = ()  # type: tuple
    for field in gl.static_range(FIELDS):
        fields += (gl.max(shared.tile_queue.index(turn.stage * FIELDS + field).load(ONE), 0),)
    return QueryTile(*fields)


@gluon.jit
def attend(
    shared: Shared, batch: PrefillBatch, out: Rows, lse: gl.tensor, scale: gl.tensor, half: gl.constexpr
) -> None:
    lap, step = gl.to_tensor(0), gl.to_tensor(0)
    tile = _receive(shared, Turn(gl.to_tensor(half), lap))
    while tile.head >= 0:
        mine = Turn(gl.to_tensor(half), lap)
        output, step = _attend_tile(shared, batch, tile, mine, step, lse, scale)
        _store(out, batch, tile, mine, output.to(out.base.dtype.element_ty))
        lap ^= 1
        tile = _receive(shared, Turn(mine.stage, lap))


@gluon.jit
def _attend_tile(
    shared: Shared, batch: PrefillBatch, tile: QueryTile, mine: Turn, step: gl.tensor, lse: gl.tensor, scale: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the output of this half's rows, and the new `step`, which counts on from tile to tile."""
    KEYS: gl.constexpr = shared.v.blocks.shape[1]
    WIDTH: gl.constexpr = shared.v.blocks.shape[2]
    DTYPE: gl.constexpr = shared.v.blocks.dtype
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    row = mine.stage * HALF + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))
    column = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    visible = schedule.visible_keys(batch, tile, row, ROWS)
    key = schedule.first_key(tile, KEYS)
    state = softmax.begin(gl.zeros([HALF], gl.float32, gl.SliceLayout(1, SCORES)), tile.key_start != INVALID)
    acc = gl.zeros([HALF, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))

    scores = hopper.warpgroup_mma_wait(0, deps=[_score(shared, mine, step, SCORES)])
    ring.signal(shared.k.free, turn_of(step, STAGES))
    mbarrier.arrive(shared.q.free.index(mine.stage), pred=key + KEYS >= tile.keys)
    scores = masks.hide(scores, column, -key, (visible - key)[:, None])
    state, probs, decay = softmax.update(state, scores, scale, DTYPE)
    packed = registers.pack(probs.to(DTYPE))
    key += KEYS

    # The same loop twice. The second has the diagonal, and always the last step, which frees the queries.
    for closing in gl.static_range(2):
        end = tile.keys if closing else gl.minimum(schedule.diagonal(batch, tile, ROWS), tile.keys - KEYS)
        while key < end:
            scoring = _score(shared, mine, step + 1, SCORES)
            summing, operand = _weigh(shared.v, step, packed, acc, decay)
            scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
            ring.signal(shared.k.free, turn_of(step + 1, STAGES))
            if closing:
                mbarrier.arrive(shared.q.free.index(mine.stage), pred=key + KEYS >= tile.keys)
                scores = masks.hide(scores, column, 0, (visible - key)[:, None])
            state, probs, decay = softmax.update(state, scores, scale, DTYPE)
            acc, _ = hopper.warpgroup_mma_wait(0, deps=[summing, operand])
            ring.signal(shared.v.free, turn_of(step, STAGES))
            packed = registers.pack(probs.to(DTYPE))
            key += KEYS
            step += 1

    summing, operand = _weigh(shared.v, step, packed, acc, decay)
    schedule.store_lse(lse, batch, tile, row, state)
    normaliser = gl.convert_layout(softmax.normaliser(state.row_sum), gl.SliceLayout(1, acc.type.layout))
    acc, _ = hopper.warpgroup_mma_wait(0, deps=[summing, operand])
    ring.signal(shared.v.free, turn_of(step, STAGES))
    return acc * normaliser[:, None], step + 1


@gluon.jit
def _score(shared: Shared, mine: Turn, step: gl.tensor, LAYOUT: gl.constexpr) -> gl.base_value:
    """Starts `queries @ keys.T`."""
    KEYS: gl.constexpr = shared.k.blocks.shape[1]
    turn, scores = turn_of(step, STAGES), gl.zeros([HALF, KEYS], gl.float32, LAYOUT)
    ring.wait_ready(shared.k.ready, turn)
    for index in gl.static_range(shared.k.blocks.shape[0] // STAGES):
        queries, keys = block_of(shared.q, mine, index), block_of(shared.k, turn, index).permute((1, 0))
        scores = hopper.warpgroup_mma(queries, keys, scores, use_acc=index > 0, is_async=True)
    return scores


@gluon.jit
def _weigh(
    channel: Channel, step: gl.tensor, packed: gl.tensor, acc: gl.tensor, decay: gl.tensor
) -> tuple[gl.base_value, gl.tensor]:
    """Starts `acc * decay + probs @ values`. The probabilities are returned too: they must live until it ends."""
    turn = turn_of(step, STAGES)
    probs = gl.convert_layout(
        registers.unpack(packed, channel.blocks.dtype), gl.DotOperandLayout(0, acc.type.layout, 2)
    )
    ring.wait_ready(channel.ready, turn)
    return hopper.warpgroup_mma(
        probs, block_of(channel, turn, 0), registers.decay_rows(acc, decay), is_async=True
    ), probs


@gluon.jit
def _store(out: Rows, batch: PrefillBatch, tile: QueryTile, mine: Turn, output: gl.tensor) -> None:
    if output.dtype.primitive_bitwidth == 16:  # As they lie, each store would fill half of a 32-byte sector.
        output = gl.convert_layout(output, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    LAYOUT: gl.constexpr = output.type.layout
    row = tile.first_row + mine.stage * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, output.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(row_start(out, tile.query_start + row, schedule.out_head(batch, tile)) + column, output, row >= 0)
