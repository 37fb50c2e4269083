"""Merges two partial results of attention over disjoint sets of keys."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.numerics import narrow
from mla_core.kernels.rows import Rows, row_start


# An LSE's strides and alignment follow the token count when it is a transposed view or a slice. Triton specialises
# on whatever is inside a tuple, which is why these are spelled out, and why a launch takes only two parts.
@triton.jit(
    do_not_specialize=["a_token_stride", "a_head_stride", "b_token_stride", "b_head_stride", "tokens"],
    do_not_specialize_on_alignment=["a_lse", "b_lse"],
)
def merge_pair_kernel(
    a: Rows,
    a_lse: tl.tensor,
    a_token_stride: tl.tensor,
    a_head_stride: tl.tensor,
    b: Rows | None,
    b_lse: tl.tensor | None,
    b_token_stride: tl.tensor,
    b_head_stride: tl.tensor,
    out: Rows,
    out_lse: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out` may be `a` or `b`. `out_lse` is contiguous, and neither part's."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // HEADS, row % HEADS
    live = token < tokens

    lse_a = _load_lse(a_lse + token * a_token_stride + head * a_head_stride, live)
    if b is None:
        lse_b = tl.full(lse_a.shape, -float("inf"), tl.float32)
    else:
        lse_b = _load_lse(b_lse + token * b_token_stride + head * b_head_stride, live)
    top = tl.maximum(lse_a, lse_b)
    reference = tl.where(top == -float("inf"), 0.0, top)
    weight_a, weight_b = tl.exp(lse_a - reference), tl.exp(lse_b - reference)
    total = tl.maximum(weight_a + weight_b, 1.0)  # Below 1 only if both parts are empty.
    tl.store(out_lse + row, top + tl.log(total), live)

    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = live & (column < WIDTH)
        merged = _weighted(row_start(a, token, head) + column, weight_a / total, mask)
        if b is not None:
            merged += _weighted(row_start(b, token, head) + column, weight_b / total, mask)
        tl.debug_barrier()  # Several warps may each have loaded a copy of the value that is overwritten next.
        tl.store(row_start(out, token, head) + column, narrow(merged, out.base.dtype.element_ty), mask)


@triton.jit
def _load_lse(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """-inf for an empty part, which other libraries mark with +inf or NaN."""
    lse = tl.load(pointers, live, 0.0)
    return tl.where(lse < float("inf"), lse, -float("inf"))


@triton.jit
def _weighted(pointers: tl.tensor, weight: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A weight of zero would not cancel the NaN that an empty part may hold."""
    return tl.where(weight > 0, tl.load(pointers, mask, 0.0).to(tl.float32) * weight, 0.0)
