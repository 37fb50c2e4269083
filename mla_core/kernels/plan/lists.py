"""The plan of a sparse call. Every layer has other lists, so each worker plans for itself as it starts.

The line is that of `balanced`. But a list's rows are known and it has no mask, so each lane can cut one band, and the
worker waits for one load and three sums. A launch of the general planner would take as long as a small batch's tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import pieces
from mla_core.kernels.common.numerics import in_range
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import await_previous_kernel
from mla_core.kernels.common.pieces import INVALID, RECORD, TILE, Mode, Piece
from mla_core.kernels.plan.balanced import Cut, PlanConfig, WorkerRange, partial_of, split_block
from mla_core.kernels.plan.requests import tiles_of

MAX_TEAM = tl.constexpr(4)


class Lists(NamedTuple):
    """What a sparse call adds to its `Batch`. Kernels take the fields one by one, as they do a `Batch`'s."""

    lengths: tl.tensor | None = None  # None: each list has `width` entries.
    width: tl.tensor | None = None
    # The rest is for a family that `joins`. Under `Mode.extra`, a second list's tiles follow those of the first.
    extra_lengths: tl.tensor | None = None
    extra_width: tl.tensor | None = None
    extra_slots: tl.tensor | None = None
    extra_stride: tl.tensor | None = None
    extra_capacity: tl.tensor | None = None
    sinks: tl.tensor | None = None
    extra_pool: Pool | None = None


def list_records(config: PlanConfig, heads: int, tokens: int) -> int:
    """One for each worker, for each split of a block, and for each block once its band is filled up."""
    blocks = -(-heads // config.block_rows)
    return 2 * config.workers + tokens * (blocks + blocks // min(MAX_TEAM.value, config.workers))


@triton.jit
def plan_lists(
    plan: tl.tensor,
    heads: tl.tensor,
    total_rows: tl.tensor,
    mode: Mode,
    lists: Lists,
    config: PlanConfig,
    lane: tl.tensor,
) -> None:
    """Writes this worker's records. `lane` counts from 0. A barrier must come before any thread reads them."""
    worker, blocks = tl.program_id(0), tl.cdiv(heads, config.block_rows)
    per_token = tl.cdiv(blocks, min(MAX_TEAM, config.workers))
    team_size = tl.cdiv(blocks, per_token)
    teams, bands = tl.num_programs(0) // team_size, total_rows // heads * per_token
    await_previous_kernel()

    sums, longest = lane * 0, lane * 0
    for first in range(0, bands, lane.shape[0]):
        tiles = tiles_of(_read(mode, lists, (first + lane) // per_token, first + lane < bands)[0])
        sums, longest = sums + tl.where(first + lane < bands, tiles + config.start_cost, 0), tl.maximum(longest, tiles)
    length, stride = _share(tl.sum(sums, 0), tl.max(longest, 0), teams, bands, config, mode.whole)

    own = WorkerRange(worker // team_size, worker % team_size, team_size, length)
    # Neighbouring teams have at most one band in common, so their records never overlap.
    records = own.member * (bands + teams) + own.team + config.workers
    passed = 0
    for first in range(0, bands, lane.shape[0]):
        band = first + lane
        token, live = band // per_token, band < bands
        keys, own_keys = _read(mode, lists, token, live)
        tiles = tiles_of(keys)
        extent = tl.where(stride > 0, stride, tiles + config.start_cost)
        position = passed + tl.cumsum(extent, 0) - extent
        if first + lane.shape[0] < bands:
            passed += tl.sum(extent, 0)
        skipped = (band % per_token * team_size + own.member) * config.block_rows
        rows = tl.minimum(heads - skipped, config.block_rows)
        whole = Piece(token, token * heads + skipped, rows, 0, tiles, keys, own_keys, -1)
        reach = tl.where(band == bands - 1, 1 << 30, extent)  # The last band answers for what lies past the line.
        _write(plan, total_rows, mode, Cut(whole, own, position, tiles), reach, records + band, live, config)


@triton.jit
def _share(
    line: tl.tensor, longest: tl.tensor, teams: tl.tensor, bands: tl.tensor, config: PlanConfig, WHOLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A range's length. And if each band gets the same number of teams to itself, how far apart they lie; else 0.

    That spares the gaps, a second piece for each worker and, with one team to a band, the merge.
    """
    equal, each = tl.cdiv(line - config.start_cost, teams), tl.maximum(teams // bands, 1)
    aligned = tl.cdiv(longest, each)
    pays = bands <= teams
    if not WHOLE:
        pays &= aligned <= equal + tl.where(each == 1, config.start_cost, 0)
    return tl.where(pays, aligned, equal), tl.where(pays, aligned * each, 0)


@triton.jit
def _write(
    plan: tl.tensor,
    total_rows: tl.tensor,
    mode: Mode,
    band: Cut,
    reach: tl.tensor,
    record: tl.tensor,
    live: tl.tensor,
    config: PlanConfig,
) -> None:
    """Cuts this worker's piece out of each whole band. The lanes that hold its range's ends write its own record."""
    own, whole = band.own, band.piece
    offset = own.team * own.length - band.position
    if mode.whole:  # A band goes to the range in which it starts.
        begin, end = offset * 0, tl.where((offset <= 0) & (offset + own.length > 0), band.tiles, 0)
    else:
        begin, end = tl.maximum(offset, 0), tl.minimum(offset + own.length, band.tiles)
    partial = tl.where(end - begin == band.tiles, -1, partial_of(own, begin == 0, config))
    piece = Piece(whole.request, whole.row, whole.rows, begin, end, whole.length, whole.causal_offset, partial)
    pieces.write_piece(plan, record, piece, live & (begin < end))

    worker = tl.program_id(0) + record * 0
    opens, closes = live & in_range(offset, reach), live & in_range(offset + own.length - 1, reach)
    pieces.write_record(plan + worker * RECORD, (record + (begin >= end),), opens)
    pieces.write_record(plan + worker * RECORD + 1, (record + 1, 0, total_rows), closes)
    row, rows, first_partial, count, share = split_block(Cut(piece, own, band.position, band.tiles), config)
    continues = (begin > 0) & (begin < end)
    block = (row, tl.where(continues, rows, 0), first_partial, tl.where(continues, count, 0), share)
    pieces.write_split_block(plan, worker, block, opens)


@triton.jit
def _read(mode: Mode, lists: Lists, token: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A `Piece`'s `length`, and that of the first list."""
    own = _length(lists.lengths, lists.width, token, live)
    both = own
    if mode.extra:
        more = _length(lists.extra_lengths, lists.extra_width, token, live)
        valid = (own != INVALID) & (more != INVALID)
        both, own = tl.where(valid, tl.cdiv(own, TILE) * TILE + more, INVALID), tl.where(valid, own, 0)
    return both, own


@triton.jit
def _length(lengths: tl.tensor | None, width: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    length = width + token * 0 if lengths is None else tl.load(lengths + token, live, 0)
    return tl.where(in_range(length, width + 1), length, INVALID).to(tl.int32)
