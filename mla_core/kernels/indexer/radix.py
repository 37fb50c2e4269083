"""Exact selection from a list of scores, by the bytes of their ranks.

A score's *rank* is an unsigned integer that is lower for a better score. Four counts, one for each byte from the top,
find the *cut*: the rank of the last score that is taken. A fifth pass takes, in order, all below the cut and the first
few that equal it. The work is the same for any scores, so a crowd of equal ones is no special case.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.masks import as_mask
from mla_core.kernels.indexer import histogram
from mla_core.kernels.indexer.histogram import BINS

LEVELS = tl.constexpr(4)
NAN_RANK = tl.constexpr(0)  # The best, so that a NaN stays in a list until it is noticed.
NO_RANK = tl.constexpr(0xFFFFFFFF)  # Pads a list. It is behind every score, and so is never taken.
VECTOR = tl.constexpr(4)  # Lists are padded to a multiple of this, so that a thread can load 16 bytes at a time.


class Candidates(NamedTuple):
    """The entries from `first` to `last` of a list, in the order of their positions."""

    ranks: tl.tensor
    positions: tl.tensor  # Of the entries before `fresh`.
    first: tl.tensor  # A multiple of a chunk,
    fresh: tl.tensor  # as is this. From here on, an entry's position is its index plus `shift`.
    last: tl.tensor
    shift: tl.tensor
    head: tl.tensor  # The first chunk of ranks. A pass always has the next chunk on its way.


class Cut(NamedTuple):
    prefix: tl.tensor  # The bytes of its rank that are known.
    wanted: tl.tensor  # How many of the ranks that begin with those are taken.


class Tally(NamedTuple):
    """Those of several lists add up. What a kernel does not use is not computed."""

    counts: tl.tensor  # For each value of a byte, how many ranks begin with the cut's prefix and then have that.
    better: tl.tensor  # How many begin with less than the prefix.
    has_nan: tl.tensor


@triton.jit
def rank(scores: tl.tensor) -> tl.tensor:
    """Both zeros have one rank."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    ranks = tl.where((bits < 0) & (size > 0), bits, 0x7FFFFFFF - size)
    return tl.where(size > 0x7F800000, NAN_RANK, ranks).to(tl.uint32, bitcast=True)


@triton.jit
def uncut(wanted: tl.tensor) -> Cut:
    return Cut(tl.zeros([], tl.uint32), tl.zeros([], tl.int32) + wanted)


@triton.jit
def tally(candidates: Candidates, cut: Cut, level: tl.tensor) -> Tally:
    """Of the byte at `level`, which follows the cut's prefix."""
    CHUNK: tl.constexpr = candidates.head.numel
    bins, ahead = histogram.empty(), candidates.head
    better, best = tl.zeros([CHUNK], tl.int32), tl.full([CHUNK], NO_RANK, tl.uint32)
    for start in range(candidates.first, candidates.last, CHUNK):
        ranks, ahead = ahead, load_chunk(candidates.ranks, start + CHUNK, candidates.last, CHUNK)
        known = ranks >> tl.cast(24 - 8 * level, tl.uint32)
        bins = histogram.add(bins, known - (cut.prefix << 8))
        better, best = better + (known < cut.prefix << 8).to(tl.int32), tl.minimum(best, ranks)
    return Tally(histogram.counts(bins), tl.sum(better), tl.min(best) == NAN_RANK)


@triton.jit
def refine(cut: Cut, counts: tl.tensor) -> Cut:
    """The cut with one more byte: the first up to which the counts reach the number wanted."""
    so_far = tl.cumsum(counts, 0)
    last_short = tl.max(tl.where(so_far < cut.wanted, (tl.arange(0, BINS) + 1 << 16) + so_far, 0))  # Two in one.
    return Cut(cut.prefix << 8 | (last_short >> 16).to(tl.uint32), cut.wanted - (last_short & 0xFFFF))


@triton.jit
def take(
    candidates: Candidates,
    cut: Cut,
    better: tl.tensor,
    equal: tl.tensor,
    positions: tl.tensor,
    kept_ranks: tl.tensor | None,
) -> None:
    """Writes out the entries that a finished cut takes. Earlier lists hold `better` ranks below it and `equal` at it.

    With `kept_ranks`, the target may be the list itself, since no entry moves towards its end.
    """
    CHUNK: tl.constexpr = candidates.head.numel
    tl.static_assert(CHUNK < 1 << 15)
    ahead = candidates.head
    for start in range(candidates.first, candidates.last, CHUNK):
        ranks, ahead = ahead, load_chunk(candidates.ranks, start + CHUNK, candidates.last, CHUNK)
        votes = tl.where(ranks < cut.prefix, 1, tl.where(ranks == cut.prefix, 1 << 16, 0))  # Two counts in one sum.
        so_far, total = tl.cumsum(votes, 0), tl.sum(votes, 0)
        ties = equal + (so_far >> 16)
        place = (better - 1 + (so_far & 0xFFFF) + tl.minimum(ties, cut.wanted)).to(tl.uint32)
        taken = (ranks < cut.prefix) | ((ranks == cut.prefix) & (ties <= cut.wanted))
        index, is_kept = start // CHUNK * CHUNK + tl.arange(0, CHUNK), as_mask(start < candidates.fresh)
        position = tl.where(is_kept, tl.load(candidates.positions + index, is_kept, 0), index + candidates.shift)
        if kept_ranks is not None:
            tl.debug_barrier()  # Every thread has read its entries before any is overwritten.
            _scatter(kept_ranks, place, ranks, taken)
        _scatter(positions, place, position, taken)
        better, equal = better + (total & 0xFFFF), equal + (total >> 16)


@triton.jit
def load_chunk(ranks: tl.tensor, start: tl.tensor, last: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    index = start // CHUNK * CHUNK + tl.arange(0, CHUNK)
    return tl.load(ranks + index, index < tl.cdiv(last, VECTOR) * VECTOR, NO_RANK, cache_modifier=".cg")


@triton.jit
def _scatter(target: tl.tensor, places: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    tl.store(target + _dealt(places), _dealt(values), _dealt(live))


@triton.jit
def _dealt(chunk: tl.tensor) -> tl.tensor:
    """Two loads give a thread twice four neighbours, and a scattered store wants entries dealt out one by one.

    Renumbered so, they stay in their registers. Otherwise Triton would move them through shared memory.
    """
    return chunk.reshape(2, chunk.numel // (2 * VECTOR), VECTOR).permute(0, 2, 1).reshape(chunk.numel)
