"""What the partitions of a decode program have in common."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.common.pdl import await_previous_kernel
from mla_core.kernels.common.pieces import TILE, Batch
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret
from mla_core.kernels.sm90.ring import Turn

ROWS = gl.constexpr(64)  # The M side of a wgmma.
HALF = gl.constexpr(256)  # Latent columns for each value warpgroup.
ROPE = gl.constexpr(64)
GROUP = gl.constexpr(128)  # Latent columns that share a scale, in the packed format.
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16-bit values, 128 bytes at a time.


class HopperConfig(NamedTuple):
    fp8: bool
    rows: int  # The most that a piece can have. Only the value product gets cheaper with fewer.
    terms: int  # How many FP8 matrices add up to a 16-bit query over an FP8 cache; otherwise 1.
    box: int  # Keys for each TMA copy; 0 to gather every tile.
    stages: int
    in_flight: int  # Tiles on their way at once. More only lengthen the queues that every other load waits in.
    slack: int  # See `softmax.update`.
    value_registers: int
    loader_registers: int
    lanes: int  # Threads along a key in a gather. More make whole cache lines, and hold more addresses each.
    packed: bool = False  # A kind of `fp8`; see `packed.py`.
    scorer_first: bool = False  # Whether the scorer is the default partition, in place of the loader.


class Half(NamedTuple):
    """A ring of half tiles. The halves travel apart, so that scoring starts on one while the other loads."""

    latents: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor  # Two vectors for each stage of the packed format, or else `()`.
    folded: gl.shared_memory_descriptor  # Likewise: the weights times each of them.


class Tiles(NamedTuple):
    left: Half
    right: Half
    ropes: gl.shared_memory_descriptor  # They travel with the right half.
    ceilings: gl.shared_memory_descriptor  # As do a list's `masks.ceilings`; without a list, `()`.


class QueryTiles(NamedTuple):
    """One matrix for each term. If there are several, the query is their sum times a factor for each row."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    split: gl.shared_memory_descriptor  # Completes a phase when a piece's terms are written; `()` for one term.
    tree: gl.shared_memory_descriptor  # The bits of each row; without a tree, `()`.


class Weights(NamedTuple):
    """What the scorer hands to the value warpgroups for each stage. It is free again when the tile is."""

    matrices: gl.shared_memory_descriptor
    decays: gl.shared_memory_descriptor
    norms: gl.shared_memory_descriptor  # Only with a piece's last tile.
    scored: gl.shared_memory_descriptor


@gluon.jit
def allocate(batch: Batch, dtype: gl.constexpr, config: HopperConfig) -> tuple[QueryTiles, Tiles, Weights]:
    STAGES: gl.constexpr = config.stages
    rope_dtype: gl.constexpr = gl.bfloat16 if config.packed else dtype
    ceilings = () if batch.slots is None else ring.vectors(2 * STAGES, TILE)  # Twice: addressed as the scales are.
    tiles = Tiles(_half(dtype, config), _half(dtype, config), ring.tiles(rope_dtype, STAGES, TILE, ROPE), ceilings)
    # With a 16-bit rope tile there is no room for the weights, but they are its size, and it is dead by then.
    if config.packed:
        matrices = reinterpret(tiles.ropes, gl.float16, tiles.ropes.shape, tiles.ropes.layout)
    else:
        matrices = ring.tiles(gl.float16, STAGES, ROWS, TILE) if config.fp8 else tiles.ropes
    weights = Weights(matrices, ring.vectors(STAGES, ROWS), ring.vectors(STAGES, ROWS), ring.barriers(STAGES))
    return _query(batch, dtype, rope_dtype, config.terms), tiles, weights


@gluon.jit
def await_turn(tiles: Tiles, step: gl.tensor, config: HopperConfig) -> Turn:
    """Until the loader may start on its tile number `step`, once that stage is free."""
    await_previous_kernel()
    if step >= config.in_flight:
        ring.wait_ready(tiles.left.filled, ring.turn_of(step - config.in_flight, config.stages))
    return ring.turn_of(step, config.stages)


@gluon.jit
def _query(batch: Batch, dtype: gl.constexpr, rope_dtype: gl.constexpr, TERMS: gl.constexpr) -> QueryTiles:
    left, right = ring.tiles(dtype, TERMS, ROWS, HALF), ring.tiles(dtype, TERMS, ROWS, HALF)
    rope = ring.tiles(rope_dtype, TERMS if rope_dtype == dtype else 1, ROWS, ROPE)
    split = ring.barriers(1, 2).index(0) if TERMS > 1 else ()
    tree = () if batch.tree is None else ring.vectors(1, ROWS, gl.int64).index(0)
    return QueryTiles(left, right, rope, ring.vectors(1, ROWS).index(0), split, tree)


@gluon.jit
def _half(dtype: gl.constexpr, config: HopperConfig) -> Half:
    FILLERS: gl.constexpr = 1 if config.box > 0 else 128  # Each thread of a gather arrives for its own copies.
    latents = ring.tiles(dtype, config.stages, TILE, HALF)
    scales = ring.vectors(2 * config.stages, TILE) if config.packed else ()
    folded = ring.tiles(gl.bfloat16, 2, config.rows, TILE) if config.packed else ()
    return Half(latents, ring.barriers(config.stages, FILLERS), ring.barriers(config.stages), scales, folded)
