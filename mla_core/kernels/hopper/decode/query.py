"""Brings a piece's query rows into shared memory, in the cache's dtype."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from mla_core.kernels.hopper import ring
from mla_core.kernels.hopper.compat import copy_async, sync_partition
from mla_core.kernels.hopper.decode.shared import HALF, ROPE, ROWS, HopperConfig
from mla_core.kernels.operands import Query, query_addresses
from mla_core.kernels.pieces import Batch, Piece

BATCH = gl.constexpr(16)  # Rows that pass through the registers at a time.


class QueryTiles(NamedTuple):
    """The query is `factors` times the sum of the terms; each part has one matrix for each term."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor


@gluon.jit
def allocate_query(dtype: gl.constexpr, TERMS: gl.constexpr) -> QueryTiles:
    left, right = ring.tiles(dtype, TERMS, ROWS, HALF), ring.tiles(dtype, TERMS, ROWS, HALF)
    return QueryTiles(left, right, ring.tiles(dtype, TERMS, ROWS, ROPE), ring.vectors(1, ROWS).index(0))


@gluon.jit
def load_query(batch: Batch, piece: Piece, query: Query, tiles: QueryTiles, config: HopperConfig) -> None:
    if config.terms == 1:
        _copy(batch, piece, query, tiles)
    else:
        for first in gl.static_range(0, config.rows, BATCH):
            _split(batch, piece, query, tiles, first)
    fence_async_shared()
    sync_partition()


@gluon.jit
def _copy(batch: Batch, piece: Piece, query: Query, tiles: QueryTiles) -> None:
    CHUNK: gl.constexpr = 128 // tiles.left.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, CHUNK], [CHUNK // 2, 64 // CHUNK], [4, 1], [1, 0])
    POINTER: gl.constexpr = gl.pointer_type(tiles.left.dtype)
    left, rope, live = _addresses(batch, piece, query, gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), LAYOUT)
    copy_async(tiles.left.index(0), left.to(POINTER), live)
    copy_async(tiles.right.index(0), (left + HALF).to(POINTER), live)
    copy_async(tiles.rope.index(0), rope.to(POINTER), live)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _split(batch: Batch, piece: Piece, query: Query, tiles: QueryTiles, FIRST: gl.constexpr) -> None:
    """Writes 16-bit rows as sums of FP8 terms, so that they keep their accuracy in an FP8 product.

    A term holds 4 bits of the significand and leaves the rest to the next: two for bfloat16, three for float16.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    left, rope, live = _addresses(batch, piece, query, FIRST + gl.arange(0, BATCH, gl.SliceLayout(1, LAYOUT)), LAYOUT)
    left, right, rope = gl.load(left, live, 0.0), gl.load(left + HALF, live, 0.0), gl.load(rope, live, 0.0)
    largest = gl.maximum(gl.max(gl.maximum(gl.abs(left), gl.abs(right)), 1), gl.max(gl.abs(rope), 1)).to(gl.float32)
    # A power of two scales exactly. This one puts the largest value in [128, 256), near the top of FP8's range.
    factor = (gl.maximum(largest, 1e-20).to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True) * (
        1 / 128
    )
    tiles.factors.slice(FIRST, BATCH).store(factor)
    inverse = (1 / factor)[:, None]
    _store_terms(tiles.left, FIRST, left.to(gl.float32) * inverse)
    _store_terms(tiles.right, FIRST, right.to(gl.float32) * inverse)
    _store_terms(tiles.rope, FIRST, rope.to(gl.float32) * inverse)


@gluon.jit
def _store_terms(terms: gl.shared_memory_descriptor, FIRST: gl.constexpr, scaled: gl.tensor) -> None:
    rest = scaled.to(gl.float16)
    TERMS: gl.constexpr = terms.shape[0]
    for index in gl.static_range(TERMS):
        term = rest.to(gl.float8e4nv)
        terms.index(index).slice(FIRST, BATCH).store(term)
        rest -= term.to(gl.float16)


@gluon.jit
def _addresses(
    batch: Batch, piece: Piece, query: Query, row: gl.tensor, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Of the left half and of the rope part, and which rows exist."""
    latent, rope = query_addresses(query, batch, piece.row + row)
    left = latent + gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))[None, :]
    return left, rope + gl.arange(0, ROPE, gl.SliceLayout(0, LAYOUT))[None, :], (row < piece.rows)[:, None]
