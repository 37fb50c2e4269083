"""Conversions and products that give the same result on every GPU and in the interpreter.

The interpreter truncates casts to bfloat16, misrounds casts to FP8 and cannot multiply bfloat16 matrices;
GPUs below SM89 have no e4m3 type, and few have FP4. Kernels go through these functions and need not know.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from mla_core.runtime import devices

INTERPRETED = tl.constexpr(devices.INTERPRETED)
FP8_MAX = tl.constexpr(448.0)
FP4_MAX = tl.constexpr(6.0)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)

# Four FP8 bytes become two pairs of float16. Each byte is extended by its sign to 16 bits, and shifted so that its
# exponent ends where float16's does. Only in a NaN does adding one carry into the exponent's top bit, which makes it a
# NaN there too. The others read 2^8 too small, subnormals included.
WIDEN_FOUR = tl.constexpr("""{
.reg .b32 a, b, c, d, factor;
mov.b32 factor, 0x5C005C00;
prmt.b32 a, $2, 0, 0x9180;    prmt.b32 b, $2, 0, 0xB3A2;
shl.b32 a, a, 7;              shl.b32 b, b, 7;
and.b32 a, a, 0xBF80BF80;     and.b32 b, b, 0xBF80BF80;
add.u32 c, a, 0x00800080;     add.u32 d, b, 0x00800080;
and.b32 c, c, 0x40004000;     and.b32 d, d, 0x40004000;
or.b32 a, a, c;               or.b32 b, b, d;
mul.rn.f16x2 $0, a, factor;   mul.rn.f16x2 $1, b, factor;
}""")
# Likewise to bfloat16, where a NaN's carry must fill four bits, and the others read 2^120 too small.
WIDEN_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 a, b, c, d, factor, zero;
mov.b32 factor, 0x7B807B80;   mov.b32 zero, 0x80008000;
prmt.b32 a, $2, 0, 0x9180;    prmt.b32 b, $2, 0, 0xB3A2;
shl.b32 a, a, 4;              shl.b32 b, b, 4;
and.b32 a, a, 0x87F087F0;     and.b32 b, b, 0x87F087F0;
add.u32 c, a, 0x00100010;     add.u32 d, b, 0x00100010;
and.b32 c, c, 0x08000800;     and.b32 d, d, 0x08000800;
mad.lo.u32 a, c, 15, a;       mad.lo.u32 b, d, 15, b;
fma.rn.bf16x2 $0, a, factor, zero;   fma.rn.bf16x2 $1, b, factor, zero;
}""")
CONVERT_FOUR = tl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
)


@triton.jit
def scalar(value: tl.tensor) -> tl.tensor:
    """A scale, whether it came by value or as a pointer."""
    if not isinstance(value, float):
        if value.dtype.is_ptr():
            value = tl.load(value)
    return value


@triton.jit
def in_range(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`0 <= index < count`, in one comparison."""
    count = count + tl.cast(0, index.dtype)  # Of the wider type.
    unsigned: tl.constexpr = tl.uint32 if count.dtype == tl.int32 else tl.uint64
    return index.to(count.dtype).to(unsigned) < count.to(unsigned)


@triton.jit
def nan_unless(valid: tl.tensor, x: tl.tensor) -> tl.tensor:
    """How a kernel answers a value that is out of range: it cannot raise, and must give no plausible number."""
    return tl.where(valid, x.to(tl.float32), float("nan"))


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """FP8 bytes become float16, exactly; other types pass through."""
    if stored.dtype != tl.uint8:
        wide = stored
    elif not INTERPRETED and cuda_capability_geq(8, 9):
        wide = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif not INTERPRETED and cuda_capability_geq(8, 0):
        wide = tl.inline_asm_elementwise(WIDEN_FOUR, "=r,=r,r", [stored], tl.float16, is_pure=True, pack=4)
    else:
        # In float16's fields the same bits read 2^8 too small, subnormals included.
        bits = stored.to(tl.uint16)
        wide = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        wide = tl.where(bits & 0x7F == 0x7F, float("nan"), wide * 256).to(tl.float16)
    return wide


@triton.jit
def widen_once(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`widen` and then `narrow`, for a tile that two products read.

    Triton would move a pure conversion into each product's layout, and for the second gather the bytes one by one.
    This forbids that on Ampere and Ada. Blackwell's pipeliner takes no impure PTX.
    """
    IS_SM8X: tl.constexpr = not INTERPRETED and cuda_capability_geq(8, 0) and not cuda_capability_geq(9, 0)
    if stored.dtype != tl.uint8 or dtype == tl.float32 or not IS_SM8X:
        wide = widen(stored)
    elif cuda_capability_geq(8, 9):
        wide = tl.inline_asm_elementwise(CONVERT_FOUR, "=r,=r,r", [stored], tl.float16, is_pure=False, pack=4)
    elif dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(WIDEN_TO_BFLOAT16, "=r,=r,r", [stored], tl.bfloat16, is_pure=False, pack=4)
    else:
        wide = tl.inline_asm_elementwise(WIDEN_FOUR, "=r,=r,r", [stored], tl.float16, is_pure=False, pack=4)
    return narrow(wide, dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest `dtype`, ties to even. uint8 stands for FP8, which saturates."""
    if x.dtype == dtype:
        rounded = x
    elif dtype == tl.uint8:
        rounded = _fp8_bytes(x.to(tl.float32))
    elif INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif INTERPRETED:
        rounded = x.to(tl.float32).to(dtype)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def widen_fp4(pairs: tl.tensor) -> tl.tensor:
    """`[rows, n]` bytes become `[rows, 2n]` in float16, exactly. The low half of a byte comes first."""
    bits = pairs.to(tl.uint16)
    # In float16's fields the same bits read 2^14 too small, the subnormal included.
    both = tl.join((bits & 0x08) << 12 | (bits & 0x07) << 9, (bits & 0x80) << 8 | (bits & 0x70) << 5)
    return both.reshape(pairs.shape[0], 2 * pairs.shape[1]).to(tl.float16, bitcast=True) * 16384


@triton.jit
def narrow_fp4(x: tl.tensor) -> tl.tensor:
    """The inverse of `widen_fp4`, from float32 that is not NaN. It rounds to nearest even, and saturates."""
    size = tl.minimum(tl.abs(x), FP4_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (126 << 23) + 0x1FFFFF + (bits >> 22 & 1)) >> 22
    # Adding 2^22 makes the adder round to a multiple of 1/2, the only subnormal.
    subnormal = (size + 4194304.0).to(tl.int32, bitcast=True) & 3
    codes = x.to(tl.int32, bitcast=True) >> 28 & 8 | tl.where(size < 1, subnormal, normal)
    low, high = codes.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return (low | high << 4).to(tl.uint8)


@triton.jit
def widen_exponents(stored: tl.tensor) -> tl.tensor:
    """The byte e becomes 2^(e - 127) in float32. One more bit makes 0 the subnormal 2^-127, and 255 NaN."""
    bits = stored.to(tl.int32)
    return (bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` in float32."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc)


@triton.jit
def _fp8_bytes(x: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(9, 0):  # For SM89, Triton rounds twice, by way of float16.
        encoded = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        # Adding 2^14 makes the adder round to a multiple of 2^-9, the step between subnormals.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)
        encoded = (x.to(tl.int32, bitcast=True) >> 24 & 0x80 | code).to(tl.uint8)
    return encoded
