"""From a slot, or a position in a request, to an address in the cache."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.formats.layouts import Segment, offset


class Pool(NamedTuple):
    """A `KVCache` as kernels take it. The last four fields are compile-time constants."""

    base: tl.tensor
    page_stride: tl.tensor
    scale: tl.tensor
    page_size: int
    latent: Segment
    rope: Segment
    scales: Segment  # Of width 0, except in the packed format.


_offset = triton.jit(offset)


@triton.jit
def address(pool: Pool, segment: Segment, page: tl.tensor, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `column` of `token` of `page`; the three broadcast. Only the page's offset needs 64 bits."""
    start = pool.base + _wide(page) * _wide(pool.page_stride)
    if pool.scales.width > 0:  # A packed page is bytes, and each of its segments has a type of its own.
        if segment.start == pool.scales.start:
            start = start.to(tl.pointer_type(tl.float32))
        elif segment.start == pool.rope.start:
            start = start.to(tl.pointer_type(tl.bfloat16))
    return start + _offset(segment, token, column)


@triton.jit
def locate_slot(pool: Pool, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The page and the token of a slot that is not negative."""
    return slot // pool.page_size, (slot % pool.page_size).to(tl.int32)


@triton.jit
def locate_key(pool: Pool, pages: tl.tensor, position: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The page and the token of a position, from its request's row of the page table.

    Entries past a request's length may hold anything, so only `live` positions read theirs.
    """
    entry, token = locate_slot(pool, tl.cast(position, tl.uint32))
    return tl.load(pages + entry, live, 0), token


@triton.jit
def _wide(count: tl.tensor) -> tl.tensor:
    """With no sign to extend, the product of two 32-bit counts is one instruction."""
    return (count.to(tl.uint32) if count.dtype == tl.int32 else count).to(tl.int64)
