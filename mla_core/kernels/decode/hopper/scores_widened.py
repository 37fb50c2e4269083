"""`query @ keys.T` for a 16-bit query and an FP8 tile, as a float16 product.

An FP8 wgmma aligns all of its terms to the largest and keeps 14 bits, so one outlier channel would wipe out the rest
of a score. A float16 one keeps 25. Only a wgmma's A side can come from registers, where the keys are widened, so the
product is transposed: it costs only the rows that there are, and the scores are turned round in shared memory.

Four bytes of a key arrive in one register and widen into two. So the first two of every four columns make one
matrix and the last two another, and `query.convert_query` deals the query's columns in the same way.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.common.numerics import CONVERT_FOUR
from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper.shared import (
    PAIRS,
    ROPE,
    ROWS,
    HopperDecodeConfig,
    QueryTiles,
    Tiles,
    as_strips,
    scales_of,
)
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret, sync_partition
from mla_core.kernels.sm90.registers import reciprocal
from mla_core.kernels.sm90.ring import Turn


@gluon.jit
def multiply(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, HEIGHT: gl.constexpr, config: HopperDecodeConfig
) -> gl.tensor:
    """A tile's raw scores, `[HEIGHT, keys]`, for `turn_round`. `zero` is as in `scores.multiply`.

    Where strips have scales of their own, the sum so far is kept in units of the latest.
    """
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEIGHT, 16])
    BY_KEY: gl.constexpr = gl.SliceLayout(1, SUMS)
    # A kernel that can take 64 rows leaves registers for only a few widened keys, unless the scores are few too.
    STEP: gl.constexpr = 32 if config.rows == ROWS and HEIGHT > 16 else PAIRS
    scores, unit = gl.zeros([TILE, HEIGHT], gl.float32, SUMS), gl.zeros([TILE], gl.float32, BY_KEY)
    for side in gl.static_range(config.halves):
        half = tiles.halves[side]
        queries = reinterpret(q.halves[side], gl.float16, [4, config.rows, PAIRS], q.halves[side].layout)
        ring.wait_ready(half.filled, turn)
        for strip in gl.static_range(2):
            if config.packed:
                unit, old = _next_unit(unit, scales_of(half, turn, strip, BY_KEY)), unit
                if side + strip > 0:
                    scores = _times(old * reciprocal(unit), scores)
            query = queries.index(zero + strip), queries.index(zero + 2 + strip)
            scores = _start(as_strips(half, turn).index(strip), query, scores, side + strip > 0, STEP)

    if config.packed:
        fence_async_shared()
        scores = _times(unit, scores)
    if config.rope:
        ropes = tiles.ropes.index(turn.stage)
        if config.packed:  # Its rope part is bfloat16.
            scores = warpgroup_mma(ropes, q.rope.index(zero).permute((1, 0)), scores, is_async=True)
        else:
            ropes = reinterpret(ropes, gl.float16, [TILE, ROPE // 2], q.rope.layout)
            scores = _start(ropes, (q.rope.index(zero), q.rope.index(zero + 1)), scores, True, ROPE // 2)
    if config.rope or not config.packed:
        scores = warpgroup_mma_wait(0, deps=[scores])
    return scores.permute((1, 0))


@gluon.jit
def _start(
    keys: gl.shared_memory_descriptor, query: gl.tuple, sums: gl.tensor, ADD: gl.constexpr, STEP: gl.constexpr
) -> gl.tensor:
    """Starts `keys @ query.T`, `STEP` pairs of bytes at a time. One step's products run while the next is widened."""
    WIDTH: gl.constexpr = keys.shape[1]
    HEIGHT: gl.constexpr = sums.shape[1]
    for first in gl.static_range(0, WIDTH, STEP):
        widened = _widen(keys.slice(first, STEP, 1).load(gl.DotOperandLayout(0, sums.type.layout, 2)))
        for part in gl.static_range(2):
            columns = query[part].slice(0, HEIGHT).slice(first, STEP, 1).permute((1, 0))
            sums = warpgroup_mma(widened[part], columns, sums, use_acc=ADD or first + part > 0, is_async=True)
        sums = warpgroup_mma_wait(2, deps=[sums])
    return sums


@gluon.jit
def _next_unit(unit: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """A scale may be 0. Raised to 2^-30 of the last, it still adds nothing that counts, and the sum cannot overflow."""
    least = gl.maximum(gl.abs(unit) * 2.0**-30, 1e-37)
    return gl.where(gl.abs(scale) < least, least, scale)


@gluon.jit
def _times(factors: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return warpgroup_mma_wait(0, deps=[sums]) * factors[:, None]


@gluon.jit
def _widen(pairs: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(CONVERT_FOUR, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2)


@gluon.jit
def turn_round(scores: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    """The product leaves each warp some of the keys. This gives it some of the rows, for their softmax."""
    turned = gl.allocate_shared_memory(gl.float32, [scores.shape[0], TILE], gl.SwizzledSharedLayout(8, 2, 4, [1, 0]))
    turned.store(scores)
    sync_partition()  # Also because the probabilities may overwrite the rope tile, which every warp reads.
    return turned.load(SCORES)
