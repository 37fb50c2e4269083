"""Reads each live page's number off the slot of its first token."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["slot_table", "slot_stride", "rows", "kv_lens", "width"])
def find_pages(
    slot_table: tl.tensor,
    slot_stride: tl.tensor,
    rows: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    entry = tl.program_id(1).to(tl.int64) * PAGES + tl.arange(0, PAGES)
    live = (entry < width) & (entry * PAGE_SIZE < tl.load(kv_lens + request))
    slots = slot_table + tl.load(rows + request).to(tl.int64) * slot_stride
    page = tl.load(slots + entry * PAGE_SIZE, live, 0) // PAGE_SIZE
    tl.store(page_table + request * width + entry, page.to(tl.int32), live)
