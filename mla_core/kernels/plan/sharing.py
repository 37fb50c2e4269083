"""The plan of a step whose groups read their shared prefix once.

It has two lines, each dealt as in `balanced`: the groups over their prefixes, and the requests over the rest of their
keys. The first is bound by arithmetic and wants teams, and the second by memory. Each worker gets an equal range of
both, so the step is balanced whatever their relative cost. Half of the workers begin with each line, so that the tensor
cores and the memory are busy at the same time.

Partials, in blocks: two for each worker and line; then, for the blocks that are in one piece, a row for each shared row
and line.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import pieces
from mla_core.kernels.common.pdl import publish
from mla_core.kernels.common.pieces import GROUP_ROW, TILE, Mode, Piece, Sharing, SplitBlock, Worker
from mla_core.kernels.common.shared_rows import record_of
from mla_core.kernels.plan.balanced import Cut, Paces, PlanConfig, deal_line, split_block, write_cut
from mla_core.kernels.plan.groups import Groups
from mla_core.kernels.plan.requests import Request, Requests, count_ordered, live_rows, read


class Room(NamedTuple):
    """How a builder's buffers are divided."""

    sharers: tl.tensor  # Only so many of the first requests may share.
    max_rows: tl.tensor  # Of all groups.
    group_records: tl.tensor  # Where the pieces of each line begin.
    own_records: tl.tensor


class Line(NamedTuple):
    size: tl.tensor
    requests: Requests
    groups: Groups
    room: Room
    sharers: tl.tensor  # 0 if no group is listed.


@triton.jit(do_not_specialize=Requests._fields + Room._fields)
def plan_sharing(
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
    groups: Groups,
    sharers: tl.tensor,
    max_rows: tl.tensor,
    group_records: tl.tensor,
    own_records: tl.tensor,
) -> None:
    bounds, ordered = (max_tokens, max_query_len, max_length), count_ordered(query_starts, size, max_offset)
    requests = Requests(kv_lens, query_starts, size, heads, *bounds, rule, origin, max_offset, ordered)
    room, count = Room(sharers, max_rows, group_records, own_records), tl.load(groups.totals)
    sharers = tl.where(count > 0, sharers, 0)
    of_groups, of_requests = Line(count, requests, groups, room, sharers), Line(size, requests, groups, room, sharers)
    first, turn = deal_line(of_groups, mode, config, paces, plan, group_records, _read_group, _write_group)
    second, last = deal_line(of_requests, mode, config, paces, plan, own_records, _read_own, _write_own)
    if tl.program_id(0) >= config.workers // 2:
        first, turn, second, last = second, last, first, turn
    pieces.write_worker(plan, tl.program_id(0), Worker(first, turn + last - second, *live_rows(requests)))
    pieces.write_sharing(plan, tl.program_id(0), Sharing(turn, second - turn, tl.load(groups.totals + 1)))
    publish()


@triton.jit
def _read_group(line: Line, mode: Mode, index: tl.tensor) -> Request:
    """Its causal offset is its length, so every row sees the whole prefix under any mask."""
    groups, exists = line.groups, index < line.size
    first = tl.load(groups.listed + index, exists, 0)
    row, rows = tl.load(groups.place + first, exists, 0) + GROUP_ROW, tl.load(groups.group_rows + first, exists, 0)
    tiles = tl.load(groups.tiles + first, exists, 1)
    return Request(row, rows, tiles * TILE, tiles * TILE, tiles, 0)


@triton.jit
def _read_own(line: Line, mode: Mode, index: tl.tensor) -> Request:
    row, rows, length, causal_offset, tiles, stair = read(line.requests, mode, index)
    return Request(row, rows, length, causal_offset, tiles - _membership(line, index)[1], stair)


@triton.jit
def _membership(line: Line, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a request's rows are among the shared ones, and how many of its tiles its group reads: 0 if it has none."""
    groups, may = line.groups, index < line.sharers
    place = tl.load(groups.place + tl.load(groups.first + index, may, 0), may, -1)
    return place + tl.load(groups.offset + index, may, 0), tl.load(groups.tiles + index, place >= 0, 0)


@triton.jit
def _write_group(line: Line, config: PlanConfig, plan: tl.tensor, record: tl.tensor, cut: Cut) -> None:
    index, row, rows, begin, end, length, causal_offset, partial = cut.piece
    LINE: tl.constexpr = 2 * config.workers * config.block_rows  # Its partials.
    block, place = split_block(cut, config), row - GROUP_ROW
    partial = tl.where(partial < 0, place + line.room.max_rows + 2 * LINE, partial + LINE)
    member = tl.load(line.groups.listed + index)  # Any member's page table has the prefix.
    pieces.write_piece(plan, record, Piece(member, row, rows, begin, end, length, causal_offset, partial))
    if begin == 0:
        _write_run(record_of(plan, place + tl.arange(0, config.block_rows)) + 3, partial, block)


@triton.jit
def _write_own(line: Line, config: PlanConfig, plan: tl.tensor, record: tl.tensor, cut: Cut) -> None:
    """A member has one block. It is merged with its group's, and so is no split block."""
    index, row, rows, begin, end, length, causal_offset, partial = cut.piece
    place, skipped = _membership(line, index)
    if skipped == 0:
        write_cut(line, config, plan, record, cut)
    else:
        partial = tl.where(partial < 0, place + 4 * config.workers * config.block_rows, partial)
        piece = Piece(index, row, rows, skipped + begin, skipped + end, length, causal_offset, partial)
        pieces.write_piece(plan, record, piece)
        if begin == 0:
            own = tl.arange(0, config.block_rows)
            tl.store(record_of(plan, place + own), row + own, own < rows)
            _write_run(record_of(plan, place + own) + 1, partial, split_block(cut, config))


@triton.jit
def _write_run(fields: tl.tensor, partial: tl.tensor, block: SplitBlock) -> None:
    """For each row of a block: its first partial, and how many it has."""
    own = tl.arange(0, fields.shape[0])
    pieces.write_record(fields, (partial + own, block.pieces + own * 0), own < block.rows)
