"""Finds a piece's keys, in its request's pages or a token's own list of slots, and loads keys of any format."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.formats.layouts import Segment
from mla_core.kernels.common import pieces
from mla_core.kernels.common.numerics import in_range, narrow, widen, widen_exponents, widen_fp4, widen_once
from mla_core.kernels.common.paging import Pool, address, holds_exponents, holds_fp4, locate_key, locate_slot
from mla_core.kernels.common.pieces import INVALID, STRIPE, TILE, Batch, Piece


class Keys(NamedTuple):
    """Where some keys lie in the pool."""

    page: tl.tensor
    token: tl.tensor
    live: tl.tensor  # No other key may be loaded: it may hold NaN, which a zero probability does not cancel.


@triton.jit
def find_keys(batch: Batch, piece: Piece, pool: Pool, start: tl.tensor, key: tl.tensor) -> Keys:
    """The keys at `start + key`, where `key` is a column counting from 0 whose length divides `start`.

    If they share a page, that takes only one look at the table, and `page` is a scalar.
    """
    if batch.mode.sparse:
        slot = tl.load(pieces.pages_of(batch, piece) + start + key, start + key < piece.length, -1)
        live = in_range(slot, batch.capacity)
        page, token = locate_slot(pool, slot.to(tl.uint32))
    elif pool.page_size % key.shape[0] == 0:
        page, token, live = find_in_pages(batch, piece, pool, start)
        token, live = token + key, key < tl.where(live, piece.length - start, 0)
    else:
        page, token, live = find_in_pages(batch, piece, pool, start + key)
    return Keys(page, token, live)


@triton.jit
def find_in_pages(batch: Batch, piece: Piece, pool: Pool, position: tl.tensor) -> Keys:
    live = position < piece.length
    page, token = locate_key(pool, pieces.pages_of(batch, piece), position, live)
    return Keys(page, token, live & in_range(page, batch.capacity))


@triton.jit
def is_valid(batch: Batch, piece: Piece, pool: Pool, lane: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Whether a kernel of `ROWS` rows can answer the piece, and all of its pages are in the pool.

    One look at the piece's part of the table, `lane` entries at a time, keeps this out of the loop over tiles.
    """
    valid = (piece.length != INVALID) & (piece.rows <= ROWS)
    if batch.mode.invariant:
        for tile in range(piece.begin, piece.end, STRIPE):
            begin = pieces.tile_at(batch, piece, tile)
            valid = _in_pool(batch, piece, pool, lane, begin, begin + tl.minimum(piece.end - tile, STRIPE), valid)
    elif not batch.mode.sparse:  # A list may have holes.
        valid = _in_pool(batch, piece, pool, lane, piece.begin, piece.end, valid)
    return valid


@triton.jit
def _in_pool(
    batch: Batch, piece: Piece, pool: Pool, lane: tl.tensor, begin: tl.tensor, end: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """`valid`, unless a page of the tiles from `begin` to `end` is outside the pool."""
    end = tl.cdiv(tl.minimum(end * TILE, piece.length), pool.page_size)
    for first in range(begin * TILE // pool.page_size, end, lane.shape[0]):
        page = tl.load(pieces.pages_of(batch, piece) + first + lane, lane < end - first, 0)
        valid &= tl.min(in_range(page, batch.capacity).to(tl.int32), 0) == 1
    return valid


@triton.jit
def prefetch_keys(pool: Pool, keys: Keys, lane: tl.tensor, LANES: tl.constexpr) -> None:
    """Starts their rows on the way to L2, on an NVIDIA GPU. `lane` counts to `LANES`, on another axis than the keys."""
    LINE: tl.constexpr = 8 * pool.latent.chunk
    ROW: tl.constexpr = pool.latent.token_stride
    for first in tl.static_range(0, ROW + LINE - pool.latent.chunk, LANES * LINE):  # A row may begin inside a line.
        line = address(pool, pool.latent, keys.page, keys.token, tl.minimum(first + lane * LINE, ROW - 1))
        tl.inline_asm_elementwise(
            "{ .reg .pred live; setp.ne.s32 live, $2, 0; @live prefetch.global.L2 [$1]; }", "=r,l,r",
            [line.to(tl.int64), keys.live.to(tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def load_keys(
    pool: Pool, segment: Segment, page: tl.tensor, token: tl.tensor, live: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """`[keys, segment.width]` values in `dtype`, which `pool.scale` makes real. A key that is not `live` is 0.

    `token` and `live` are columns, and `page` is a column or one page for all.
    """
    if pool.scales.width == 0:
        element, _ = elements_of(segment, live)
        values = widen_once(tl.load(address(pool, segment, page, token, element), live, 0), dtype)
    else:
        values = load_segment(pool, segment, page, token, live)
    if pool.scales.width > 0 and segment.start == pool.latent.start:
        scales = transposed(load_segment(pool, pool.scales, page, token, live), pool.scaling.turns)
        groups = by_scale(pool, values).to(scales.dtype) * scales[:, :, None]
        if pool.tail.width > 0:
            tl.static_assert(pool.tail.width == groups.shape[2], "a tail takes the place of one group")
            tail = load_segment(pool, pool.tail, page, token, live).to(tl.float32)
            is_tail = tl.arange(0, pool.scales.width)[None, :, None] == pool.scales.width - 1
            groups = tl.where(is_tail, tail[:, None, :], groups)
        values = groups.reshape(values.shape)
    return narrow(values, dtype)


@triton.jit
def load_segment(pool: Pool, segment: Segment, page: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Its columns, unscaled, in a type that holds them exactly. Those for which it has no elements are 0."""
    element, held = elements_of(segment, live)
    stored = tl.load(address(pool, segment, page, token, element), held, 0)
    if holds_fp4(segment.element):
        values = widen_fp4(stored)
    elif holds_exponents(segment.element):
        values = widen_exponents(stored)
    else:
        values = widen(stored)
    return values


@triton.jit
def elements_of(segment: Segment, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row that counts a token's elements, up to a power of two, and the mask of those that the `live` tokens have."""
    element = tl.arange(0, triton.next_power_of_2(segment.elements))[None, :]
    if element.shape[1] > segment.elements:
        live = live & (element < segment.elements)
    return element, live


@triton.jit
def transposed(scales: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """Each row is `RUNS` runs, which here take turns."""
    if RUNS > 1 and scales.shape[1] > RUNS:
        scales = scales.reshape(scales.shape[0], RUNS, scales.shape[1] // RUNS).permute(0, 2, 1).reshape(scales.shape)
    return scales


@triton.jit
def load_group(pool: Pool, keys: Keys, GROUP: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The latents that share a scale, in `dtype` and unscaled, and a column of their scales."""
    WIDTH: tl.constexpr = pool.latent.width // pool.scales.width
    column = GROUP * WIDTH + tl.arange(0, WIDTH)[None, :]
    stored = tl.load(address(pool, pool.latent, keys.page, keys.token, column), keys.live, 0)
    return widen_once(stored, dtype), tl.load(address(pool, pool.scales, keys.page, keys.token, GROUP), keys.live, 0)


@triton.jit
def by_scale(pool: Pool, latents: tl.tensor) -> tl.tensor:
    """Latents as `[keys, scales, the values that share one]`."""
    return latents.reshape(latents.shape[0], pool.scales.width, pool.latent.width // pool.scales.width)
