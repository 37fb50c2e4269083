"""From a slot, or a position in a request, to an address in the cache."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.formats.layouts import Segment, offset
from mla_core.formats.tokens import Scaling


class Pool(NamedTuple):
    """A `KVCache` as kernels take it. All but the first three fields are compile-time constants."""

    base: tl.tensor
    page_stride: tl.tensor
    scale: tl.tensor
    page_size: int
    stored_width: int
    latent: Segment
    scales: Segment  # Of width 0 in a format that has none.
    rope: Segment
    tail: Segment
    scaling: Scaling  # Means nothing without scales.


_offset = triton.jit(offset)


@triton.jit
def address(pool: Pool, segment: Segment, page: tl.tensor, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `column` of `token` of `page`; the three broadcast. Only the page's offset needs 64 bits."""
    return as_elements(pool.base + _wide(page) * _wide(pool.page_stride), segment) + _offset(segment, token, column)


@triton.jit
def as_elements(pointer: tl.tensor, segment: Segment) -> tl.tensor:
    return pointer.to(tl.pointer_type(_stored_type(segment.element)))


@triton.constexpr_function
def _stored_type(element: str) -> tl.dtype:
    """Narrow types travel as bytes, which `keys.load_segment` decodes. A new one needs a line here and there."""
    narrow = dict.fromkeys(("float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"), tl.uint8)
    return {"float32": tl.float32, "float16": tl.float16, "bfloat16": tl.bfloat16, **narrow}[element]


@triton.constexpr_function
def holds_fp4(element: str) -> bool:
    return element == "float4_e2m1fn_x2"


@triton.constexpr_function
def holds_exponents(element: str) -> bool:
    return element == "float8_e8m0fnu"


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
