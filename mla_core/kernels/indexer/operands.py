"""FP8 keys and queries as a product takes them: in *halves* of their 128 values, whose products add up.

Most GPUs take one half that is the whole. SM80 and SM86 have no FP8 type, and widening the keys is a third of their
work. There a register of two 16-bit words gives two even values and two odd ones, each pair as it lies in an operand
of `mma.sync`. Loaded as bytes, they would come four at a time, and every operand would be moved between registers.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from mla_core.kernels.common.numerics import INTERPRETED, dot, widen
from mla_core.kernels.indexer.quantise import WIDTH

# Each of two bytes is extended by its sign, and shifted so that its exponent ends where float16's does. It then reads
# 2^8 too small, and a NaN reads 1.875. Only that overflows when multiplied by 36864, and infinity times 0 is NaN.
WIDEN_TWO = """{{
.reg .b32 wide, probe, factor, zero;
mov.b32 factor, 0x78807880;  mov.b32 zero, 0;
prmt.b32 wide, $1, 0, {bytes};  shl.b32 wide, wide, 7;  and.b32 wide, wide, 0xBF80BF80;
mul.rn.f16x2 probe, wide, factor;  fma.rn.f16x2 $0, probe, zero, wide;
}}"""
WIDEN_EVEN, WIDEN_ODD = (tl.constexpr(WIDEN_TWO.format(bytes=selector)) for selector in ("0xA280", "0xB391"))


@triton.jit
def load_keys(rows: tl.tensor, live: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    """`[keys, width]` for each half. `rows` is a column of pointers to multiples of 4, known as such if `ALIGNED`."""
    if _takes_pairs():
        pairs = _load_rows(rows.to(tl.pointer_type(tl.uint16)), live, ALIGNED)
        even = tl.inline_asm_elementwise(WIDEN_EVEN, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
        halves = (even, tl.inline_asm_elementwise(WIDEN_ODD, "=r,r", [pairs], tl.float16, is_pure=True, pack=2))
    else:
        halves = (widen(_load_rows(_as_fp8(rows), live, ALIGNED)),)  # type: ignore[assignment]
    return halves


@triton.jit
def load_queries(columns: tl.tensor, live: tl.tensor) -> tl.tuple:
    """`[width, heads]` for each half. `columns` is a row of pointers."""
    whole = widen(tl.load(_as_fp8(columns) + tl.arange(0, WIDTH)[:, None], live, 0.0))
    if _takes_pairs():
        # Triton lays both operands out for the narrowest load that it can trace one back to. This ends the trace.
        whole = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [whole], tl.float16, is_pure=False, pack=2)
        even, odd = whole.reshape(WIDTH // 2, 2, whole.shape[1]).permute(0, 2, 1).split()
        halves = (even, odd)
    else:
        halves = (whole,)  # type: ignore[assignment]
    return halves


@triton.jit
def multiply(keys: tl.tuple, queries: tl.tuple) -> tl.tensor:
    """`[keys, heads]`, in a unit that `to_real` undoes."""
    products = tl.zeros([keys[0].shape[0], queries[0].shape[1]], tl.float32)
    for half in tl.static_range(len(keys)):
        products = dot(keys[half], queries[half], products)
    return products


@triton.jit
def to_real(sums: tl.tensor) -> tl.tensor:
    if _takes_pairs():
        sums *= 256.0
    return sums


@triton.jit
def _load_rows(rows: tl.tensor, live: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    values = rows + tl.arange(0, WIDTH * 8 // rows.dtype.element_ty.primitive_bitwidth)[None, :]
    if not ALIGNED:  # Triton knows only of strides that are multiples of 16, and would load single bytes.
        values = tl.multiple_of(values, (1, 4))
    return tl.load(values, live, 0.0)


@triton.jit
def _as_fp8(stored: tl.tensor) -> tl.tensor:
    """Where a product takes it. Loaded as FP8, and not cast later, values need not pass through registers."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        stored = stored.to(tl.pointer_type(tl.float8e4nv))
    return stored


@triton.constexpr_function
def _takes_pairs() -> bool:
    return not INTERPRETED and cuda_capability_geq(8, 0) and not cuda_capability_geq(8, 9)
