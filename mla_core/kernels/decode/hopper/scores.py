"""`query @ keys.T` for a query of the tile's own type. Each half of the latent is multiplied as soon as it arrives."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper.shared import ROWS, Half, HopperDecodeConfig, QueryTiles, Tiles
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret, sync_partition
from mla_core.kernels.sm90.ring import Turn


@gluon.jit
def multiply(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperDecodeConfig
) -> gl.tensor:
    """A tile's raw scores, `[64, keys]`.

    `zero` is 0, but ptxas cannot tell, or it would keep all of the query's wgmma descriptors in registers.
    """
    nothing = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    left = _start(q.left, zero, _await_keys(tiles.left, turn, config), nothing, False)
    latents, ropes = _await_keys(tiles.right, turn, config), tiles.ropes.index(turn.stage)
    if config.fp8:
        # An FP8 wgmma keeps 14 bits of its accumulator: two short sums lose half as much as one long. The rope part
        # comes last, since real models have large constant channels there, which would cut short all that followed.
        right = _start(q.rope, zero, ropes, _start(q.right, zero, latents, nothing, False), True)
        left, right = warpgroup_mma_wait(0, deps=[left, right])
        scores = left + right
    else:
        scores = _start(q.rope, zero, ropes, _start(q.right, zero, latents, left, True), True)
        scores = warpgroup_mma_wait(0, deps=[scores])
        sync_partition()  # The probabilities will overwrite the rope tile, which every warp reads.
    return scores


@gluon.jit
def multiply_finely(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperDecodeConfig
) -> gl.tensor:
    """For an FP8 query: as sums of 128 columns, one after another, which is slower and loses less."""
    nothing = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    left, right = _await_keys(tiles.left, turn, config), _await_keys(tiles.right, turn, config)
    scores = warpgroup_mma_wait(0, deps=[_start(q.rope, zero, tiles.ropes.index(turn.stage), nothing, False)])
    return _add_strips(q.right, right, _add_strips(q.left, left, scores, zero), zero)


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
def _start(
    query: gl.shared_memory_descriptor,
    zero: gl.tensor,
    keys: gl.shared_memory_descriptor,
    acc: gl.tensor,
    ADD: gl.constexpr,
) -> gl.tensor:
    return warpgroup_mma(query.index(zero), keys.permute((1, 0)), acc, use_acc=ADD, is_async=True)
