"""Deals a step's work to a fixed set of workers, in equal shares, from lengths that stay on the device.

Workers form *teams* whose members take neighbouring row blocks over the same tiles at the same time, so that
one of them reads a tile from memory and the others find it in L2. A team's worth of blocks is a *band*.

All bands are laid end to end on a line, each as its tiles and then a gap that stands for the cost of starting a
piece. Team t takes the t-th equal range of that line. Each program finds the range of one worker by itself.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import pieces
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel, publish
from mla_core.kernels.common.pieces import Mode, Piece, SplitBlock, Worker
from mla_core.kernels.plan.requests import CHUNK, Request, Requests, count_ordered, live_rows, read

MAX_TEAM = tl.constexpr(4)


class PlanConfig(NamedTuple):
    """Fixed for a builder's life, so that any plan of its own suits any `decode` captured with it."""

    workers: int
    block_rows: int
    start_cost: int  # In tiles.


class WorkerRange(NamedTuple):
    """One worker's part of the line."""

    team: tl.tensor
    member: tl.tensor
    team_size: tl.tensor
    length: tl.tensor


class Cut(NamedTuple):
    """A piece, and where it lies on the line."""

    piece: Piece
    own: WorkerRange
    position: tl.tensor  # Of its band.
    tiles: tl.tensor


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
) -> None:
    if query_starts is None:  # Lists are planned at every layer, so the launches on either side are worth hiding.
        admit_next_kernel()
        await_previous_kernel()
    bounds, ordered = (max_tokens, max_query_len, max_length), count_ordered(query_starts, size, max_offset)
    requests = Requests(kv_lens, query_starts, size, heads, *bounds, rule, origin, max_offset, ordered)
    first, last = deal_line(requests, mode, config, plan, config.workers, read, write_cut)
    pieces.write_worker(plan, tl.program_id(0), Worker(first, last, *live_rows(requests)))
    publish()


@triton.jit
def deal_line(
    requests: tl.tuple,
    mode: Mode,
    config: PlanConfig,
    plan: tl.tensor,
    first_record: tl.tensor,
    read: tl.constexpr,
    write: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes this worker's pieces of a line, and returns where their records begin and end.

    `requests` is any tuple with a `size`. `read` and `write` are as `requests.read` and `write_cut`.
    """
    worker = tl.program_id(0)
    team_size, line, bands, longest = _form_teams(requests, mode, config, read)
    teams = config.workers // team_size
    own = WorkerRange(worker // team_size, worker % team_size, team_size, _share(line, teams, bands, longest, config))
    begin = own.team * own.length
    end = tl.where(begin < line, tl.minimum(begin + own.length, line), 0)
    index, position, bands_before = _seek(requests, mode, config, read, team_size, begin)

    # Neighbouring teams have at most one band in common, so these ranges of records never overlap.
    first = first_record + own.member * (bands + teams) + bands_before + own.team
    last = first
    pieces.write_split_block(plan, worker, SplitBlock(0, 0, 0, 0, 0))
    while position < end:
        request = read(requests, mode, index)
        extent = request.tiles + config.start_cost
        count = _bands(request, config, team_size)
        reached = tl.minimum(tl.cdiv(end - position, extent), count).to(tl.int32)
        for band in range((tl.maximum(begin - position, 0) // extent).to(tl.int32), reached):
            cut = _cut(config, own, index, request, band, position + band * extent.to(tl.int64))
            if (cut.piece.begin < cut.piece.end) & (cut.piece.rows > 0):
                write(requests, config, plan, last, cut)
                last += 1
        position += count * extent.to(tl.int64)
        index += 1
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
    config: PlanConfig, own: WorkerRange, index: tl.tensor, request: Request, band: tl.tensor, position: tl.tensor
) -> Cut:
    """This worker's piece of the band at `position`. It may have no rows, or no tiles."""
    offset = own.team * own.length - position
    begin = tl.maximum(offset, 0).to(tl.int32)
    end = tl.minimum(offset + own.length, request.tiles).to(tl.int32)
    skipped = (band * own.team_size + own.member) * config.block_rows
    row, rows = request.row + skipped, tl.minimum(request.rows - skipped, config.block_rows)
    partial = pieces.partial_of(_first_lane(own, config) + own.team, begin == 0, config.block_rows)
    partial = tl.where(end - begin == request.tiles, -1, partial)
    piece = Piece(index, row, rows, begin, end, request.length, request.causal_offset, partial)
    return Cut(piece, own, position, request.tiles)


@triton.jit
def _first_lane(own: WorkerRange, config: PlanConfig) -> tl.tensor:
    return own.member * (config.workers // own.team_size)


@triton.jit
def _form_teams(requests: tl.tuple, mode: Mode, config: PlanConfig, read: tl.constexpr) -> tl.tuple:
    """The team size that finishes first, the length of its line, its number of bands, and the longest one's tiles."""
    sizes = 1 + tl.arange(0, MAX_TEAM)
    lines, bands = tl.zeros([MAX_TEAM], tl.int64), tl.zeros([MAX_TEAM], tl.int32)
    longest = tl.zeros([], tl.int32)
    for chunk in range(0, requests.size, CHUNK):
        request = read(requests, mode, chunk + tl.arange(0, CHUNK)[None, :])
        longest = tl.maximum(longest, tl.max(tl.where(request.rows > 0, request.tiles, 0)))
        count = _bands(request, config, sizes[:, None])
        lines += tl.sum(count.to(tl.int64) * (request.tiles + config.start_cost), 1)
        bands += tl.sum(count, 1)
    # A lone worker waits for memory, a pair almost never does, and beyond that fewer reads only break ties.
    pace = tl.where(sizes == 1, 1.5, 1.0 + 0.1 / sizes)
    teams = tl.full([], config.workers, tl.int32) // sizes
    best = sizes == 1 + tl.argmin(lines.to(tl.float32) * pace / tl.maximum(teams, 1e-9), 0)
    line = tl.sum(tl.where(best, lines, 0)) - config.start_cost  # The last gap starts nothing.
    return tl.sum(tl.where(best, sizes, 0)), line, tl.sum(tl.where(best, bands, 0)), longest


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
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request that holds `target`, where on the line it begins, and how many bands end by `target`."""
    index, bands = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    position, passed = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for chunk in range(0, requests.size, CHUNK):
        request = read(requests, mode, chunk + tl.arange(0, CHUNK))
        count = _bands(request, config, team_size)
        cost = count.to(tl.int64) * (request.tiles + config.start_cost)
        behind = passed + tl.cumsum(cost) <= target
        index += tl.sum(behind.to(tl.int32))
        position += tl.sum(tl.where(behind, cost, 0))
        bands += tl.sum(tl.where(behind, count, 0))
        passed += tl.sum(cost)
    extent = read(requests, mode, index).tiles + config.start_cost
    return index, position, bands + ((target - position) // extent).to(tl.int32)


@triton.jit
def _bands(request: Request, config: PlanConfig, team_size: tl.tensor) -> tl.tensor:
    return tl.cdiv(tl.cdiv(request.rows, config.block_rows), team_size)
