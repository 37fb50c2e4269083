"""Finds a piece's keys, in its request's pages or a token's own list of slots, and loads keys of any format."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.formats.layouts import Segment
from mla_core.kernels.common import pieces
from mla_core.kernels.common.numerics import in_range, narrow, widen
from mla_core.kernels.common.paging import Pool, address, locate_key, locate_slot
from mla_core.kernels.common.pieces import INVALID, TILE, Batch, Piece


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
    if not batch.mode.sparse:  # A list may have holes.
        end = tl.cdiv(tl.minimum(piece.end * TILE, piece.length), pool.page_size)
        for first in range(piece.begin * TILE // pool.page_size, end, lane.shape[0]):
            page = tl.load(pieces.pages_of(batch, piece) + first + lane, lane < end - first, 0)
            valid &= tl.min(in_range(page, batch.capacity).to(tl.int32), 0) == 1
    return valid


@triton.jit
def load_keys(
    pool: Pool, segment: Segment, page: tl.tensor, token: tl.tensor, live: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """`[keys, segment.width]` values in `dtype`, which `pool.scale` makes real. A key that is not `live` is 0.

    `token` and `live` are columns, and `page` is a column or one page for all.
    """
    stored = tl.load(address(pool, segment, page, token, tl.arange(0, segment.width)[None, :]), live, 0)
    values = widen(stored)
    if pool.scales.width > 0 and segment.start == pool.latent.start:
        scales = tl.load(address(pool, pool.scales, page, token, tl.arange(0, pool.scales.width)[None, :]), live, 0)
        values = (by_scale(pool, values).to(tl.float32) * scales[:, :, None]).reshape(stored.shape)
    return narrow(values, dtype)


@triton.jit
def load_group(pool: Pool, keys: Keys, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The latents that share a scale, in float16 and unscaled, and a column of their scales."""
    WIDTH: tl.constexpr = pool.latent.width // pool.scales.width
    column = GROUP * WIDTH + tl.arange(0, WIDTH)[None, :]
    stored = tl.load(address(pool, pool.latent, keys.page, keys.token, column), keys.live, 0)
    return widen(stored), tl.load(address(pool, pool.scales, keys.page, keys.token, GROUP), keys.live, 0)


@triton.jit
def by_scale(pool: Pool, latents: tl.tensor) -> tl.tensor:
    """Latents as `[keys, scales, the values that share one]`."""
    return latents.reshape(latents.shape[0], pool.scales.width, pool.latent.width // pool.scales.width)
