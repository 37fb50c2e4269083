"""Selects each token's best keys: `fill_lists`, then `count_ranks` for each byte of a rank, then `write_selection`.

Each part of a token's keys has a *list* of candidates, of a fixed size, and one program in each kernel:

    | unused | the best `top_k` of the earlier segments | the scores of one segment |
    0                                                 room                 room + segment

A part that is longer than a segment thins its list before it scores the next one. A key that is not among its own
part's best is not among its token's, so nothing is lost, and no context needs more scratch than another.

Programs of one kernel share nothing but sums of integers, so the result does not depend on their order.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.formats import index_keys
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.rows import Rows
from mla_core.kernels.indexer.plan import ScoreConfig, invalid_flag, part_of, read_token
from mla_core.kernels.indexer.radix import BINS, LEVELS, Candidates, Cut, refine, take, tally, uncut
from mla_core.kernels.indexer.score import Run, Wave, score_run

MAX_PARTS = tl.constexpr(256)
PADDING, NO_ANSWER = tl.constexpr(index_keys.PADDING), tl.constexpr(index_keys.NO_ANSWER)


class SelectConfig(NamedTuple):
    top_k: int
    chunk: int  # Entries that a program takes at a time.
    room: int  # `top_k`, rounded up to a multiple of `chunk`.
    segment: int  # At least `top_k`; a multiple of `chunk`, and of the keys in a product.
    warps: int


class Lists(NamedTuple):
    """A wave's scratch, which needs no initialising."""

    scores: tl.tensor  # `[rows, parts, room + segment]`
    positions: tl.tensor  # `[rows, parts, room]`
    tallies: tl.tensor  # `[rows, parts, LEVELS, BINS]`
    totals: tl.tensor  # `[rows, LEVELS, BINS]`: their sums over the parts.


@triton.jit(do_not_specialize=Wave._fields)
def fill_lists(
    weights: tl.tensor,
    weight_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    q: Rows,
    pool: Pool,
    plan: tl.tensor,
    scoring: ScoreConfig,
    lists: Lists,
    config: SelectConfig,
) -> None:
    await_previous_kernel()
    wave = Wave(weights, weight_stride, page_table, table_stride, pages, first)
    row, part = tl.program_id(0), tl.program_id(1)
    if part == 0:
        tl.store(_totals(lists, row, 0) + tl.arange(0, LEVELS * BINS), 0)
    token, stride = read_token(plan, row), tl.num_programs(1) * (config.room + config.segment)
    begin, end = part_of(token, part, token.block)
    for start in range(begin, end, config.segment):
        if start > begin:
            for index in range(token.block):
                if start < token.seen + index:
                    _thin(_candidates(lists, row + index, part, begin, start, config), config)
        target = lists.scores + _list(row, part) * (config.room + config.segment) + config.room
        run = Run(start, tl.minimum(start + config.segment, end), target, stride)
        score_run(wave, q, pool, row, token, run, scoring)
    admit_next_kernel()


@triton.jit(do_not_specialize=["plan"])
def count_ranks(plan: tl.tensor, lists: Lists, config: SelectConfig, LEVEL: tl.constexpr) -> None:
    await_previous_kernel()
    admit_next_kernel()
    row, part = tl.program_id(0), tl.program_id(1)
    token = read_token(plan, row)
    begin, end = part_of(token, part, 1)
    if begin < end:
        candidates = _candidates(lists, row, part, begin, end, config)
        cut, byte = _cut(lists, row, tl.minimum(token.seen, config.top_k), LEVEL), tl.arange(0, BINS)
        if LEVEL == 0:
            tallies = tally(candidates, cut, LEVEL, invalid_flag(plan, row), config.chunk)
        else:
            tallies = tally(candidates, cut, LEVEL, None, config.chunk)
        tl.store(_tallies(lists, row, part, LEVEL) + byte, tallies)
        tl.atomic_add(_totals(lists, row, LEVEL) + byte, tallies, tallies > 0, sem="relaxed")


