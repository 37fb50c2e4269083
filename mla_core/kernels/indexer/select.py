"""Selects each token's best keys: `fill_lists`, then `count_ranks` for each byte of a rank, then `write_selection`.

Each part of a token's keys has a *list* of candidates, of a fixed size, and one program in each kernel:

    | the best `top_k` of the earlier segments | padding | the ranks of one segment |
    0                                                   room                 room + segment

A part that is longer than a segment thins its list before it scores the next one. A key that is not among its own
part's best is not among its token's, so nothing is lost, and no context needs more scratch than another.

Programs of one kernel share nothing but sums of integers, so the result does not depend on their order.

A kernel admits the next only after its own wait. So before that one waits, it may read all that is two kernels old,
and it has its first ranks at hand when the counts arrive.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.formats import index_keys
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.rows import Rows
from mla_core.kernels.indexer.histogram import BINS
from mla_core.kernels.indexer.plan import Block, ScoreConfig, Wave, find_block, own_keys, own_tokens
from mla_core.kernels.indexer.radix import LEVELS, NO_RANK, Candidates, Cut, load_chunk, refine, take, tally, uncut
from mla_core.kernels.indexer.score import Run, prefetch_first_keys, score_run

MAX_PARTS = tl.constexpr(256)
PADDING, NO_ANSWER = tl.constexpr(index_keys.PADDING), tl.constexpr(index_keys.NO_ANSWER)
# The words of a token's record. From `CUTS` on it has two for each level: the cut with which that one begins.
SEEN, SPAN, INVALID, CUTS = map(tl.constexpr, range(4))
RECORD = tl.constexpr(CUTS.value + 2 * LEVELS.value)


class SelectConfig(NamedTuple):
    top_k: int
    chunk: int  # Entries that a program takes at a time.
    room: int  # `top_k`, rounded up to a multiple of `chunk`.
    segment: int  # At least `top_k`; a multiple of `chunk`, and of the keys in a product.
    warps: int


class Lists(NamedTuple):
    """A wave's scratch, which needs no initialising. It has a row for each token."""

    ranks: tl.tensor  # `[rows, parts, room + segment]`
    positions: tl.tensor  # `[rows, parts, room]`
    places: tl.tensor  # `[rows, parts, 2, BINS]`: for each last byte of the cut, how many are below it, and at it.
    totals: tl.tensor  # `[rows, LEVELS, BINS]`: the counts of all parts together.


@triton.jit(do_not_specialize=Wave._fields)
def fill_lists(
    weights: tl.tensor,
    weight_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    kv_lens: tl.tensor,
    query_starts: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    max_query_len: tl.tensor,
    max_length: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    share: tl.tensor,
    q: Rows,
    pool: Pool,
    scoring: ScoreConfig,
    records: tl.tensor,
    lists: Lists,
    config: SelectConfig,
) -> None:
    wave = Wave(
        weights, weight_stride, page_table, table_stride, pages, kv_lens, query_starts, requests, tokens,
        max_query_len, max_length, first, last, share,
    )  # fmt: skip
    prefetch_first_keys(wave, pool, scoring)
    await_previous_kernel()
    done, stop = own_tokens(wave)
    for token in tl.range(done, stop, disable_licm=True):
        if token == done:
            block = find_block(wave, token, stop, scoring, EARLY=False)
            _fill_block(wave, q, pool, block, scoring, lists, config)
            if tl.program_id(1) == 0:
                _begin_rows(records, lists, token - first, block)
            done += block.tokens
    admit_next_kernel()


@triton.jit(do_not_specialize=["records"])
def count_ranks(records: tl.tensor, lists: Lists, config: SelectConfig, LEVEL: tl.constexpr) -> None:
    if LEVEL == 0:
        await_previous_kernel()
    row, part = tl.program_id(0), tl.program_id(1)
    record = records + row * RECORD
    seen = _read(record + SEEN)
    begin, end = own_keys(seen, _read(record + SPAN))
    candidates = _candidates(lists, row, begin, end, config)
    if LEVEL == 0:
        cut = uncut(tl.minimum(seen, config.top_k))
    else:
        await_previous_kernel()
        cut = _next_cut(record, lists, row, LEVEL - 1)
    admit_next_kernel()
    if part == 0:
        tl.store(record + CUTS + 2 * LEVEL, cut.prefix.to(tl.int32, bitcast=True))
        tl.store(record + CUTS + 2 * LEVEL + 1, cut.wanted)
    if begin < end:
        counts, better, has_nan = tally(candidates, cut, LEVEL)
        byte = tl.arange(0, BINS)
        tl.atomic_add(_totals(lists, row, LEVEL) + byte, counts, counts > 0, sem="relaxed")
        if LEVEL == 0:
            tl.store(record + INVALID, 1, has_nan)
        if LEVEL == LEVELS - 1:
            tl.store(_places(lists, row, part) + byte, better + tl.cumsum(counts, 0) - counts)
            tl.store(_places(lists, row, part) + BINS + byte, counts)


