"""A program's counts of 256 values.

`tl.histogram` has every warp vote on every bit of every value, which takes dozens of instructions. An atomic
addition in shared memory takes one, but Triton cannot say it. So on NVIDIA's GPUs a histogram is the address of an
array that is declared in PTX, and elsewhere it is the counts themselves.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from mla_core.kernels.common.numerics import INTERPRETED

BINS = tl.constexpr(256)

# One more bin takes what is not counted. The rest keeps Triton's shared memory, which follows, aligned for wgmma.
DECLARE = tl.constexpr("{ .shared .align 1024 .b32 bins[512]; mov.u32 $0, bins; }")
CLEAR = tl.constexpr("st.shared.b32 [$1], 0; // $0")
ADD = tl.constexpr("red.shared.add.u32 [$1], 1; // $0")
READ = tl.constexpr("ld.shared.b32 $0, [$1];")


@triton.jit
def empty() -> tl.tensor:
    if not INTERPRETED and is_cuda():
        histogram = tl.inline_asm_elementwise(DECLARE, "=r", [], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()  # In a loop, the last turn's counts may still be being read.
        tl.inline_asm_elementwise(CLEAR, "=r,r", [histogram + 4 * tl.arange(0, BINS)], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
    else:
        histogram = tl.zeros([BINS], tl.int32)
    return histogram


@triton.jit
def add(histogram: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Counts those of the unsigned `values` that have a bin."""
    if not INTERPRETED and is_cuda():
        tl.static_assert(values.numel >= tl.extra.cuda.num_threads(), "threads that share a value would each count it")
        bins = histogram + 4 * tl.minimum(values, BINS).to(tl.int32)  # The spare bin is cheaper than a branch.
        tl.inline_asm_elementwise(ADD, "=r,r", [bins], tl.int32, is_pure=False, pack=1)
    else:
        histogram += tl.histogram((values % BINS).to(tl.int32), BINS, values < BINS)
    return histogram


@triton.jit
def counts(histogram: tl.tensor) -> tl.tensor:
    if not INTERPRETED and is_cuda():
        tl.debug_barrier()
        bins = histogram + 4 * tl.arange(0, BINS)
        found = tl.inline_asm_elementwise(READ, "=r,r", [bins], tl.int32, is_pure=False, pack=1)
    else:
        found = histogram
    return found
