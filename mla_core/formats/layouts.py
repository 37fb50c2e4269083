"""Where a value lives inside a page.

A page has two segments, the latents and the rope parts. A layout gives each a start and three strides;
`offset` is the one formula that every writer and reader, on the host or the device, puts them in.
The packed format adds a third segment, of scales.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import triton.language as tl

CHUNK_BYTES = 16
GROUP = 16
PACKED_BYTES = 656


class Segment(NamedTuple):
    """`width` columns of each token, as groups of 16 tokens by chunks of 16 bytes. Units are its elements."""

    start: int
    width: int
    chunk: int
    group_stride: int
    token_stride: int
    chunk_stride: int

    @property
    def has_rows(self) -> bool:
        """Whether a token's columns are adjacent, so that the segment is a strided view of the storage."""
        return self.chunk_stride == self.chunk


def offset(segment: Segment, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    """From the start of a page to `column` of its `token`. Kernels compile it; it runs on torch tensors too."""
    if segment.chunk_stride == segment.chunk:  # Whole rows, spelled so that a compiler sees the contiguity.
        within = token * segment.token_stride + column
    else:
        within = token // 16 * segment.group_stride + token % 16 * segment.token_stride
        within = within + (column // segment.chunk * segment.chunk_stride + column % segment.chunk)
    return within + segment.start


def plain(page_size: int, latent: int, rope: int, chunk: int) -> tuple[Segment, Segment]:
    """Each token is one row: its latent, then its rope part."""
    return _rows(0, latent, latent + rope, chunk), _rows(latent, rope, latent + rope, chunk)


def segmented(page_size: int, latent: int, rope: int, chunk: int) -> tuple[Segment, Segment]:
    """All of the page's latents, then all of its rope parts."""
    return _rows(0, latent, latent, chunk), _rows(page_size * latent, rope, rope, chunk)


def shuffled(page_size: int, latent: int, rope: int, chunk: int) -> tuple[Segment, Segment]:
    """As segmented, but the 16 tokens of a group take turns, a chunk each."""
    return _interleaved(0, latent, chunk), _interleaved(page_size * latent, rope, chunk)


def _rows(start: int, width: int, row_stride: int, chunk: int) -> Segment:
    return Segment(start, width, chunk, GROUP * row_stride, row_stride, chunk)


def _interleaved(start: int, width: int, chunk: int) -> Segment:
    return Segment(start, width, chunk, GROUP * width, chunk, GROUP * chunk)


LAYOUTS: dict[str, Callable[[int, int, int, int], tuple[Segment, Segment]]] = {
    "plain": plain,
    "segmented": segmented,
    "shuffled": shuffled,
}

# The packed format's row: 512 FP8 latents, a float32 scale for each 128 of them, then 64 bfloat16 rope values.
PACKED_LATENT = _rows(0, 512, PACKED_BYTES, CHUNK_BYTES)
PACKED_SCALES = _rows(512 // 4, 4, PACKED_BYTES // 4, CHUNK_BYTES // 4)
PACKED_ROPE = _rows(528 // 2, 64, PACKED_BYTES // 2, CHUNK_BYTES // 2)
NO_SCALES = _rows(0, 0, 0, CHUNK_BYTES // 4)
