"""Where a number lives inside a page.

A page has a segment for each field of its tokens. A layout gives each a start and three strides;
`offset` is the one formula that every writer and reader, on the host or the device, puts them in.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import triton.language as tl

from mla_core.formats.tokens import Field, Fields

CHUNK_BYTES = 16
GROUP = 16


class Segment(NamedTuple):
    """`width` columns of each token, as groups of 16 tokens by chunks of 16 bytes. Units are its elements."""

    element: str  # torch's name for their type.
    start: int
    width: int
    chunk: int
    group_stride: int
    token_stride: int
    chunk_stride: int


class Segments(NamedTuple):
    latent: Segment
    scales: Segment
    rope: Segment


def offset(segment: Segment, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    """From the start of a page to `column` of its `token`. Kernels compile it; it runs on torch tensors too."""
    if segment.chunk_stride == segment.chunk:  # Whole rows, spelled so that a compiler sees the contiguity.
        within = token * segment.token_stride + column
    else:
        within = token // 16 * segment.group_stride + token % 16 * segment.token_stride
        within = within + (column // segment.chunk * segment.chunk_stride + column % segment.chunk)
    return within + segment.start


def plain(page_size: int, fields: Fields) -> Segments:
    """Each token is one row: its latent, then its scales if it has any, then its rope part."""
    row_bytes = sum(field.nbytes for field in fields)
    return Segments(*(_rows(field, start, row_bytes) for field, start in _in_turn(fields)))


def segmented(page_size: int, fields: Fields) -> Segments:
    """All of the page's latents, then all of its rope parts."""
    return Segments(*(_rows(field, page_size * start, field.nbytes) for field, start in _in_turn(fields)))


def shuffled(page_size: int, fields: Fields) -> Segments:
    """As segmented, but the 16 tokens of a group take turns, a chunk each."""
    rows = segmented(page_size, fields)
    return Segments(*(part._replace(token_stride=part.chunk, chunk_stride=GROUP * part.chunk) for part in rows))


def _in_turn(fields: Fields) -> zip[tuple[Field, int]]:
    """Each field, with the bytes of a token that come before it."""
    return zip(fields, accumulate((field.nbytes for field in fields), initial=0), strict=False)


def _rows(field: Field, start_bytes: int, row_bytes: int) -> Segment:
    start, stride, chunk = (size // field.dtype.itemsize for size in (start_bytes, row_bytes, CHUNK_BYTES))
    return Segment(str(field.dtype).removeprefix("torch."), start, field.width, chunk, GROUP * stride, stride, chunk)


LAYOUTS: dict[str, Callable[[int, Fields], Segments]] = {"plain": plain, "segmented": segmented, "shuffled": shuffled}
