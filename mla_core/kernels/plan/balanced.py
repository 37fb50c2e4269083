"""Deals a step's work to a fixed set of workers, in equal shares, from lengths that stay on the device.

Workers form *teams* whose members take neighbouring row blocks over the same tiles at the same time, so that
one of them reads a tile from memory and the others find it in L2. A team's worth of blocks is a *band*.

All bands are laid end to end on a line, each as its tiles and then a gap that stands for the cost of starting a
piece. Team t takes the t-th equal range of that line. Each program finds the range of one worker by itself.

Under a causal mask, the earlier bands of a long query leave out the tiles that none of their rows sees.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import pieces
from mla_core.kernels.common.pdl import publish
from mla_core.kernels.common.pieces import Mode, Piece, SplitBlock, Worker
from mla_core.kernels.plan.requests import CHUNK, Request, Requests, count_ordered, live_rows, read

MAX_TEAM = tl.constexpr(8)


class PlanConfig(NamedTuple):
    """Fixed for a builder's life, so that any plan of its own suits any `decode` captured with it."""

    workers: int
    block_rows: int
    start_cost: int  # In tiles.
    group_cost: float  # Of a tile for a block that requests share, in tiles for one of them.
    row_cost: float  # Of the partials of a row that shares, likewise.


class Paces(NamedTuple):
    """A worker's time for a tile, where its arithmetic alone takes 1."""

    alone: float
    team_wait: float  # In a team of n, the time is 1 + team_wait / n.


class WorkerRange(NamedTuple):
    """One worker's part of the line."""

    team: tl.tensor
    member: tl.tensor
    team_size: tl.tensor
    length: tl.tensor


class Bands(NamedTuple):
    """A request's bands, or those of a vector of requests."""

    count: tl.tensor
    extent: tl.tensor  # The last one's tiles, and the gap.
    run: tl.tensor  # Going back from the last but one, every so many bands are a tile shorter.


class Cut(NamedTuple):
    """A piece, and where it lies on the line."""

    piece: Piece
    own: WorkerRange
    position: tl.tensor  # Of its band.
    tiles: tl.tensor


def line_records(config: PlanConfig, rows: int, requests: int) -> int:
    """One for each split of a block, and for each block once its band is filled up."""
    return config.workers + rows // config.block_rows + MAX_TEAM.value * requests


@triton.jit(do_not_specialize=Requests._fields)
def plan_balanced(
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
    paces: Paces,
) -> None:
    bounds, ordered = (max_tokens, max_query_len, max_length), count_ordered(query_starts, size, max_offset)
    requests = Requests(kv_lens, query_starts, size, heads, *bounds, rule, origin, max_offset, ordered)
    first, last = deal_line(requests, mode, config, paces, plan, config.workers, read, write_cut)
    pieces.write_worker(plan, tl.program_id(0), Worker(first, last, *live_rows(requests)))
    publish()


