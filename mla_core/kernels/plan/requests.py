"""A step's requests, as the plan kernels read them from an engine's tensors."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks
from mla_core.kernels.common.masks import as_mask
from mla_core.kernels.common.numerics import in_range
from mla_core.kernels.common.pieces import INVALID, TILE, Mode
from mla_core.runtime import checks

CHUNK = tl.constexpr(256)  # Requests read at a time.
MAX_LENGTH = tl.constexpr(checks.MAX_LENGTH)
ALL, CAUSAL, TREE = map(tl.constexpr, range(3))


class Requests(NamedTuple):
    """An engine's lengths and offsets, and the bounds that they must keep."""

    kv_lens: tl.tensor
    query_starts: tl.tensor
    size: tl.tensor
    heads: tl.tensor
    max_tokens: tl.tensor  # What the plan can hold.
    max_query_len: tl.tensor
    max_length: tl.tensor  # What a row of the page table can hold.
    rule: tl.tensor  # Which of the new tokens a token sees: `ALL`, `CAUSAL` or `TREE`.
    origin: tl.tensor  # The global position of this rank's first key.
    max_offset: tl.tensor  # `max_tokens`, or less if a tree's mask is shorter.
    # The kernel adds this: see `count_ordered`. The request after those is invalid, and takes all later rows.
    ordered: tl.tensor | None = None


class Request(NamedTuple):
    """One request, or a vector of them. The fields are as in a `Piece`."""

    row: tl.tensor
    rows: tl.tensor
    length: tl.tensor
    causal_offset: tl.tensor
    tiles: tl.tensor
    stair: tl.tensor  # Under a causal mask, rows see a tile fewer for each so many that follow them. Else 0.


@triton.jit
def count_ordered(starts: tl.tensor, size: tl.tensor, most: tl.tensor) -> tl.tensor:
    """How many of `size` requests come before the first whose offsets decrease, or leave the range from 0 to `most`."""
    ordered = size
    for chunk in range(0, size, CHUNK):
        index = chunk + tl.arange(0, CHUNK)
        begin, end = tl.load(starts + index, index < size, 0), tl.load(starts + index + 1, index < size, 0)
        ordered = tl.minimum(ordered, tl.min(tl.where((begin >= 0) & (begin <= end) & (end <= most), size, index)))
    return ordered


@triton.jit
def first_token(starts: tl.tensor, index: tl.tensor, ordered: tl.tensor, most: tl.tensor) -> tl.tensor:
    """`starts[index]`, made safe to use: the request after the `ordered` ones runs from their end to `most`."""
    is_sound = as_mask((index <= ordered) & (ordered > 0))
    return tl.where(is_sound, tl.load(starts + index, is_sound, 0), tl.where(index == 0, 0, most)).to(tl.int32)


@triton.jit
def read(requests: Requests, mode: Mode, index: tl.tensor) -> Request:
    """Requests past the last have no rows. One that breaks a bound keeps its rows, and gets the length `INVALID`."""
    kv_len = tl.load(requests.kv_lens + index, index < requests.size, 0)
    valid = in_range(kv_len, MAX_LENGTH + 1) & (index < requests.ordered)
    reach = tl.where(valid, kv_len, 0).to(tl.int32) - requests.origin
    length, begin, end = masks.held(reach, mode), _first_token(requests, index), _first_token(requests, index + 1)
    length = tl.where(
        valid & (length <= requests.max_length) & (end - begin <= requests.max_query_len), length, INVALID
    )
    offset = reach - tl.where(requests.rule == CAUSAL, end - 1, tl.where(requests.rule == TREE, end - begin, 0))
    stair: tl.tensor = 0
    if mode.world == 1:
        is_stepped = (requests.rule == CAUSAL) & (end - begin > TILE) & (end - begin <= length)
        stair = tl.where(is_stepped, requests.heads * TILE, 0)
    return Request(begin * requests.heads, (end - begin) * requests.heads, length, offset, tiles_of(length), stair)


@triton.jit
def tiles_of(length: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, TILE), 1)


@triton.jit
def live_rows(requests: Requests) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows that belong to some request begin and end."""
    return _first_token(requests, 0) * requests.heads, _first_token(requests, requests.size) * requests.heads


@triton.jit
def _first_token(requests: Requests, index: tl.tensor) -> tl.tensor:
    return first_token(requests.query_starts, tl.minimum(index, requests.size), requests.ordered, requests.max_tokens)
