"""Merges partial results of attention over disjoint sets of keys."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.common import softmax
from mla_core.kernels.common.numerics import narrow
from mla_core.kernels.common.rows import Rows, row_start

NOWHERE, IN_OUT, IN_RUNNING = map(tl.constexpr, range(3))  # For `fold_splits`.


# An LSE's strides and alignment follow the token count when it is a transposed view or a slice. Triton specialises
# on whatever is inside a tuple, which is why these are spelled out, and why a launch takes only two parts.
@triton.jit(
    do_not_specialize=["a_token_stride", "a_head_stride", "b_token_stride", "b_head_stride", "tokens"],
    do_not_specialize_on_alignment=["a_lse", "b_lse", "sinks"],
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
    sinks: tl.tensor | None,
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
    share_a, share_b, lse = softmax.of_pair(lse_a, lse_b)
    if sinks is not None:
        kept, _, lse = softmax.of_pair(lse, tl.load(sinks + head))
        share_a, share_b = share_a * kept, share_b * kept
    tl.store(out_lse + row, lse, live)

    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = live & (column < WIDTH)
        merged = _weighted(row_start(a, token, head) + column, lse_a, share_a, mask)
        if b is not None:
            merged += _weighted(row_start(b, token, head) + column, lse_b, share_b, mask)
        tl.debug_barrier()  # Several warps may each have loaded a copy of the value that is overwritten next.
        tl.store(row_start(out, token, head) + column, narrow(merged, out.base.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["lse", "count", "splits", "source", "target"])
def fold_splits(
    out: Rows,
    lse: tl.tensor,
    running: tl.tensor,
    parts: tl.tensor,
    part_lses: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merges the splits of a prefill, `[tokens, splits x heads, WIDTH]`, into a result, in place.

    The result so far is `NOWHERE`, `IN_OUT` or `IN_RUNNING`, which is float32. An empty split holds zeros.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, column = row // HEADS, row % HEADS, tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    live, wanted = row < count, (row < count) & (column < WIDTH)
    in_out, in_running = row_start(out, token, head) + column, running + row * WIDTH + column
    merged, log_sum = tl.zeros(wanted.shape, tl.float32), tl.full(live.shape, -float("inf"), tl.float32)
    if source != NOWHERE:
        merged = tl.load(in_out, wanted).to(tl.float32) if source == IN_OUT else tl.load(in_running, wanted)
        log_sum = tl.load(lse + row, live, 0.0)
    for split in tl.range(splits, loop_unroll_factor=4):
        part_row = (token * splits + split) * HEADS + head
        part_lse = tl.load(part_lses + part_row, live, 0.0)
        part = tl.load(parts + part_row * WIDTH + column, wanted).to(tl.float32)
        old, new, log_sum = softmax.of_pair(log_sum, part_lse)
        merged = merged * old + part * new
    tl.debug_barrier()  # Several warps may each have loaded a copy of the LSE that is overwritten next.
    tl.store(lse + row, log_sum, live)
    if target == IN_OUT:
        tl.store(in_out, narrow(merged, out.base.dtype.element_ty), wanted)
    else:
        tl.store(in_running, merged, wanted)


@triton.jit
def _load_lse(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """-inf for an empty part, which other libraries mark with +inf."""
    lse = tl.load(pointers, live, 0.0)
    return tl.where(lse == float("inf"), -float("inf"), lse)


@triton.jit
def _weighted(pointers: tl.tensor, lse: tl.tensor, share: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A share of zero would not cancel the NaN that an empty part may hold."""
    return tl.where(lse == -float("inf"), 0.0, tl.load(pointers, mask, 0.0).to(tl.float32) * share)