@triton.jit
def deal_line(
    requests: tl.tuple,
    mode: Mode,
    config: PlanConfig,
    paces: Paces,
    plan: tl.tensor,
    first_record: tl.tensor,
    read: tl.constexpr,
    write: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes this worker's pieces of a line, and returns where their records begin and end.

    `requests` is any tuple with a `size`. `read` and `write` are as `requests.read` and `write_cut`.
    """
    worker = tl.program_id(0)
    team_size, line, total, longest = _form_teams(requests, mode, config, paces, read)
    teams = config.workers // team_size
    own = WorkerRange(worker // team_size, worker % team_size, team_size, _share(line, teams, total, longest, config))
    begin = own.team * own.length
    end = tl.where(begin < line, tl.minimum(begin + own.length, line), 0)
    index, position, band, bands_before = _seek(requests, mode, config, read, team_size, begin)

    # Neighbouring teams have at most one band in common, so these ranges of records never overlap.
    first = first_record + own.member * (total + teams) + bands_before + own.team
    last = first
    pieces.write_split_block(plan, worker, SplitBlock(0, 0, 0, 0, 0))
    while position < end:
        request = read(requests, mode, index)
        bands = _bands(request, config, team_size)
        while (band < bands.count) & (position < end):
            extent = (_start(bands, band + 1) - _start(bands, band)).to(tl.int32)
            cut = _cut(config, own, index, request, band, position, extent - config.start_cost)
            if (cut.piece.begin < cut.piece.end) & (cut.piece.rows > 0):
                write(requests, config, plan, last, cut)
                last += 1
            band, position = band + 1, position + extent
        index, band = index + 1, band * 0
    return first, last


@triton.jit
def write_cut(requests: tl.tuple, config: PlanConfig, plan: tl.tensor, record: tl.tensor, cut: Cut) -> None:
    pieces.write_piece(plan, record, cut.piece)
    if cut.piece.begin > 0:
        pieces.write_split_block(plan, tl.program_id(0), split_block(cut, config))


@triton.jit
def split_block(cut: Cut, config: PlanConfig) -> SplitBlock:
    """The block that the piece is part of, from the team that opens it to the one that closes it."""
    own = cut.own
    opener = (cut.position // own.length).to(tl.int32)
    closer = ((cut.position + cut.tiles - 1) // own.length).to(tl.int32)
    opened = pieces.partial_of(_first_lane(own, config) + opener, 1, config.block_rows)
    return SplitBlock(cut.piece.row, cut.piece.rows, opened, closer - opener + 1, own.team - opener - 1)


@triton.jit
def _cut(
    config: PlanConfig,
    own: WorkerRange,
    index: tl.tensor,
    request: Request,
    band: tl.tensor,
    position: tl.tensor,
    tiles: tl.tensor,
) -> Cut:
    """This worker's piece of the band at `position`. It may have no rows, or no tiles."""
    offset = own.team * own.length - position
    begin = tl.maximum(offset, 0).to(tl.int32)
    end = tl.minimum(offset + own.length, tiles).to(tl.int32)
    skipped = (band * own.team_size + own.member) * config.block_rows
    row, rows = request.row + skipped, tl.minimum(request.rows - skipped, config.block_rows)
    partial = tl.where(end - begin == tiles, -1, partial_of(own, begin == 0, config))
    piece = Piece(index, row, rows, begin, end, request.length, request.causal_offset, partial)
    return Cut(piece, own, position, tiles)


@triton.jit
def partial_of(own: WorkerRange, opens_block: tl.tensor, config: PlanConfig) -> tl.tensor:
    return pieces.partial_of(_first_lane(own, config) + own.team, opens_block, config.block_rows)


@triton.jit
def _first_lane(own: WorkerRange, config: PlanConfig) -> tl.tensor:
    return own.member * (config.workers // own.team_size)


@triton.jit
def _form_teams(requests: tl.tuple, mode: Mode, config: PlanConfig, paces: Paces, read: tl.constexpr) -> tl.tuple:
    """The team size that finishes first, the length of its line, its number of bands, and the longest one's tiles."""
    sizes = 1 + tl.arange(0, MAX_TEAM)
    lines, counts = tl.zeros(sizes.shape, tl.int64), tl.zeros(sizes.shape, tl.int32)
    longest = tl.zeros([], tl.int32)
    for chunk in range(0, requests.size, CHUNK):
        request = read(requests, mode, chunk + tl.arange(0, CHUNK)[None, :])
        longest = tl.maximum(longest, tl.max(tl.where(request.rows > 0, request.tiles, 0)))
        bands = _bands(request, config, sizes[:, None])
        lines += tl.sum(_start(bands, bands.count), 1)
        counts += tl.sum(bands.count, 1)
    pace = tl.where(sizes == 1, paces.alone, 1.0 + paces.team_wait / sizes)
    teams = tl.full([], config.workers, tl.int32) // sizes
    best = sizes == 1 + tl.argmin(lines.to(tl.float32) * pace / tl.maximum(teams, 1e-9), 0)
    line = tl.sum(tl.where(best, lines, 0)) - config.start_cost  # The last gap starts nothing.
    return tl.sum(tl.where(best, sizes, 0)), line, tl.sum(tl.where(best, counts, 0)), longest


@triton.jit
def _share(line: tl.tensor, teams: tl.tensor, bands: tl.tensor, longest: tl.tensor, config: PlanConfig) -> tl.tensor:
    """A range's length. Equal bands that nearly fit one each stay whole, since merging costs about two starts."""
    equal, extent = tl.cdiv(tl.maximum(line, 1), teams), longest.to(tl.int64) + config.start_cost
    nearly_fit = (
        (extent * bands == line + config.start_cost) & (extent > equal) & (extent <= equal + 2 * config.start_cost)
    )
    return tl.where(nearly_fit & (bands * 2 > teams), extent, equal)


@triton.jit
def _seek(
    requests: tl.tuple, mode: Mode, config: PlanConfig, read: tl.constexpr, team_size: tl.tensor, target: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The band that holds `target`: its request, its place on the line, and its number in the request and overall."""
    index, count = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    position, passed = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for chunk in range(0, requests.size, CHUNK):
        some = _bands(read(requests, mode, chunk + tl.arange(0, CHUNK)), config, team_size)
        cost = _start(some, some.count)
        behind = passed + tl.cumsum(cost) <= target
        index += tl.sum(behind.to(tl.int32))
        position += tl.sum(tl.where(behind, cost, 0))
        count += tl.sum(tl.where(behind, some.count, 0))
        passed += tl.sum(cost)
    bands = _bands(read(requests, mode, index), config, team_size)
    band, beyond = index * 0, bands.count
    while band + 1 < beyond:
        middle = (band + beyond) // 2
        is_behind = position + _start(bands, middle) <= target
        band, beyond = tl.where(is_behind, middle, band), tl.where(is_behind, beyond, middle)
    return index, position + _start(bands, band), band, count + band


@triton.jit
def _bands(request: Request, config: PlanConfig, team_size: tl.tensor) -> Bands:
    rows = team_size * config.block_rows
    run = tl.where(request.stair > 0, tl.cdiv(request.stair, rows), 1 << 30)
    return Bands(tl.cdiv(request.rows, rows), request.tiles + config.start_cost, run)


@triton.jit
def _start(bands: Bands, band: tl.tensor) -> tl.tensor:
    """How far along the line a band is from its request's first."""
    return band.to(tl.int64) * bands.extent - _left_out(bands, bands.count) + _left_out(bands, bands.count - band)


@triton.jit
def _left_out(bands: Bands, last: tl.tensor) -> tl.tensor:
    """The tiles that a request's `last` bands leave out. The very last may have one row, and so counts for none."""
    whole = tl.maximum(last - 1, 0)
    runs = whole // bands.run
    return runs.to(tl.int64) * (2 * whole - (runs + 1) * bands.run.to(tl.int64)) >> 1
