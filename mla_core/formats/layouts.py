"""Where a number lives inside a page.

A page has a segment for each field of its tokens. A layout gives each a start and three strides;
`offset` is the one formula that every writer and reader, on the host or the device, puts them in.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import triton.language as tl

from mla_core.formats.tokens import Blocks, Field, Fields

CHUNK_BYTES = 16
GROUP = 16


class Segment(NamedTuple):
    """A `Field` of each token, as groups of 16 tokens by chunks of 16 bytes. Units are its elements."""

    element: str  # torch's name for their type.
    start: int
    width: int  # In columns.
    elements: int
    chunk: int
    group_stride: int
    token_stride: int
    chunk_stride: int


class Segments(NamedTuple):
    latent: Segment
    scales: Segment
    rope: Segment
    tail: Segment


def offset(segment: Segment, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    """From the start of a page to element `column` of its `token`. Kernels compile it, and torch runs it."""
    if segment.chunk_stride == segment.chunk:  # Whole rows, spelled so that a compiler sees the contiguity.
        within = token * segment.token_stride + column
    else:
        within = token // 16 * segment.group_stride + token % 16 * segment.token_stride
        within = within + (column // segment.chunk * segment.chunk_stride + column % segment.chunk)
    return within + segment.start


def plain(page_size: int, fields: Fields, blocks: Blocks) -> Segments:
    """The format's own order. In all but one, each token is one row."""
    segments, block_start = {}, 0
    for names in blocks:
        *starts, row_bytes = accumulate((getattr(fields, name).nbytes for name in names), initial=0)
        for name, start in zip(names, starts, strict=True):
            segments[name] = _rows(getattr(fields, name), block_start + start, row_bytes)
        block_start += page_size * row_bytes
    return Segments(**segments)


def segmented(page_size: int, fields: Fields, _: Blocks) -> Segments:
    """All of the page's latents, then all of its rope parts."""
    return plain(page_size, fields, tuple((name,) for name in fields._fields))


def shuffled(page_size: int, fields: Fields, blocks: Blocks) -> Segments:
    """As segmented, but the 16 tokens of a group take turns, a chunk each."""
    rows = segmented(page_size, fields, blocks)
    return Segments(*(part._replace(token_stride=part.chunk, chunk_stride=GROUP * part.chunk) for part in rows))


def _rows(field: Field, start_bytes: int, row_bytes: int) -> Segment:
    start, stride, chunk = (size // field.dtype.itemsize for size in (start_bytes, row_bytes, CHUNK_BYTES))
    element = str(field.dtype).removeprefix("torch.")
    return Segment(element, start, field.width, field.elements, chunk, GROUP * stride, stride, chunk)


LAYOUTS: dict[str, Callable[[int, Fields, Blocks], Segments]] = {
    "plain": plain,
    "segmented": segmented,
    "shuffled": shuffled,
}
