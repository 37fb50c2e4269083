"""`query @ keys.T` for one tile. Each half of the latent is multiplied as soon as it has arrived."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper.shared import ROWS, Half, HopperConfig, QueryTiles, Tiles
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret, sync_partition
from mla_core.kernels.sm90.ring import Turn


@gluon.jit
def multiply(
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
def multiply_finely(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperConfig
) -> gl.tensor:
    """FP8 only: as sums of 128 columns, one after another, which is slower and loses less."""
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
