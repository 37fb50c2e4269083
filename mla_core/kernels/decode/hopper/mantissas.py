"""What is left of a float32 scale once the loader has applied its power of two.

The core and vLLM write powers of two, which leave 1. Any other scale times an FP8 value is too fine for bfloat16, and
would cost a score its accuracy. So the scorer takes such a tile again, a *group* of 128 columns at a time.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper.scores import start
from mla_core.kernels.decode.hopper.shared import GROUPS, ROWS, WHOLE_ROWS, HopperDecodeConfig, QueryTiles, Tiles
from mla_core.kernels.sm90.compat import reinterpret, sync_partition
from mla_core.kernels.sm90.registers import reciprocal
from mla_core.kernels.sm90.ring import Turn

GROUP, ONE = gl.constexpr(128), gl.constexpr(0x3F800000)
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])))


@gluon.jit
def set_aside(bits: gl.tensor, COLUMN: gl.constexpr, tiles: Tiles, turn: Turn) -> gl.tensor:
    """Returns the powers of two. `bits` is each key's scale, as an integer."""
    if COLUMN % GROUP == 0:
        rest = (bits & ~0x7F800000 | ONE).to(gl.float32, bitcast=True)
        tiles.mantissas.index(GROUPS * turn.stage + COLUMN // GROUP).store(rest.reshape([TILE]))
    return (bits & 0x7F800000).to(gl.float32, bitcast=True)


@gluon.jit
def apply(scores: gl.tensor, q: QueryTiles, tiles: Tiles, turn: Turn, config: HopperDecodeConfig) -> gl.tensor:
    """Corrects a tile's `[64, keys]` scores, and then its values, which can bear the rounding."""
    each = reinterpret(tiles.mantissas, gl.uint32, [config.stages, GROUPS * TILE], tiles.mantissas.layout)
    uneven = gl.max(each.index(turn.stage).load(IN_EACH_WARP), 0) != ONE
    if uneven:
        scores = gl.zeros_like(scores)
        for side in gl.static_range(2):
            query = reinterpret(q.halves[side], gl.bfloat16, [2, ROWS, GROUP], q.halves[side].layout)
            latents = tiles.halves[side].latents.index(turn.stage)
            latents = reinterpret(latents, gl.bfloat16, [2, TILE, GROUP], latents.layout)
            for group in range(2 * uneven.to(gl.int32)):  # Unrolled, it would take more registers than there are.
                own = tiles.mantissas.index(GROUPS * turn.stage + 2 * side + group)
                scores = _add_group(scores, query.index(group), latents.index(group), own, config)
        if config.rope:  # In the usual order, so that a key's bits do not depend on the others in its tile.
            scores = start(q.rope.index(0), tiles.ropes.index(turn.stage), scores, True, config)
            scores = warpgroup_mma_wait(0, deps=[scores])
    return scores


@gluon.jit
def _add_group(
    scores: gl.tensor,
    query: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    mantissas: gl.shared_memory_descriptor,
    config: HopperDecodeConfig,
) -> gl.tensor:
    BY_KEY: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    scores *= reciprocal(mantissas.load(BY_KEY))[None, :]
    scores = warpgroup_mma_wait(0, deps=[start(query, keys, scores, True, config)])
    scores *= mantissas.load(BY_KEY)[None, :]
    sync_partition()  # Every warp has read the keys.
    for first in gl.static_range(0, TILE, 16):
        some, factors = keys.slice(first, 16), mantissas.slice(first, 16).load(gl.SliceLayout(1, WHOLE_ROWS))
        some.store((some.load(WHOLE_ROWS).to(gl.float32) * factors[:, None]).to(gl.bfloat16))
    return scores