@triton.jit(do_not_specialize=["first"])
def write_selection(plan: tl.tensor, lists: Lists, config: SelectConfig, out: tl.tensor, first: tl.tensor) -> None:
    await_previous_kernel()
    row, part = tl.program_id(0), tl.program_id(1)
    token, invalid = read_token(plan, row), tl.load(invalid_flag(plan, row)) != 0
    count = tl.where(invalid, 0, tl.minimum(tl.maximum(token.seen, 0), config.top_k))
    positions = out + (first + row).to(tl.int64) * config.top_k
    begin, end = part_of(token, part, 1)
    if (begin < end) & (count > 0):
        cut = _cut(lists, row, count, LEVELS)
        better, equal = _before(lists, row, part, cut)
        take(_candidates(lists, row, part, begin, end, config), cut, better, equal, positions, None, config.chunk)
    if part == 0:
        for start in range(count, config.top_k, config.chunk):
            place = start + tl.arange(0, config.chunk)
            tl.store(positions + place, tl.where(invalid, NO_ANSWER, PADDING), place < config.top_k)


@triton.jit
def _thin(candidates: Candidates, config: SelectConfig) -> None:
    """Keeps a full list's best `top_k`, just before where the next segment's scores will go."""
    tl.debug_barrier()  # Other threads wrote the entries.
    cut, none = uncut(config.top_k), tl.zeros([], tl.int32)
    for level in range(LEVELS):
        cut = refine(cut, tally(candidates, cut, level, None, config.chunk))
    KEPT: tl.constexpr = config.room - config.top_k
    take(candidates, cut, none, none, candidates.positions + KEPT, candidates.scores + KEPT, config.chunk)
    tl.debug_barrier()


@triton.jit
def _candidates(
    lists: Lists, row: tl.tensor, part: tl.tensor, begin: tl.tensor, end: tl.tensor, config: SelectConfig
) -> Candidates:
    """A part's list, once its keys from `begin` to `end` are scored."""
    start = begin + (end - begin - 1) // config.segment * config.segment  # Of the last segment.
    return Candidates(
        lists.scores + _list(row, part) * (config.room + config.segment),
        lists.positions + _list(row, part) * config.room,
        tl.where(start > begin, config.room - config.top_k, config.room),
        tl.full([], config.room, tl.int32),
        end - start + config.room,
        start - config.room,
    )


@triton.jit
def _cut(lists: Lists, row: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> Cut:
    """The first bytes of a token's cut. Each of its programs finds the same, from the totals of earlier kernels."""
    cut = uncut(wanted)
    for level in tl.static_range(BYTES):
        cut = refine(cut, tl.load(_totals(lists, row, level) + tl.arange(0, BINS)))
    return cut


@triton.jit
def _before(lists: Lists, row: tl.tensor, part: tl.tensor, cut: Cut) -> tuple[tl.tensor, tl.tensor]:
    """How many ranks in the earlier parts' lists are below the cut, and how many at it. None of those is empty."""
    other = tl.arange(0, MAX_PARTS)
    better = tl.zeros_like(other)
    for level in tl.static_range(LEVELS):
        byte = (cut.prefix >> (24 - 8 * level) & 0xFF).to(tl.int32)
        at_byte = _tallies(lists, row, other, level) + byte
        lower = tl.load(at_byte - 1, other < tl.where(byte > 0, part, 0), 0)
        better += lower
    return tl.sum(better, 0), tl.sum(tl.load(at_byte, other < part, 0) - lower, 0)


@triton.jit
def _list(row: tl.tensor, part: tl.tensor) -> tl.tensor:
    return row * tl.num_programs(1) + part


@triton.jit
def _tallies(lists: Lists, row: tl.tensor, part: tl.tensor, level: tl.constexpr) -> tl.tensor:
    return lists.tallies + (_list(row, part) * LEVELS + level) * BINS


@triton.jit
def _totals(lists: Lists, row: tl.tensor, level: tl.constexpr) -> tl.tensor:
    return lists.totals + (row * LEVELS + level) * BINS