@triton.jit(do_not_specialize=["first"])
def write_selection(records: tl.tensor, lists: Lists, config: SelectConfig, out: tl.tensor, first: tl.tensor) -> None:
    row, part = tl.program_id(0), tl.program_id(1)
    record = records + row * RECORD
    seen, invalid = _read(record + SEEN), _read(record + INVALID) != 0
    count = tl.where(invalid, 0, tl.minimum(tl.maximum(seen, 0), config.top_k))
    begin, end = own_keys(seen, _read(record + SPAN))
    candidates = _candidates(lists, row, begin, end, config)
    await_previous_kernel()
    cut = _next_cut(record, lists, row, LEVELS - 1)
    admit_next_kernel()
    positions = out + (first + row).to(tl.int64) * config.top_k
    if (begin < end) & (count > 0):
        better, equal = _before(lists, row, part, cut)
        take(candidates, cut, better, equal, positions, None)
    if part == 0:
        for start in range(count, config.top_k, config.chunk):
            place = start + tl.arange(0, config.chunk)
            tl.store(positions + place, tl.where(invalid, NO_ANSWER, PADDING), place < config.top_k)


@triton.jit
def _fill_block(
    wave: Wave, q: Rows, pool: Pool, block: Block, scoring: ScoreConfig, lists: Lists, config: SelectConfig
) -> None:
    SIZE: tl.constexpr = config.room + config.segment
    row = block.first - wave.first
    begin, end = own_keys(block.seen + block.tokens - 1, block.span)
    for start in tl.range(begin, end, config.segment, disable_licm=True):  # What thinning would hoist, scoring spills.
        if start > begin:
            for index in range(block.tokens):
                if start < block.seen + index:
                    _thin(lists, row + index, begin, start, config)
        target = lists.ranks + _list(row, tl.program_id(1)) * SIZE + config.room
        run = Run(start, tl.minimum(start + config.segment, end), target, tl.num_programs(1) * SIZE)
        score_run(wave, q, pool, block, run, scoring)


@triton.jit
def _begin_rows(records: tl.tensor, lists: Lists, row: tl.tensor, block: Block) -> None:
    for index in range(block.tokens):
        record = records + (row + index) * RECORD
        tl.store(record + SEEN, block.seen + index)
        tl.store(record + SPAN, block.span)
        tl.store(record + INVALID, block.invalid.to(tl.int32))
        tl.store(_totals(lists, row + index, 0) + tl.arange(0, LEVELS * BINS), 0)


@triton.jit
def _thin(lists: Lists, row: tl.tensor, begin: tl.tensor, end: tl.tensor, config: SelectConfig) -> None:
    """Keeps a full list's best `top_k`."""
    tl.debug_barrier()  # Other threads wrote the entries.
    candidates, cut, none = _candidates(lists, row, begin, end, config), uncut(config.top_k), tl.zeros([], tl.int32)
    for level in range(LEVELS):
        cut = refine(cut, tally(candidates, cut, level).counts)
    take(candidates, cut, none, none, candidates.positions, candidates.ranks)
    if config.top_k < config.room:
        gap = config.top_k + tl.arange(0, config.chunk)
        tl.store(candidates.ranks + gap, NO_RANK, gap < config.room)
    tl.debug_barrier()


@triton.jit
def _candidates(lists: Lists, row: tl.tensor, begin: tl.tensor, end: tl.tensor, config: SelectConfig) -> Candidates:
    """This part's list, once its keys from `begin` to `end` are scored."""
    own = _list(row, tl.program_id(1))
    start = begin + tl.maximum(end - begin - 1, 0) // config.segment * config.segment  # Of the last segment.
    ranks, positions = lists.ranks + own * (config.room + config.segment), lists.positions + own * config.room
    first, last = tl.where(start > begin, 0, config.room), end - start + config.room
    head = load_chunk(ranks, first, last, config.chunk)
    return Candidates(ranks, positions, first, tl.full([], config.room, tl.int32), last, start - config.room, head)


@triton.jit
def _next_cut(record: tl.tensor, lists: Lists, row: tl.tensor, LEVEL: tl.constexpr) -> Cut:
    """The cut after a level has been counted. Each of a token's programs finds the same."""
    prefix, wanted = tl.load(record + CUTS + 2 * LEVEL), tl.load(record + CUTS + 2 * LEVEL + 1)
    counts = tl.load(_totals(lists, row, LEVEL) + tl.arange(0, BINS))
    return refine(Cut(prefix.to(tl.uint32, bitcast=True), wanted), counts)


@triton.jit
def _before(lists: Lists, row: tl.tensor, part: tl.tensor, cut: Cut) -> tuple[tl.tensor, tl.tensor]:
    """How many ranks in the earlier parts' lists are below the cut, and how many at it. None of those is empty."""
    other = tl.arange(0, MAX_PARTS)
    places = _places(lists, row, other) + (cut.prefix & 0xFF).to(tl.int32)
    better, equal = tl.load(places, other < part, 0), tl.load(places + BINS, other < part, 0)
    return tl.sum(better, 0), tl.sum(equal, 0)


@triton.jit
def _read(pointer: tl.tensor) -> tl.tensor:
    """Before the wait, and so past L1: the rest of the record may yet be written."""
    return tl.load(pointer, cache_modifier=".cg")


@triton.jit
def _list(row: tl.tensor, part: tl.tensor) -> tl.tensor:
    return row * tl.num_programs(1) + part


@triton.jit
def _places(lists: Lists, row: tl.tensor, part: tl.tensor) -> tl.tensor:
    return lists.places + _list(row, part) * (2 * BINS)


@triton.jit
def _totals(lists: Lists, row: tl.tensor, level: tl.constexpr) -> tl.tensor:
    return lists.totals + (row * LEVELS + level) * BINS
