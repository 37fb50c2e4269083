"""Expanded attention on Hopper.

Each SM runs one program, which draws tiles until none is left. One warp loads; two warpgroups attend, with 64 of
the tile's rows each. A warpgroup scores the next keys and weighs the last values in one go, then takes its softmax
while the other has the tensor cores. They fall into that rhythm by themselves; a barrier to enforce it only costs.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_core.kernels import masks, softmax, tiles
from mla_core.kernels.hopper import registers, ring
from mla_core.kernels.hopper.compat import tma_load
from mla_core.kernels.hopper.ring import Turn, turn_of
from mla_core.kernels.rows import Rows, row_start
from mla_core.kernels.tiles import Batch, Tile

ROWS = gl.constexpr(128)
HALF = gl.constexpr(64)
STAGES = gl.constexpr(2)
_FIELDS = gl.constexpr(len(Tile._fields))


class HopperConfig(NamedTuple):
    keys: int  # For each step of the loop; divides `ROWS`.
    block_width: int  # Queries and keys are cut into blocks of this many columns.
    blocks: int
    own_blocks: int  # The blocks of `k`. The rest come from `k_rope`.


class Channel(NamedTuple):
    """Two stages of blocks on their way from the loader. The queries' two stages are the two halves of a tile."""

    blocks: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Shared(NamedTuple):
    q: Channel
    k: Channel
    v: Channel
    mail: gl.shared_memory_descriptor  # The `Tile` that goes with each half's queries.


