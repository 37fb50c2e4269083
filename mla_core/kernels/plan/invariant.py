"""The batch-invariant plan: every request is split at the same key positions, whatever its length and its neighbours.

The tiles between two such positions are a *fixed split*. Each one of each block is a piece and leaves a partial,
so a row is summed in the same order in any batch. Splits in which it sees no key add exact zeros.

Partials need room for each row, so a step's tokens go in *waves*, each with a plan and launches of its own. A wave's
pieces go round the workers, the widest first. A request's blocks are dealt side by side, and share its tiles in L2.
"""

from __future__ import annotations

import bisect
import itertools
from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks, pieces
from mla_core.kernels.common.pdl import publish
from mla_core.kernels.common.pieces import RECORD, SPLIT_RECORD, STRIPE, STRIPED, TILE, FixedSplit, Mode, Piece, Worker
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.requests import CHUNK, TREE, Request, Requests, count_ordered, live_rows, read, tiles_of

# So many splits of so many tiles: up to 3k keys, 33k and 153k. Narrow splits spread one request over the GPU, and wide
# ones spare a large batch partials. Beyond that the last level begins again, so its splits grow alike.
COUNTS = tl.constexpr((8, 40, STRIPED.value))
WIDTHS = tl.constexpr((6, 12, STRIPE.value))
LEVELS, MAX_SPLITS = tl.constexpr(len(COUNTS.value)), tl.constexpr(sum(COUNTS.value))
_ENDS = list(itertools.accumulate(w for n, w in zip(COUNTS.value, WIDTHS.value, strict=True) for _ in range(n)))


class Waves(NamedTuple):
    split_counts: tl.tensor  # For each token, how many partials its rows leave.
    tokens: tl.tensor  # The last three are for each wave.
    records: tl.tensor
    blocks: tl.tensor


def splits_within(length: int) -> int:
    """How many splits a request of up to `length` keys can have."""
    return 1 + bisect.bisect_left(_ENDS[:-1], length / TILE.value)


