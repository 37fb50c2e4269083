"""Translates between the forms in which engines and ops hold indices: slots, pages and bits."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.common.masks import as_mask
from mla_core.kernels.common.numerics import in_range
from mla_core.kernels.common.paging import Pool, locate_key
from mla_core.runtime import checks

BITS = tl.constexpr(64)
NO_PAGE = tl.constexpr(checks.NO_PAGE)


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
    # A negative slot would be read as zeros.
    page = tl.where(in_range(page.to(tl.int64), NO_PAGE), page.to(tl.int64), NO_PAGE)
    tl.store(slots + start + key, page * pool.page_size + token, live)


@triton.jit(do_not_specialize=["slot_table", "slot_stride", "table_rows", "table_columns", "rows", "kv_lens", "width"])
def find_pages(
    slot_table: tl.tensor,
    slot_stride: tl.tensor,
    table_rows: tl.tensor,
    table_columns: tl.tensor,
    rows: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """Reads each live page's number off the slot of its first token; -1 where there is no such slot."""
    request = tl.program_id(0).to(tl.int64)
    entry = tl.program_id(1).to(tl.int64) * PAGES + tl.arange(0, PAGES)
    row, length = tl.load(rows + request).to(tl.int64), tl.load(kv_lens + request)
    live = (entry < width) & (entry * PAGE_SIZE < length)
    # `build` notices a length past the last page, but not one that ends in a part of it that has no slots listed.
    is_listed = in_range(row, table_rows) & ((length <= table_columns) | (length > width.to(tl.int64) * PAGE_SIZE))
    slot = tl.load(slot_table + row * slot_stride + entry * PAGE_SIZE, as_mask(live & is_listed), -1)
    page = tl.where((slot >= 0) & (slot.to(tl.int64) >> 31 < PAGE_SIZE), slot // PAGE_SIZE, -1)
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
    """Packs each row of a boolean mask into one word."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    bit = tl.arange(0, BITS).to(tl.int64)[None, :]
    seen = tl.load(mask + token[:, None] * mask_stride + bit, (token[:, None] < tokens) & (bit < width), 0) != 0
    tl.store(packed + token, tl.sum(seen.to(tl.int64) << bit, 1), token < tokens)


@triton.jit
def load_slots(slots: tl.tensor, token: tl.tensor, count: tl.tensor, skip_slot: tl.tensor) -> tl.tensor:
    """Negative for each token that has no slot."""
    slot = tl.load(slots + token, token < count, -1)
    return tl.where(slot == skip_slot, -1, slot)
