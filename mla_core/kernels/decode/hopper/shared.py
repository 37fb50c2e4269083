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
GROUPS = gl.constexpr(4)  # The float32 scales of a token that has such.
PAIRS = gl.constexpr(64)  # Of bytes, in a strip: the 128 columns of an FP8 tile that one swizzle spans.
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16-bit values, 128 bytes at a time.


class HopperDecodeConfig(NamedTuple):
    """All that one compiled kernel differs from another in, beside its `Mode`. See `tuning.hopper_decode`."""

    fp8: bool
    halves: int  # Of 256 columns, in a latent: 2, or 1.
    rope: bool  # Whether keys have a rope part.
    rows: int  # The most that a piece can have. The transposed products get cheaper with fewer.
    few_rows: int  # Pieces of up to so many take those cheaper products, among others of `rows`. 0 for none.
    widen: bool  # Whether the query has 16 bits and the cache 8; see `scores_widened.py`.
    box: int  # Keys for each TMA copy; 0 to gather every tile.
    stages: int
    in_flight: int  # Tiles on their way at once. More only lengthen the queues that every other load waits in.
    slack: float  # See `softmax.update`.
    value_registers: int
    loader_registers: int
    lanes: int = 0  # Threads along a key in a gather. More make whole cache lines, and hold more addresses each.
    packed: bool = False  # A kind of `fp8`; see `packed.py`.
    narrow: bool = False  # Whether a 16-bit tile's scores are transposed too, and so cost only `rows`.
    ahead: int = 0  # Strips of FP8 in the loader's registers, if it dequantises; see `dequantise.py`.
    loaders: int = 1  # In warpgroups.
    mantissas: bool = False  # Whether scales are float32; see `mantissas.py`.


class Half(NamedTuple):
    """A ring of half tiles. The halves travel apart, so that scoring starts on one while the other loads."""

    latents: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor  # Two vectors for each stage of the packed format, or else `()`.
    folded: gl.shared_memory_descriptor  # Likewise: the probabilities times each of them.


class Tiles(NamedTuple):
    """The ring of keys, from the loader to the other three."""

    halves: tuple[Half, ...]
    ropes: gl.shared_memory_descriptor  # They travel with the last half; without a rope part, `()`.
    validity: gl.shared_memory_descriptor  # As do a list's `masks.validity`; without a list, `()`.
    mantissas: gl.shared_memory_descriptor  # `GROUPS` vectors for each stage, or `()`.


class QueryTiles(NamedTuple):
    """A piece's query. For `scores_widened` each part is two float16 matrices, and each row has its own scale."""

    halves: tuple[gl.shared_memory_descriptor, ...]
    rope: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    converted: gl.shared_memory_descriptor  # Completes a phase when those are written; otherwise `()`.
    tree: gl.shared_memory_descriptor  # The bits of each row; without a tree, `()`.


class Probabilities(NamedTuple):
    """What the scorer hands to the value warpgroups for each stage. It is free again when the tile is."""

    matrices: gl.shared_memory_descriptor
    decays: gl.shared_memory_descriptor
    norms: gl.shared_memory_descriptor  # Only those of a piece's last tile are read.
    scored: gl.shared_memory_descriptor


@gluon.constexpr_function
def registers_at_entry(loaders: int) -> int:
    """All warpgroups start with an equal share of the register file. The partitions then trade them."""
    return 512 // (3 + loaders) // 8 * 8


