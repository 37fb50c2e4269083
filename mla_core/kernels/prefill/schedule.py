"""How a prefill is cut into tiles of one head's query tokens, and in which order they run.

Tiles of queries and of keys are counted back from the end of their request. The causal diagonal then always
falls on a tile's corner, and the tile that is not full is the first, which has the least to do.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks, softmax
from mla_core.kernels.common.numerics import LN_2
from mla_core.kernels.common.softmax import Softmax


class Batch(NamedTuple):
    """The extents of a prefill. Tokens past the last request count as one more request, which has no keys."""

    query_starts: tl.tensor
    key_starts: tl.tensor
    requests: tl.tensor
    tokens: tl.tensor
    heads: tl.tensor
    causal: tl.tensor  # 1 or 0
    cached_keys: tl.tensor  # How many keys and values, over all heads, the L2 cache can keep.


VARYING = list(Batch._fields)
"""Kernels take these one by one and unspecialised, so that no batch makes them compile again."""


class Tile(NamedTuple):
    head: tl.tensor
    query_start: tl.tensor  # The request's first query token.
    first_row: tl.tensor  # Counted from `query_start`. Negative rows do not exist.
    key_start: tl.tensor  # The request's first key.
    keys: tl.tensor  # How many keys the tile's last row sees.


def tile_count(batch: Batch, rows: int) -> int:
    """The number of tickets. It needs no lengths, at the price of at most one idle ticket per request and head."""
    return (batch.tokens // rows + batch.requests + 1) * batch.heads


@triton.jit
def find_tile(batch: Batch, ticket: tl.tensor, ROWS: tl.constexpr) -> Tile:
    """The tile that a ticket stands for; an idle ticket gets one with no rows.

    Tickets go by request, then by groups of heads whose keys fit the L2 cache together, then from the longest
    tile to the shortest, so that the last to start are quickly done.
    """
    request, beyond = 0, batch.requests + 1
    while request + 1 < beyond:
        middle = (request + beyond) // 2
        if (tl.load(batch.query_starts + middle).to(tl.int32) // ROWS + middle) * batch.heads <= ticket:
            request = middle
        else:
            beyond = middle
    real = request < batch.requests
    query_start = tl.load(batch.query_starts + request).to(tl.int32)
    query_end = tl.load(batch.query_starts + request + 1, real, batch.tokens).to(tl.int32)
    key_start = tl.load(batch.key_starts + request).to(tl.int32)
    keys = tl.load(batch.key_starts + request + 1, real, key_start).to(tl.int32) - key_start

    tiles = query_end // ROWS - query_start // ROWS + 1
    index = ticket - (query_start // ROWS + request) * batch.heads
    group = tl.minimum(tl.maximum(batch.cached_keys // tl.maximum(keys, 1), 1), batch.heads)
    first_head = index // (group * tiles) * group
    index -= first_head * tiles
    group = tl.minimum(group, batch.heads - first_head)
    later_rows = index // group * ROWS
    first_row = query_end - query_start - later_rows - ROWS
    keys = tl.maximum(keys - later_rows * batch.causal, 0)
    return Tile(first_head + index % group, query_start, first_row, key_start, keys)


@triton.jit
def first_key(tile: Tile, KEYS: tl.constexpr) -> tl.tensor:
    """Where the first step starts: at or before key 0. Even a tile with no keys takes one step."""
    return tile.keys - tl.maximum(tl.cdiv(tile.keys, KEYS), 1) * KEYS


@triton.jit
def diagonal(batch: Batch, tile: Tile, ROWS: tl.constexpr) -> tl.tensor:
    """Every row sees the keys before this one."""
    return tile.keys - ROWS * batch.causal


@triton.jit
def visible_keys(batch: Batch, tile: Tile, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return masks.visible_keys(tile.keys, diagonal(batch, tile, ROWS) + 1, row)


@triton.jit
def store_lse(lse: tl.tensor, batch: Batch, tile: Tile, row: tl.tensor, state: Softmax) -> None:
    row += tile.first_row
    token = (tile.query_start + row).to(tl.int64)
    tl.store(lse + token * batch.heads + tile.head, softmax.log2_sum(state) * LN_2, row >= 0)
