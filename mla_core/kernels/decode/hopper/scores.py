"""`query @ keys.T` for a query of the tile's own type. Each half of the latent is multiplied as soon as it arrives."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper.shared import ROWS, Half, HopperDecodeConfig, QueryTiles, Tiles
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret
from mla_core.kernels.sm90.ring import Turn


@gluon.jit
def multiply(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperDecodeConfig
) -> gl.tensor:
    """A tile's raw scores, `[64, keys]`; or if `config.narrow`, `[keys, rows]`.

    `zero` is 0, but ptxas cannot tell, or it would keep all of the query's wgmma descriptors in registers.
    """
    if config.narrow:
        nothing = gl.zeros(
            [TILE, config.rows], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, config.rows, 16])
        )
    else:
        nothing = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    # An FP8 wgmma keeps 14 bits of its accumulator: two short sums lose half as much as one long. The rope part
    # comes last, since real models have large constant channels there, which would cut short all that followed.
    APART: gl.constexpr = config.fp8 and config.halves == 2
    left = start(q.halves[0].index(zero), _await_keys(tiles.halves[0], turn, config), nothing, False, config)
    scores = left
    if config.halves == 2:
        latents = _await_keys(tiles.halves[1], turn, config)
        scores = start(q.halves[1].index(zero), latents, nothing if APART else left, not APART, config)
    if config.rope:
        scores = start(q.rope.index(zero), tiles.ropes.index(turn.stage), scores, True, config)
    if APART:
        left, scores = warpgroup_mma_wait(0, deps=[left, scores])
        scores += left
    else:
        scores = warpgroup_mma_wait(0, deps=[scores])
    return scores


@gluon.jit
def multiply_finely(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperDecodeConfig
) -> gl.tensor:
    """For an FP8 query: as sums of 128 columns, one after another, which is slower and loses less."""
    scores = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    for side in gl.static_range(config.halves):
        _await_keys(tiles.halves[side], turn, config)
    if config.rope:
        scores = start(q.rope.index(zero), tiles.ropes.index(turn.stage), scores, False, config)
        scores = warpgroup_mma_wait(0, deps=[scores])
    for side in gl.static_range(config.halves):
        scores = _add_strips(q.halves[side], tiles.halves[side].latents.index(turn.stage), scores, zero)
    return scores


@gluon.jit
def _add_strips(
    query: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, scores: gl.tensor, zero: gl.tensor
) -> gl.tensor:
    query = reinterpret(query, query.dtype, [2, ROWS, 128], query.layout)
    keys = reinterpret(keys, keys.dtype, [2, TILE, 128], keys.layout)
    for strip in range(2 + zero):  # Unrolled, it would take more registers than the scorer has.
        scores += warpgroup_mma(query.index(strip), keys.index(strip).permute((1, 0)), scores, use_acc=False)
    return scores


@gluon.jit
def _await_keys(half: Half, turn: Turn, config: HopperDecodeConfig) -> gl.shared_memory_descriptor:
    ring.wait_ready(half.filled, turn)
    if config.box == 0:
        fence_async_shared()
    return half.latents.index(turn.stage)


@gluon.jit
def start(
    query: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    acc: gl.tensor,
    ADD: gl.constexpr,
    config: HopperDecodeConfig,
) -> gl.tensor:
    if config.narrow:
        return warpgroup_mma(keys, query.permute((1, 0)), acc, use_acc=ADD, is_async=True)
    else:
        return warpgroup_mma(query, keys.permute((1, 0)), acc, use_acc=ADD, is_async=True)