@gluon.jit(do_not_specialize=[*tiles.VARYING, "tickets"])
def hopper_prefill(
    q: gl.base_value,
    k: gl.base_value,
    k_rope: gl.base_value | None,
    v: gl.base_value,
    out: Rows,
    lse: gl.tensor,
    scale: gl.tensor,
    query_starts: gl.tensor,
    key_starts: gl.tensor,
    requests: gl.tensor,
    tokens: gl.tensor,
    heads: gl.tensor,
    causal: gl.tensor,
    cached_keys: gl.tensor,
    tickets: gl.tensor,
    drawn: gl.tensor,
    config: HopperConfig,
) -> None:
    """`q`, `k` and `k_rope` describe `[heads, tokens, width]`, and `v` `[first key, heads, keys from it, width]`."""
    batch = Batch(query_starts, key_starts, requests, tokens, heads, causal, cached_keys)
    shared = Shared(
        _channel(q.dtype, config.blocks, HALF, config.block_width, 1),
        _channel(k.dtype, config.blocks, config.keys, config.block_width, 2),
        _channel(v.dtype, 1, config.keys, v.block_shape[3], 2),
        gl.allocate_shared_memory(gl.int32, [2 * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    gl.warp_specialize(
        [
            (_attend, (shared, batch, out, lse, scale, 0)),
            (_attend, (shared, batch, out, lse, scale, 1)),
            (_load, (shared, batch, q, k, k_rope, v, tickets, drawn, config)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _channel(
    dtype: gl.constexpr, BLOCKS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr
) -> Channel:
    return Channel(
        ring.tiles(dtype, STAGES * BLOCKS, HEIGHT, WIDTH), ring.barriers(STAGES), ring.barriers(STAGES, READERS)
    )


@gluon.jit
def _block(channel: Channel, turn: Turn, index: gl.constexpr) -> gl.shared_memory_descriptor:
    return channel.blocks.index(turn.stage * (channel.blocks.shape[0] // STAGES) + index)


@gluon.jit
def _load(
    shared: Shared,
    batch: Batch,
    q: gl.base_value,
    k: gl.base_value,
    k_rope: gl.base_value | None,
    v: gl.base_value,
    tickets: gl.tensor,
    drawn: gl.tensor,
    config: HopperConfig,
) -> None:
    """Loads in the order of use: keys run one step ahead of values."""
    ticket, lap, step = gl.program_id(0), 0, 0
    while ticket < tickets:
        tile = tiles.find_tile(batch, ticket, ROWS)
        if tile.first_row > -ROWS:
            first_key = tiles.first_key(tile, config.keys)
            _load_keys(shared.k, step, k, k_rope, tile, first_key, config)
            for half in gl.static_range(2):
                turn = _post(shared, lap, half, tile)
                token = tile.query_start + tile.first_row + half * HALF
                mbarrier.expect(shared.q.ready.index(half), config.blocks * q.block_type.nbytes)
                for index in gl.static_range(config.blocks):
                    _fetch(shared.q, turn, index, q, [tile.head, token, index * config.block_width])
            for key in range(first_key, tile.keys - config.keys, config.keys):
                _load_keys(shared.k, step + 1, k, k_rope, tile, key + config.keys, config)
                _load_values(shared.v, step, v, tile, key)
                step += 1
            _load_values(shared.v, step, v, tile, tile.keys - config.keys)
            step += 1
            lap ^= 1
        ticket = gl.num_programs(0) + gl.atomic_add(drawn, 1, sem="relaxed")
    for half in gl.static_range(2):
        ring.signal(shared.q.ready, _post(shared, lap, half, (-1,)))  # A head of -1 ends the work.


@gluon.jit
def _load_keys(
    channel: Channel,
    step: gl.tensor,
    k: gl.base_value,
    k_rope: gl.base_value | None,
    tile: Tile,
    key: gl.tensor,
    config: HopperConfig,
) -> None:
    turn, token = turn_of(step, STAGES), tile.key_start + key
    ring.wait_free(channel.free, turn)
    mbarrier.expect(channel.ready.index(turn.stage), config.blocks * k.block_type.nbytes)
    for index in gl.static_range(config.own_blocks):
        _fetch(channel, turn, index, k, [tile.head, token, index * config.block_width])
    for index in gl.static_range(config.blocks - config.own_blocks):
        _fetch(channel, turn, config.own_blocks + index, k_rope, [0, token, index * config.block_width])


@gluon.jit
def _load_values(channel: Channel, step: gl.tensor, v: gl.base_value, tile: Tile, key: gl.tensor) -> None:
    """A negative key is out of bounds and reads as 0. A neighbour's value may be NaN, which no weight cancels."""
    turn = turn_of(step, STAGES)
    ring.wait_free(channel.free, turn)
    mbarrier.expect(channel.ready.index(turn.stage), v.block_type.nbytes)
    _fetch(channel, turn, 0, v, [tile.key_start, tile.head, key, 0])


@gluon.jit
def _fetch(channel: Channel, turn: Turn, index: gl.constexpr, source: gl.base_value, corner: gl.tuple) -> None:
    tma_load(source, corner, channel.ready.index(turn.stage), ring.as_block(_block(channel, turn, index), source))


@gluon.jit
def _post(shared: Shared, lap: gl.tensor, half: gl.constexpr, tile: gl.tuple) -> Turn:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    turn = Turn(gl.to_tensor(half), lap)
    ring.wait_free(shared.q.free, turn)
    for field in gl.static_range(len(tile)):
        shared.mail.index(half * _FIELDS + field).store(gl.full([1], tile[field], gl.int32, ONE))
    return turn


@gluon.jit
def _receive(shared: Shared, turn: Turn) -> Tile:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    ring.wait_ready(shared.q.ready, turn)
    fields = ()  # type: tuple
    for field in gl.static_range(_FIELDS):
        fields += (gl.max(shared.mail.index(turn.stage * _FIELDS + field).load(ONE), 0),)
    return Tile(fields[0], fields[1], fields[2], fields[3], fields[4])


@gluon.jit
def _attend(shared: Shared, batch: Batch, out: Rows, lse: gl.tensor, scale: gl.tensor, half: gl.constexpr) -> None:
    lap, step = gl.to_tensor(0), gl.to_tensor(0)
    tile = _receive(shared, Turn(gl.to_tensor(half), lap))
    while tile.head >= 0:
        mine = Turn(gl.to_tensor(half), lap)
        means, step = _attend_tile(shared, batch, tile, mine, step, lse, scale)
        _store(out, tile, mine, means.to(out.base.dtype.element_ty))
        lap ^= 1
        tile = _receive(shared, Turn(mine.stage, lap))


@gluon.jit
def _attend_tile(
    shared: Shared, batch: Batch, tile: Tile, mine: Turn, step: gl.tensor, lse: gl.tensor, scale: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the output of this half's rows, and the new `step`, which counts on from tile to tile."""
    KEYS: gl.constexpr = shared.v.blocks.shape[1]
    WIDTH: gl.constexpr = shared.v.blocks.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    row = mine.stage * HALF + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))
    column = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    visible = tiles.visible_keys(batch, tile, row, ROWS)
    key = tiles.first_key(tile, KEYS)
    state = softmax.begin(gl.zeros([HALF], gl.float32, gl.SliceLayout(1, SCORES)))
    acc = gl.zeros([HALF, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))

    scores = hopper.warpgroup_mma_wait(0, deps=[_score(shared, mine, step, SCORES)])
    ring.signal(shared.k.free, turn_of(step, STAGES))
    mbarrier.arrive(shared.q.free.index(mine.stage), pred=key + KEYS >= tile.keys)
    state, weights, decay = softmax.update(state, masks.hide(scores, column, -key, (visible - key)[:, None]), scale)
    packed = registers.pack(weights.to(shared.v.blocks.dtype))
    key += KEYS

    # The same loop twice. The second has the diagonal, and always the last step, which frees the queries.
    for closing in gl.static_range(2):
        end = tile.keys if closing else gl.minimum(tiles.diagonal(batch, tile, ROWS), tile.keys - KEYS)
        while key < end:
            scoring = _score(shared, mine, step + 1, SCORES)
            summing, operand = _weigh(shared.v, step, packed, acc, decay)
            scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
            ring.signal(shared.k.free, turn_of(step + 1, STAGES))
            if closing:
                mbarrier.arrive(shared.q.free.index(mine.stage), pred=key + KEYS >= tile.keys)
                scores = masks.hide(scores, column, 0, (visible - key)[:, None])
            state, weights, decay = softmax.update(state, scores, scale)
            acc, _ = hopper.warpgroup_mma_wait(0, deps=[summing, operand])
            ring.signal(shared.v.free, turn_of(step, STAGES))
            packed = registers.pack(weights.to(shared.v.blocks.dtype))
            key += KEYS
            step += 1

    summing, operand = _weigh(shared.v, step, packed, acc, decay)
    tiles.store_lse(lse, batch, tile, row, state)
    normaliser = gl.convert_layout(softmax.normaliser(state.total), gl.SliceLayout(1, acc.type.layout))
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
        queries, keys = _block(shared.q, mine, index), _block(shared.k, turn, index).permute((1, 0))
        scores = hopper.warpgroup_mma(queries, keys, scores, use_acc=index > 0, is_async=True)
    return scores


@gluon.jit
def _weigh(
    channel: Channel, step: gl.tensor, packed: gl.tensor, acc: gl.tensor, decay: gl.tensor
) -> tuple[gl.base_value, gl.tensor]:
    """Starts `acc * decay + weights @ values`. The weights are returned too: they must live until it ends."""
    turn = turn_of(step, STAGES)
    weights = gl.convert_layout(
        registers.unpack(packed, channel.blocks.dtype), gl.DotOperandLayout(0, acc.type.layout, 2)
    )
    ring.wait_ready(channel.ready, turn)
    return hopper.warpgroup_mma(
        weights, _block(channel, turn, 0), registers.decay_rows(acc, decay), is_async=True
    ), weights


@gluon.jit
def _store(out: Rows, tile: Tile, mine: Turn, means: gl.tensor) -> None:
    if means.dtype.primitive_bitwidth == 16:  # As they lie, each store would fill half of a 32-byte sector.
        means = gl.convert_layout(means, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    LAYOUT: gl.constexpr = means.type.layout
    row = tile.first_row + mine.stage * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, means.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(row_start(out, tile.query_start + row, tile.head) + column, means, row >= 0)