@triton.jit(do_not_specialize=Requests._fields + Waves._fields)
def plan_invariant(
    kv_lens: tl.tensor,
    query_starts: tl.tensor,
    size: tl.tensor,
    heads: tl.tensor,
    max_tokens: tl.tensor,
    max_query_len: tl.tensor,
    max_length: tl.tensor,
    rule: tl.tensor,
    origin: tl.tensor,
    max_offset: tl.tensor,
    mode: Mode,
    plan: tl.tensor,
    config: PlanConfig,
    split_counts: tl.tensor,
    tokens: tl.tensor,
    records: tl.tensor,
    blocks: tl.tensor,
) -> None:
    """The grid is waves by splits. Each program deals one split of all of its wave's blocks."""
    bounds, ordered = (max_tokens, max_query_len, max_length), count_ordered(query_starts, size, max_offset)
    requests = Requests(kv_lens, query_starts, size, heads, *bounds, rule, origin, max_offset, ordered)
    waves, split = Waves(split_counts, tokens, records, blocks), tl.program_id(1)
    plan += tl.program_id(0).to(tl.int64) * records * RECORD
    dealt, here, total = _count_splits(requests, mode, config, waves)
    rounds, first = tl.cdiv(total, config.workers), (config.workers + blocks) * (RECORD // SPLIT_RECORD)
    if split == 0:
        _write_workers(plan, requests, config, first, total)

    listed = tl.zeros([], tl.int32) + config.workers
    for chunk in range(0, tl.where(here > 0, size, 0), CHUNK):
        index = chunk + tl.arange(0, CHUNK)
        request = _read_wave(requests, mode, waves, index)
        count = tl.cdiv(request.rows, config.block_rows)
        record, reached = listed + tl.cumsum(count) - count, tl.where(request.tiles > _first_tile(split), count, 0)
        piece = dealt + tl.cumsum(reached) - reached
        for block in range(tl.max(reached)):
            row = request.row + block * config.block_rows
            if split == 0:
                rows = tl.minimum(request.row + request.rows - row, config.block_rows)
                whole = Piece(index, row, rows, 0, request.tiles, request.length, request.causal_offset, -1)
                pieces.write_piece(plan, record + block, whole, block < count)
            round_, place = (piece + block) // config.workers, (piece + block) % config.workers
            end, partial = _end(split, request.tiles), (split - tl.program_id(0)) * tokens * heads + row
            target = first + _worker(place, round_, config) * rounds + round_
            pieces.write_fixed_split(
                plan, target, FixedSplit(record + block, _first_tile(split), end, partial), block < reached
            )
        if split == 0:
            for token in range(tl.max(request.rows) // heads):
                tl.store(
                    split_counts + request.row // heads + token, _splits(request.tiles), token * heads < request.rows
                )
        listed, dealt = listed + tl.sum(count), dealt + tl.sum(reached)
    publish()


@triton.jit
def _count_splits(
    requests: Requests, mode: Mode, config: PlanConfig, waves: Waves
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How many of the wave's pieces are dealt before this program's, how many by it, and how many in all."""
    before, here, total = tl.zeros([CHUNK], tl.int32), tl.zeros([CHUNK], tl.int32), tl.zeros([CHUNK], tl.int32)
    is_live = tl.program_id(0) * waves.tokens * requests.heads < live_rows(requests)[1]
    for chunk in range(0, tl.where(is_live, requests.size, 0), CHUNK):
        request = _read_wave(requests, mode, waves, chunk + tl.arange(0, CHUNK))
        blocks, splits = tl.cdiv(request.rows, config.block_rows), _splits(request.tiles)
        before += blocks * tl.maximum(splits - 1 - tl.program_id(1), 0)
        here += tl.where(splits > tl.program_id(1), blocks, 0)
        total += blocks * splits
    return tl.sum(before), tl.sum(here), tl.sum(total)


@triton.jit
def _write_workers(plan: tl.tensor, requests: Requests, config: PlanConfig, first: tl.tensor, total: tl.tensor) -> None:
    full_rounds, live = total // config.workers, live_rows(requests)
    for chunk in range(0, config.workers, CHUNK):
        worker = chunk + tl.arange(0, CHUNK)
        own = first + worker * tl.cdiv(total, config.workers)
        count = full_rounds + (_worker(worker, full_rounds, config) < total % config.workers).to(tl.int32)
        pieces.write_worker(plan, worker, Worker(own, own + count, *live), worker < config.workers)


@triton.jit
def _worker(place: tl.tensor, round_: tl.tensor, config: PlanConfig) -> tl.tensor:
    """Every other round goes backwards, or the first worker would get the widest split of each. Its own inverse."""
    return tl.where(round_ % 2 == 0, place, -place + (config.workers - 1))


@triton.jit
def _read_wave(requests: Requests, mode: Mode, waves: Waves, index: tl.tensor) -> Request:
    """The requests' rows in this program's wave, and the tiles that any of them sees."""
    request, wave_rows = read(requests, mode, index), waves.tokens * requests.heads
    row = tl.maximum(request.row, tl.program_id(0) * wave_rows)
    end = tl.minimum(request.row + request.rows, (tl.program_id(0) + 1) * wave_rows)
    seen = masks.visible_here(request.length, request.causal_offset, end // requests.heads - 1, mode)
    tiles = tl.where(requests.rule == TREE, request.tiles, tiles_of(seen))
    return Request(row, tl.maximum(end - row, 0), request.length, request.causal_offset, tiles, 0)


@triton.jit
def _first_tile(split: tl.tensor) -> tl.tensor:
    """The first tile of a split."""
    tile = split * 0
    for level in tl.static_range(LEVELS):
        tile += tl.minimum(tl.maximum(split, 0), COUNTS[level]) * WIDTHS[level]
        split -= COUNTS[level]
    return tile


@triton.jit
def _end(split: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Where a split of a request's `tiles` ends, if its stripes are counted as one run."""
    first = _first_tile(split)
    laps = tl.where(split >= MAX_SPLITS - STRIPED, (tiles - first) // (STRIPED * STRIPE), 0)
    return tl.minimum(_first_tile(split + 1), tiles - laps * (STRIPED * STRIPE)) + laps * STRIPE


@triton.jit
def _splits(tiles: tl.tensor) -> tl.tensor:
    """How many splits cover `tiles`."""
    splits = tiles * 0
    for level in tl.static_range(LEVELS):
        splits += tl.minimum(tl.cdiv(tl.maximum(tiles, 0), WIDTHS[level]), COUNTS[level])
        tiles -= COUNTS[level] * WIDTHS[level]
    return splits