@gluon.jit
def allocate(batch: Batch, dtype: gl.constexpr, config: HopperDecodeConfig) -> tuple[QueryTiles, Tiles, Probabilities]:
    STAGES: gl.constexpr = config.stages
    rope_dtype: gl.constexpr = gl.bfloat16 if config.packed else dtype
    validity = ring.vectors(2 * STAGES, TILE) if batch.mode.sparse else ()  # Twice: addressed as the scales are.
    halves = (_half(dtype, config), _half(dtype, config)) if config.halves == 2 else (_half(dtype, config),)
    mantissas = ring.vectors(GROUPS * STAGES, TILE) if config.mantissas else ()
    tiles = Tiles(halves, ring.tiles(rope_dtype, STAGES, TILE, ROPE) if config.rope else (), validity, mantissas)
    # With a 16-bit rope tile there is no room for the probabilities, but they are its size, and it is dead by then.
    PROBS: gl.constexpr = gl.float16 if config.fp8 else dtype
    if config.rope and rope_dtype.primitive_bitwidth == 16:
        matrices = reinterpret(tiles.ropes, PROBS, tiles.ropes.shape, tiles.ropes.layout)
    else:
        matrices = ring.tiles(PROBS, STAGES, config.rows if config.narrow else ROWS, TILE)
    probs = Probabilities(matrices, ring.vectors(STAGES, ROWS), ring.vectors(STAGES, ROWS), ring.barriers(STAGES))
    return _query(batch, dtype, rope_dtype, config), tiles, probs


@gluon.jit
def await_turn(tiles: Tiles, step: gl.tensor, config: HopperDecodeConfig) -> Turn:
    """Until the loader may start on its tile number `step`, once that stage is free."""
    await_previous_kernel()
    if step >= config.in_flight:
        ring.wait_ready(tiles.halves[0].filled, ring.turn_of(step - config.in_flight, config.stages))
    return ring.turn_of(step, config.stages)


@gluon.jit
def as_strips(half: Half, turn: Turn) -> gl.shared_memory_descriptor:
    """An FP8 half tile as two strips of `[keys, pairs of bytes]`, since ldmatrix moves only 16-bit values."""
    return reinterpret(half.latents.index(turn.stage), gl.float16, [2, TILE, PAIRS], SWIZZLED)


@gluon.jit
def scales_of(half: Half, turn: Turn, strip: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Each key's scale for one strip, in the packed format."""
    return half.scales.index(2 * turn.stage + strip).load(LAYOUT)


@gluon.jit
def _query(batch: Batch, dtype: gl.constexpr, rope_dtype: gl.constexpr, config: HopperDecodeConfig) -> QueryTiles:
    halves: gl.tuple = ()
    for _ in gl.static_range(config.halves):
        halves = halves + (_query_part(dtype, HALF, config),)
    converted = ring.barriers(1, 2).index(0) if config.widen else ()
    tree = () if batch.tree is None else ring.vectors(1, ROWS, gl.int64).index(0)
    rope = _query_part(rope_dtype, ROPE, config) if config.rope else ()
    return QueryTiles(halves, rope, ring.vectors(1, ROWS).index(0), converted, tree)


@gluon.jit
def _query_part(dtype: gl.constexpr, WIDTH: gl.constexpr, config: HopperDecodeConfig) -> gl.shared_memory_descriptor:
    """To meet `WIDTH` columns of keys that are stored as `dtype`."""
    if config.widen and dtype == gl.float8e4nv:
        return ring.tiles(gl.float16, 2, config.rows, WIDTH // 2)
    else:
        return ring.tiles(dtype, 1, config.rows if config.widen or config.narrow else ROWS, WIDTH)


@gluon.jit
def _half(dtype: gl.constexpr, config: HopperDecodeConfig) -> Half:
    GATHERS: gl.constexpr = config.box == 0 and config.ahead == 0
    FILLERS: gl.constexpr = 128 if GATHERS else 1  # Each thread of a gather arrives for its own copies.
    latents = ring.tiles(dtype, config.stages, TILE, HALF)
    scales = ring.vectors(2 * config.stages, TILE) if config.packed else ()
    folded = ring.tiles(gl.bfloat16, 2, config.rows, TILE) if config.packed else ()
    return Half(latents, ring.barriers(config.stages, FILLERS), ring.barriers(config.stages), scales, folded)
