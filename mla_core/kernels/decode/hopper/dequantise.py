"""Loads tokens that have scales of their own, and leaves them in the ring as bfloat16. That is exact.

So the other partitions know no format, and one piece can read two caches. `config.ahead` strips wait in registers: as
one leaves them, a later one is loaded. To wait for one of them is to wait for all, which costs a tile one memory
latency if the whole of it fits, and otherwise two.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.common import masks, pieces
from mla_core.kernels.common.keys import Keys, prefetch_keys
from mla_core.kernels.common.numerics import in_range
from mla_core.kernels.common.paging import Pool, holds_fp4, locate_slot
from mla_core.kernels.common.pdl import await_previous_kernel
from mla_core.kernels.common.pieces import TILE, Batch, Piece
from mla_core.kernels.decode.hopper import mantissas, strips
from mla_core.kernels.decode.hopper.shared import HALF, HopperDecodeConfig, Tiles
from mla_core.kernels.decode.hopper.strips import LANES, STRIP
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret
from mla_core.kernels.sm90.ring import Turn

PAIRS = gl.constexpr(gl.NVMMASharedLayout(128, 32))  # A strip in shared memory, as pairs of values.


@gluon.jit
def load_run(
    batch: Batch, piece: Piece, pool: Pool, tiles: Tiles, step: gl.tensor, config: HopperDecodeConfig
) -> gl.tensor:
    """Loads the piece's tiles. Returns the new `step`."""
    STRIPS: gl.constexpr = (pool.latent.width + pool.rope.width) // STRIP
    AHEAD: gl.constexpr = min(config.ahead * (2 if holds_fp4(pool.latent.element) else 1), STRIPS)
    first, entries = _read_table(batch, piece, pool, piece.begin), _read_table(batch, piece, pool, piece.begin + 1)
    keys = _locate(batch, piece, pool, piece.begin, first)
    await_previous_kernel()
    queue: gl.tuple = ()
    for strip in gl.static_range(AHEAD):
        queue = strips.append(queue, pool, keys, strip * STRIP)
    if AHEAD < STRIPS:  # Two latencies are too many, unless they are L2's.
        prefetch_keys(pool, keys, strips.lane(), LANES)
    for tile in tl.range(piece.begin, piece.end, disable_licm=True):
        following, turn = _locate(batch, piece, pool, tile + 1, entries), ring.turn_of(step, config.stages)
        entries = _read_table(batch, piece, pool, tile + 2)
        if AHEAD < STRIPS:
            prefetch_keys(pool, following, strips.lane(), LANES)
        for strip in gl.static_range(STRIPS):
            _store(batch, pool, keys, queue[0], strip * STRIP, tiles, turn)
            owner = keys if strip + AHEAD < STRIPS else following
            queue = strips.append(queue[1:], pool, owner, (strip + AHEAD) % STRIPS * STRIP)
        keys, step = following, step + 1
    return step


@gluon.jit
def _read_table(batch: Batch, piece: Piece, pool: Pool, tile: gl.tensor) -> gl.tensor:
    """Each key's slot or page; -1 past the piece's end. `keys.find_keys` would wait for them at once."""
    position = _positions(batch, piece, tile)
    entry = position if batch.mode.sparse else locate_slot(pool, position.to(gl.uint32))[0]
    return gl.load(pieces.pages_of(batch, piece) + entry, position < gl.where(tile < piece.end, piece.length, 0), -1)


@gluon.jit
def _locate(batch: Batch, piece: Piece, pool: Pool, tile: gl.tensor, entries: gl.tensor) -> Keys:
    page, token = locate_slot(pool, (entries if batch.mode.sparse else _positions(batch, piece, tile)).to(gl.uint32))
    return Keys(page if batch.mode.sparse else entries, token, in_range(entries, batch.capacity))


@gluon.jit
def _positions(batch: Batch, piece: Piece, tile: gl.tensor) -> gl.tensor:
    return pieces.tile_at(batch, piece, tile) * TILE + strips.key()


@gluon.jit
def _store(
    batch: Batch, pool: Pool, keys: Keys, strip: gl.tuple, COLUMN: gl.constexpr, tiles: Tiles, turn: Turn
) -> None:
    """A half's first strip waits for the stage, and its last hands it on. A rope part goes with the right half."""
    SHAPE: gl.constexpr = [TILE, STRIP // 2]
    LAST: gl.constexpr = pool.latent.width + pool.rope.width - STRIP
    half = tiles.halves[0 if COLUMN < HALF else 1]
    words, scales = strip
    if COLUMN == 0 or COLUMN == HALF:
        ring.wait_free(half.emptied, turn)
    if pool.latent.width - pool.tail.width > COLUMN:
        if pool.scales.element == "float32":
            scales = mantissas.set_aside(scales, COLUMN, tiles, turn)
        else:
            scales = strips.byte_scales(pool, scales, COLUMN)
        words = strips.to_bfloat16(pool.latent, words, scales)
    if pool.latent.width > COLUMN:
        target = reinterpret(half.latents.index(turn.stage), gl.int32, [HALF // STRIP, TILE, STRIP // 2], PAIRS)
        target.index(COLUMN % HALF // STRIP).store(words.reshape(SHAPE))
    else:
        if pool.rope.element != "bfloat16":
            words = strips.to_bfloat16(pool.rope, words, keys.live.to(gl.float32))
        reinterpret(tiles.ropes.index(turn.stage), gl.int32, SHAPE, PAIRS).store(words.reshape(SHAPE))
    if COLUMN == LAST and batch.mode.sparse:
        tiles.validity.index(2 * turn.stage).store(masks.validity(keys.live).reshape([TILE]))
    if COLUMN == HALF - STRIP or COLUMN == LAST:
        ring.signal(half.filled, turn)
