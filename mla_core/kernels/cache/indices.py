"""Translates between the forms in which engines and ops hold indices: slots, pages and bits."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.common.paging import Pool, locate_key

BITS = tl.constexpr(64)


@triton.jit(do_not_specialize=["page_table", "table_stride", "requests", "positions", "starts"])
def find_slots(
    pool: Pool,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """The slots of runs of keys, end to end. Run i begins at `positions[i]` of `requests[i]`."""
    run, key = tl.program_id(0), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    start, position = tl.load(starts + run), tl.load(positions + run) + key
    live = start + key < tl.load(starts + run + 1)
    pages = page_table + tl.load(requests + run).to(tl.int64) * table_stride
    page, token = locate_key(pool, pages, position, live)
    tl.store(slots + start + key, page.to(tl.int64) * pool.page_size + token, live)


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


@triton.jit(do_not_specialize=["mask", "mask_stride", "tokens", "width"])
def pack_rows(
    mask: tl.tensor,
    mask_stride: tl.tensor,
    packed: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    bit = tl.arange(0, BITS).to(tl.int64)[None, :]
    seen = tl.load(mask + token[:, None] * mask_stride + bit, (token[:, None] < tokens) & (bit < width), 0) != 0
    tl.store(packed + token, tl.sum(seen.to(tl.int64) << bit, 1), token < tokens)
