"""What `extend` does before and after each chunk's attention."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.numerics import narrow
from mla_core.kernels.rows import Rows, row_start


@triton.jit(do_not_specialize=["page_table", "table_stride", "requests", "positions", "starts"])
def find_slots(
    page_table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The slots of runs of keys, end to end. Run i begins at `positions[i]` of `requests[i]`."""
    run, key = tl.program_id(0), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    start, position = tl.load(starts + run), tl.load(positions + run) + key
    live = start + key < tl.load(starts + run + 1)
    pages = page_table + tl.load(requests + run).to(tl.int64) * table_stride
    page = tl.load(pages + position // PAGE_SIZE, live)
    tl.store(slots + start + key, page.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE, live)


@triton.jit(do_not_specialize=["lse", "count", "splits", "first", "last"])
def fold_splits(
    out: Rows,
    lse: tl.tensor,
    running: tl.tensor,
    parts: tl.tensor,
    part_lses: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`merge` of a whole chunk in one launch, in place. `parts` is `[splits, count, WIDTH]`, a row to a token and head.

    The result so far is in `out` before the `first` chunk and after the `last`, and in float32 `running` between.
    It is never empty, since each token has attended to itself.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    live, wanted = row < count, (row < count) & (column < WIDTH)
    ends, between = row_start(out, row // HEADS, row % HEADS) + column, running + row * WIDTH + column
    merged = tl.load(ends, wanted).to(tl.float32) if first else tl.load(between, wanted)
    log_sum = tl.load(lse + row, live, 0.0)
    for split in range(splits):
        part_row = row + split * count.to(tl.int64)
        part_lse = tl.load(part_lses + part_row, live, 0.0)
        part = tl.load(parts + part_row * WIDTH + column, wanted).to(tl.float32)
        top = tl.maximum(log_sum, part_lse)
        old, new = tl.exp(log_sum - top), tl.exp(part_lse - top)
        merged, log_sum = merged * (old / (old + new)) + part * (new / (old + new)), top + tl.log(old + new)
    tl.debug_barrier()  # Several warps may each have loaded a copy of the LSE that is overwritten next.
    tl.store(lse + row, log_sum, live)
    if last:
        tl.store(ends, narrow(merged, out.base.dtype.element_ty), wanted)
    else:
        tl.store(between, merged, wanted)
