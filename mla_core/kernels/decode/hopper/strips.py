"""A *strip* is 64 columns of a tile of tokens that have scales of their own, on its way through registers.

Each thread has 16 columns of a key or two, as `[keys, lanes, 32-bit words]`. Bytes would each take a register.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.formats.layouts import Segment
from mla_core.kernels.common.keys import Keys
from mla_core.kernels.common.numerics import widen, widen_exponents
from mla_core.kernels.common.paging import Pool, address, holds_exponents, holds_fp4
from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper.shared import HALF

STRIP, LANES = gl.constexpr(64), gl.constexpr(4)  # With more lanes to a key, their stores would share banks.

# No instruction converts FP8 to bfloat16. The way through float16 and float32 keeps a NaN.
FROM_FP8 = gl.constexpr(
    "{ .reg .b16 half<2>, a, b; .reg .b32 both; .reg .f32 x, y; mov.b32 {half0, half1}, $2;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 both, half{pair}; mov.b32 {{a, b}}, both; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
        f"cvt.rn.bf16x2.f32 ${pair}, y, x; mul.rn.bf16x2 ${pair}, ${pair}, $3;"
        for pair in range(2)
    )
    + "}"
)
# One product copies each code to both the sign's place and the exponent's end. There it reads 2^126 too small.
FROM_FP4 = gl.constexpr(
    "{ .reg .b32 even, odd, boost; mov.b32 boost, 0x7E807E80;"
    "and.b32 even, $4, 0x0F0F0F0F; shr.u32 odd, $4, 4; and.b32 odd, odd, 0x0F0F0F0F;"
    + "".join(
        f"prmt.b32 ${pair}, even, odd, {0x8480 + 0x0101 * pair}; mul.lo.u32 ${pair}, ${pair}, 0x1040;"
        f"and.b32 ${pair}, ${pair}, 0x81C081C0;"
        f"mul.rn.bf16x2 ${pair}, ${pair}, boost; mul.rn.bf16x2 ${pair}, ${pair}, $5;"
        for pair in range(4)
    )
    + "}"
)


@gluon.jit
def key() -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1, gl.SliceLayout(2, _layout(gl.num_warps()))))[:, None][:, :, None]


@gluon.jit
def lane() -> gl.tensor:
    return gl.arange(0, LANES, gl.SliceLayout(0, gl.SliceLayout(2, _layout(gl.num_warps()))))[None, :][:, :, None]


@gluon.jit
def append(queue: gl.tuple, pool: Pool, keys: Keys, COLUMN: gl.constexpr) -> gl.tuple:
    """Loads the strip from `COLUMN` as it is stored, with the word that has its scales, if that is a new one."""
    scales = 0
    if pool.latent.width <= COLUMN:
        words = _load(pool, pool.rope, keys, 0)
    elif pool.latent.width - pool.tail.width <= COLUMN:
        words = _load(pool, pool.tail, keys, 0)
    else:
        words = _load(pool, pool.latent, keys, COLUMN)
        WORD: gl.constexpr = _scale_byte(COLUMN, pool.scales.width, pool.scaling.turns, pool.scales.chunk) // 4
        LAST: gl.constexpr = _scale_byte(COLUMN - STRIP, pool.scales.width, pool.scaling.turns, pool.scales.chunk) // 4
        if COLUMN > 0 and WORD == LAST:
            scales = queue[len(queue) - 1][1]
        else:
            scales = gl.load(_start(pool, pool.scales, keys) + (_lane_byte(pool) // 4 + WORD), keys.live, 0)
    return queue + ((words, scales),)


@gluon.jit
def byte_scales(pool: Pool, words: gl.tensor, COLUMN: gl.constexpr) -> gl.tensor:
    """Each lane's, in float32, out of the word that `append` loaded."""
    BYTE: gl.constexpr = _scale_byte(COLUMN, pool.scales.width, pool.scaling.turns, pool.scales.chunk)
    stored = (words >> (_lane_byte(pool) + BYTE) % 4 * 8).to(gl.uint8)
    return widen_exponents(stored) if holds_exponents(pool.scales.element) else widen(stored).to(gl.float32)


@gluon.jit
def to_bfloat16(segment: Segment, words: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """From words of FP8 or FP4 to words of bfloat16, times float32 `scales` that bfloat16 holds too."""
    both = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x3232;", "=r,f", [scales], gl.int32, True, 1)
    if holds_fp4(segment.element):
        a, b, c, d = gl.inline_asm_elementwise(
            FROM_FP4, "=&r,=&r,=&r,=&r,r,r", [words, both], (gl.int32, gl.int32, gl.int32, gl.int32), True, 1
        )
        return gl.join(gl.join(a, c), gl.join(b, d))
    else:
        a, b = gl.inline_asm_elementwise(FROM_FP8, "=&r,=&r,r,r", [words, both], (gl.int32, gl.int32), True, 1)
        return gl.join(a, b)


@gluon.jit
def _load(pool: Pool, segment: Segment, keys: Keys, COLUMN: gl.constexpr) -> gl.tensor:
    PER_WORD: gl.constexpr = _columns_in_a_word(segment.element)
    COUNT: gl.constexpr = STRIP // LANES // PER_WORD
    word = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, _layout(gl.num_warps()))))[None, :][:, None, :]
    return gl.load(_start(pool, segment, keys) + (lane() * COUNT + word) + COLUMN // PER_WORD, keys.live, 0)


@gluon.jit
def _start(pool: Pool, segment: Segment, keys: Keys) -> gl.tensor:
    return address(pool, segment, keys.page, keys.token, 0).to(gl.pointer_type(gl.int32))


@gluon.jit
def _lane_byte(pool: Pool) -> gl.tensor:
    """How far a lane's scale lies behind the strip's first."""
    GROUP: gl.constexpr = pool.latent.width // pool.scales.width
    if GROUP < STRIP:
        group = lane() * (STRIP // LANES) // GROUP
        return group % pool.scaling.turns * (pool.scales.width // pool.scaling.turns) + group // pool.scaling.turns
    else:
        return 0


@gluon.constexpr_function
def _scale_byte(column: int, scales: int, turns: int, chunk: int) -> int:
    """Where among a token's `scales` that of a strip's first `column` begins."""
    group = column * scales // (2 * HALF.value)
    return (group % turns * (scales // turns) + group // turns) * (16 // chunk)


@gluon.constexpr_function
def _columns_in_a_word(element: str) -> int:
    return {"bfloat16": 2, "float8_e4m3fn": 4, "float4_e2m1fn_x2": 8}[element]


@gluon.constexpr_function
def _layout(warps: int) -> object:
    return gl.BlockedLayout([1, 1, 1], [8, 4, 1], [warps, 1, 1], [2, 1, 0])
