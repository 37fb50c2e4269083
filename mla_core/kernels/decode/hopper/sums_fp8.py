"""`probs @ values` for half of an FP8 tile, with the probabilities kept in float16.

The values must then be widened, and only a wgmma's A side can come from registers, so the product is transposed:
the sums are `[columns, rows]`. ldmatrix cannot transpose bytes, but it can transpose pairs of them. So a half tile
is read as two strips of 64 pairs, and each strip has one accumulator for its even columns and one for its odd.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper.shared import PAIRS, SWIZZLED, WHOLE_ROWS, Half, Probabilities, as_strips
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import reinterpret, sync_partition
from mla_core.kernels.sm90.ring import Turn

KEYS = gl.constexpr(32)  # Widened at a time; a whole strip would not fit the registers.
ACROSS_A_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])))  # 64 values.


@gluon.jit
def zeros(ROWS: gl.constexpr) -> gl.tuple:
    nothing = gl.zeros([PAIRS, ROWS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16]))
    return nothing, nothing, nothing, nothing


@gluon.jit
def add_tile(sums: gl.tuple, half: Half, probs: Probabilities, turn: Turn) -> gl.tuple:
    return add_strips(sums, half, probs, turn, _to_float16, None)


@gluon.jit
def add_strips(
    sums: gl.tuple, half: Half, probs: Probabilities, turn: Turn, widen: gl.constexpr, reweigh: gl.constexpr
) -> gl.tuple:
    """Four steps, strip by half of the keys. Each step's products run while the next step's values are widened.

    `widen` turns pairs of bytes into the even and the odd columns. `reweigh` gives each strip probs of its own.
    """
    ROWS: gl.constexpr = sums[0].shape[1]
    SUMS: gl.constexpr = sums[0].type.layout
    strips = as_strips(half, turn)
    matrix, decays = probs.matrices.index(turn.stage).slice(0, ROWS), probs.decays.index(turn.stage).slice(0, ROWS)
    a, b, c, d = sums

    ring.wait_ready(half.filled, turn)
    values = widen(_pairs(strips.index(0), 0, SUMS))
    ring.wait_ready(probs.scored, turn)
    first, second = (matrix, matrix) if reweigh is None else reweigh(matrix, half, turn)
    if gl.min(decays.load(ACROSS_A_WARP), 0) < 1:
        decay = decays.load(gl.SliceLayout(0, SUMS))[None, :]
        a, b, c, d = a * decay, b * decay, c * decay, d * decay
    a, b = _start(values, first, 0, a, b)
    c, d = _start(widen(_pairs(strips.index(1), 0, SUMS)), second, 0, c, d)
    a, b = warpgroup_mma_wait(2, deps=[a, b])
    a, b = _start(widen(_pairs(strips.index(0), KEYS, SUMS)), first, KEYS, a, b)
    c, d = warpgroup_mma_wait(2, deps=[c, d])
    c, d = _start(widen(_pairs(strips.index(1), KEYS, SUMS)), second, KEYS, c, d)
    return warpgroup_mma_wait(0, deps=[a, b, c, d])


@gluon.jit
def output(
    sums: gl.tuple,
    norms: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    dtype: gl.constexpr = gl.float16,
) -> gl.tuple:
    """Two strips of `[rows, columns]` in 16 bits, of which an FP8 half tile has room for one at a time."""
    ROWS: gl.constexpr = sums[0].shape[1]
    norm = norms.slice(0, ROWS).load(gl.SliceLayout(0, sums[0].type.layout))[None, :]
    staging = reinterpret(staging, dtype, [TILE, 2 * PAIRS], SWIZZLED).slice(0, ROWS)
    strips: gl.tuple = ()
    for strip in gl.static_range(2):
        pairs = gl.join((sums[2 * strip] * norm).to(dtype), (sums[2 * strip + 1] * norm).to(dtype))
        sync_partition()
        staging.store(pairs.permute((1, 0, 2)).reshape([ROWS, 2 * PAIRS]))
        sync_partition()
        strips = strips + (staging.load(WHOLE_ROWS),)
    return strips


@gluon.jit
def _start(
    values: gl.tuple, matrix: gl.shared_memory_descriptor, FIRST: gl.constexpr, even: gl.tensor, odd: gl.tensor
) -> gl.tuple:
    matrix = matrix.slice(FIRST, KEYS, 1).permute((1, 0))
    return warpgroup_mma(values[0], matrix, even, is_async=True), warpgroup_mma(values[1], matrix, odd, is_async=True)


@gluon.jit
def _pairs(strip: gl.shared_memory_descriptor, FIRST: gl.constexpr, SUMS: gl.constexpr) -> gl.tensor:
    """`[pairs of columns, keys]`, for the keys from `FIRST`."""
    return strip.slice(FIRST, KEYS).permute((1, 0)).load(gl.DotOperandLayout(0, SUMS, 2))


@gluon.jit
def _to_float16(pairs: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(
        "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $2, 0, 0x3120; mov.b32 {even, odd}, t;"
        " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }",
        "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2,
    )  # fmt: skip
