"""How a prefill is cut into tiles of one head's query tokens, and in which order they run.

Tiles of queries and of keys are counted back from the end of their request. The causal diagonal then always
falls on a tile's corner, and the tile that is not full is the first, which has the least to do.

Where the tiles are too few for the GPU, each one's keys are cut into *splits*, also from the end. To the kernels'
output, the splits are more heads.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks, softmax
from mla_core.kernels.common.numerics import LN_2
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.pieces import INVALID, read_record, write_record
from mla_core.kernels.common.softmax import Softmax
from mla_core.kernels.plan.requests import CHUNK, count_ordered, first_token

HEADER = tl.constexpr(2)  # Of a schedule: how many tickets there are, and a counter for drawing them.


class PrefillBatch(NamedTuple):
    """What changes from call to call. Kernels take these one by one and unspecialised, and so compile once."""

    records: tl.tensor  # The schedule, in int32: the header, then each `Run`.
    runs: tl.tensor
    heads: tl.tensor
    splits: tl.tensor
    causal: tl.tensor  # 1 or 0
    cached_keys: tl.tensor  # How many keys and values, over all heads, the L2 cache can keep.


class Run(NamedTuple):
    """A run of query tokens with its keys: each request, then the tokens after the last and those before the first."""

    first_tile: tl.tensor  # How many tiles of one head the earlier runs have.
    query_start: tl.tensor
    queries: tl.tensor
    key_start: tl.tensor  # `INVALID` if an offset is out of range. The run then has no keys, and is NaN.
    keys: tl.tensor


class QueryTile(NamedTuple):
    """A program's unit of work: some of a run's tokens, for one head and one split."""

    head: tl.tensor
    query_start: tl.tensor  # The run's first query token.
    first_row: tl.tensor  # Counted from `query_start`. Negative rows do not exist.
    key_start: tl.tensor
    keys: tl.tensor  # How many keys the tile's last row sees.
    split: tl.tensor  # Only split 0 has the diagonal.


RUN_FIELDS = tl.constexpr(len(Run._fields))


def schedule_size(requests: int) -> int:
    return HEADER.value + RUN_FIELDS.value * (requests + 2)


def most_tickets(requests: int, tokens: int, heads: int, rows: int) -> int:
    """A bound that needs no lengths. Each split counts as a head, as in `plan_tiles`."""
    return (tokens // rows + min(requests + 2, tokens)) * heads


@triton.jit(do_not_specialize=["query_starts", "key_starts", "requests", "tokens", "total_keys", "heads"])
def plan_tiles(
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    total_keys: tl.tensor,
    heads: tl.tensor,
    schedule: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program writes the schedule. No other kernel reads the caller's offsets, so none can be led astray."""
    admit_next_kernel()
    await_previous_kernel()
    ordered, tiles = count_ordered(query_starts, requests, tokens), 0
    for chunk in range(0, requests + 2, CHUNK):
        run = chunk + tl.arange(0, CHUNK)
        is_request, is_lead = run < requests, run == requests + 1
        begin = first_token(query_starts, tl.minimum(run, requests), ordered, tokens)
        end = first_token(query_starts, tl.where(is_request, run + 1, 0), ordered, tokens)
        begin, end = tl.where(is_lead, 0, begin), tl.where(run == requests, tokens, end)
        key_start, key_end = tl.load(key_starts + run, is_request, 0), tl.load(key_starts + run + 1, is_request, 0)
        valid = ~is_request | (run < ordered) & (key_start >= 0) & (key_start <= key_end) & (key_end <= total_keys)
        own = tl.where(run < requests + 2, tl.cdiv(end - begin, ROWS), 0)
        keys = tl.where(valid, key_start, INVALID), tl.where(valid, key_end - key_start, 0)
        fields = Run(tiles + tl.cumsum(own) - own, begin, end - begin, *keys)
        write_record(schedule + HEADER + run * RUN_FIELDS, fields, run < requests + 2)
        tiles += tl.sum(own)
    write_record(schedule, (tiles * heads, 0), None)


@triton.jit
def count_tickets(batch: PrefillBatch) -> tl.tensor:
    return tl.load(batch.records)


@triton.jit
def draw_ticket(batch: PrefillBatch) -> tl.tensor:
    """For a persistent program, whose first ticket is its own number."""
    return tl.num_programs(0) + tl.atomic_add(batch.records + 1, 1, sem="relaxed")


@triton.jit
def find_tile(batch: PrefillBatch, ticket: tl.tensor, ROWS: tl.constexpr) -> QueryTile:
    """The tile that a ticket stands for.

    Tickets go by run, then by groups of heads whose keys fit the L2 cache together, then from the longest
    tile to the shortest, so that the last to start are quickly done.
    """
    runs, found, beyond = batch.records + HEADER, 0, batch.runs
    ticket, split = ticket // batch.splits, ticket % batch.splits
    while found + 1 < beyond:
        middle = (found + beyond) // 2
        if tl.load(runs + middle * RUN_FIELDS) * batch.heads <= ticket:
            found = middle
        else:
            beyond = middle
    run = Run(*read_record(runs + found * RUN_FIELDS, RUN_FIELDS))

    tiles, index = tl.cdiv(run.queries, ROWS), ticket - run.first_tile * batch.heads
    group = tl.minimum(tl.maximum(batch.cached_keys // tl.maximum(run.keys, 1), 1), batch.heads)
    first_head = index // (group * tiles) * group
    index -= first_head * tiles
    group = tl.minimum(group, batch.heads - first_head)
    later_rows = index // group * ROWS
    keys = tl.maximum(run.keys - later_rows * batch.causal, 0)
    width = tl.cdiv(keys, batch.splits * ROWS) * ROWS
    end = tl.maximum(keys - split * width, 0)
    begin, rows = tl.maximum(end - width, 0), (run.query_start, run.queries - later_rows - ROWS)
    return QueryTile(first_head + index % group, *rows, run.key_start + begin, end - begin, split)


@triton.jit
def first_key(tile: QueryTile, KEYS: tl.constexpr) -> tl.tensor:
    """Where the first step starts: at or before key 0. Even a tile with no keys takes one step."""
    return tile.keys - tl.maximum(tl.cdiv(tile.keys, KEYS), 1) * KEYS


@triton.jit
def diagonal(batch: PrefillBatch, tile: QueryTile, ROWS: tl.constexpr) -> tl.tensor:
    """Every row sees the keys before this one."""
    return tile.keys - tl.where(tile.split == 0, ROWS * batch.causal, 0)


@triton.jit
def out_head(batch: PrefillBatch, tile: QueryTile) -> tl.tensor:
    return tile.split * batch.heads + tile.head


@triton.jit
def visible_keys(batch: PrefillBatch, tile: QueryTile, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return masks.visible_keys(tile.keys, diagonal(batch, tile, ROWS) + 1, row)


@triton.jit
def store_lse(lse: tl.tensor, batch: PrefillBatch, tile: QueryTile, row: tl.tensor, state: Softmax) -> None:
    row += tile.first_row
    token = (tile.query_start + row).to(tl.int64)
    tl.store(
        lse + token * (batch.splits * batch.heads) + out_head(batch, tile), softmax.log2_sum(state) * LN_2, row >= 0
    )
