"""The warp that draws tiles and brings their queries, keys and values by TMA."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_core.kernels.common.pdl import await_previous_kernel
from mla_core.kernels.prefill import schedule
from mla_core.kernels.prefill.hopper.shared import (
    FIELDS,
    HALF,
    ROWS,
    STAGES,
    Channel,
    HopperPrefillConfig,
    Shared,
    block_of,
)
from mla_core.kernels.prefill.schedule import PrefillBatch, QueryTile
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import tma_load
from mla_core.kernels.sm90.ring import Turn, turn_of


@gluon.jit
def load(
    shared: Shared,
    batch: PrefillBatch,
    q: gl.base_value,
    k: gl.base_value,
    k_rope: gl.base_value | None,
    v: gl.base_value,
    config: HopperPrefillConfig,
) -> None:
    """Loads in the order of use: keys run one step ahead of values."""
    await_previous_kernel()  # The other warps touch no memory before this one has sent them a tile.
    ticket, lap, step = gl.program_id(0), 0, 0
    while ticket < schedule.count_tickets(batch):
        tile = schedule.find_tile(batch, ticket, ROWS)
        first_key = schedule.first_key(tile, config.keys)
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
        ticket = schedule.draw_ticket(batch)
    for half in gl.static_range(2):
        ring.signal(shared.q.ready, _post(shared, lap, half, (-1,)))  # A head of -1 ends the work.


@gluon.jit
def _load_keys(
    channel: Channel,
    step: gl.tensor,
    k: gl.base_value,
    k_rope: gl.base_value | None,
    tile: QueryTile,
    key: gl.tensor,
    config: HopperPrefillConfig,
) -> None:
    turn, token = turn_of(step, STAGES), tile.key_start + key
    ring.wait_free(channel.free, turn)
    mbarrier.expect(channel.ready.index(turn.stage), config.blocks * k.block_type.nbytes)
    for index in gl.static_range(config.own_blocks):
        _fetch(channel, turn, index, k, [tile.head, token, index * config.block_width])
    for index in gl.static_range(config.blocks - config.own_blocks):
        _fetch(channel, turn, config.own_blocks + index, k_rope, [0, token, index * config.block_width])


@gluon.jit
def _load_values(channel: Channel, step: gl.tensor, v: gl.base_value, tile: QueryTile, key: gl.tensor) -> None:
    """A negative key is out of bounds and reads as 0. A neighbour's value may be NaN, which no probability cancels."""
    turn = turn_of(step, STAGES)
    ring.wait_free(channel.free, turn)
    mbarrier.expect(channel.ready.index(turn.stage), v.block_type.nbytes)
    _fetch(channel, turn, 0, v, [tile.key_start, tile.head, key, 0])


@gluon.jit
def _fetch(channel: Channel, turn: Turn, index: gl.constexpr, source: gl.base_value, corner: gl.tuple) -> None:
    tma_load(source, corner, channel.ready.index(turn.stage), ring.as_block(block_of(channel, turn, index), source))


@gluon.jit
def _post(shared: Shared, lap: gl.tensor, half: gl.constexpr, tile: gl.tuple) -> Turn:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    turn = Turn(gl.to_tensor(half), lap)
    ring.wait_free(shared.q.free, turn)
    for field in gl.static_range(len(tile)):
        shared.tile_queue.index(half * FIELDS + field).store(gl.full([1], tile[field], gl.int32, ONE))
    return turn
