"""A step's requests, as the plan kernels read them from an engine's tensors."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks
from mla_core.kernels.common.pieces import TILE, Mode

CHUNK = tl.constexpr(256)  # Requests read at a time.
ALL, CAUSAL, TREE = map(tl.constexpr, range(3))


class Requests(NamedTuple):
    kv_lens: tl.tensor | None  # None: each has `max_length` keys.
    query_starts: tl.tensor | None  # None: each has one token.
    size: tl.tensor
    heads: tl.tensor
    max_tokens: tl.tensor
    max_query_len: tl.tensor
    max_length: tl.tensor  # What a row of the page table can hold.
    rule: tl.tensor  # Which of the new tokens a token sees: `ALL`, `CAUSAL` or `TREE`.
    origin: tl.tensor  # The global position of this rank's first key.


class Request(NamedTuple):
    """One request, or a vector of them. The fields are as in a `Piece`."""

    row: tl.tensor
    rows: tl.tensor
    length: tl.tensor
    horizon: tl.tensor
    tiles: tl.tensor


@triton.jit
def read(requests: Requests, mode: Mode, index: tl.tensor) -> Request:
    """Requests past the last have no rows. Values are clamped to the bounds that the host was told."""
    if requests.kv_lens is None:
        reach = requests.max_length + index * 0
    else:
        reach = tl.load(requests.kv_lens + index, index < requests.size, 0)
        reach = tl.minimum(tl.maximum(reach, 0), 1 << 30).to(tl.int32) - requests.origin
    length = tl.minimum(masks.held(reach, mode), requests.max_length)
    begin, end = _first_token(requests, index), _first_token(requests, index + 1)
    horizon = reach - tl.where(requests.rule == CAUSAL, end - 1, tl.where(requests.rule == TREE, end - begin, 0))
    rows = tl.minimum(tl.maximum(end - begin, 0), requests.max_query_len) * requests.heads
    return Request(begin * requests.heads, rows, length, horizon, tiles_of(length))


@triton.jit
def tiles_of(length: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, TILE), 1)


@triton.jit
def live_rows(requests: Requests) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows that belong to some request begin and end."""
    return _first_token(requests, 0) * requests.heads, _first_token(requests, requests.size) * requests.heads


@triton.jit
def _first_token(requests: Requests, index: tl.tensor) -> tl.tensor:
    token = tl.minimum(index, requests.size)
    if requests.query_starts is not None:
        token = tl.minimum(tl.maximum(tl.load(requests.query_starts + token), 0), requests.max_tokens).to(tl.int32)
    return token
