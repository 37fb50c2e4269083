"""Exact selection from a list of scores, by the bytes of their ranks.

A score's *rank* is an unsigned integer that is lower for a better score. Four counts, one for each byte from the top,
find the *cut*: the rank of the last score that is taken. A fifth pass takes, in order, all below the cut and the first
few that equal it. The work is the same for any scores, so a crowd of equal ones is no special case.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

LEVELS, BINS = tl.constexpr(4), tl.constexpr(256)


class Candidates(NamedTuple):
    """The entries from `first` to `last` of a list, in the order of their positions."""

    scores: tl.tensor
    positions: tl.tensor  # Of the entries before `fresh`.
    first: tl.tensor
    fresh: tl.tensor  # From here on, an entry's position is its index plus `shift`.
    last: tl.tensor
    shift: tl.tensor


class Cut(NamedTuple):
    prefix: tl.tensor  # The bytes of its rank that are known.
    wanted: tl.tensor  # How many of the ranks that begin with those are taken.


@triton.jit
def uncut(wanted: tl.tensor) -> Cut:
    return Cut(tl.zeros([], tl.uint32), tl.zeros([], tl.int32) + wanted)


@triton.jit
def tally(candidates: Candidates, cut: Cut, level: tl.tensor, flag: tl.tensor | None, CHUNK: tl.constexpr) -> tl.tensor:
    """For each value of the byte at `level`, how many ranks begin with the cut's prefix and then have at most that.

    The tallies of several lists add up to that of all their entries. A NaN sets `flag`.
    """
    counts = tl.zeros([BINS], tl.int32)
    for chunk in range(candidates.first // CHUNK, tl.cdiv(candidates.last, CHUNK)):
        index = chunk * CHUNK + tl.arange(0, CHUNK)
        scores, live = _load(candidates, index)
        top = _rank(scores) >> tl.cast(24 - 8 * level, tl.uint32)
        counts += tl.histogram((top & 0xFF).to(tl.int32), BINS, live & (top >> 8 == cut.prefix))
        if flag is not None:
            tl.store(flag + tl.zeros_like(index), 1, live & (scores != scores))
    return tl.cumsum(counts, 0)


@triton.jit
def refine(cut: Cut, tallies: tl.tensor) -> Cut:
    """The cut with one more byte: the first whose tally reaches the number wanted."""
    too_few = tallies < cut.wanted
    byte = tl.sum(too_few.to(tl.int32), 0).to(tl.uint32)
    return Cut(cut.prefix << 8 | byte, cut.wanted - tl.max(tl.where(too_few, tallies, 0), 0))


@triton.jit
def take(
    candidates: Candidates,
    cut: Cut,
    better: tl.tensor,
    equal: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor | None,
    CHUNK: tl.constexpr,
) -> None:
    """Writes out the entries that a finished cut takes. Earlier lists hold `better` ranks below it and `equal` at it.

    With `scores`, the target may be the list itself, since no entry moves towards its end.
    """
    tl.static_assert(CHUNK < 1 << 15)
    for chunk in range(candidates.first // CHUNK, tl.cdiv(candidates.last, CHUNK)):
        index = chunk * CHUNK + tl.arange(0, CHUNK)
        score, live = _load(candidates, index)
        rank = _rank(score)
        is_better, is_equal = live & (rank < cut.prefix), live & (rank == cut.prefix)
        votes = is_better.to(tl.int32) + (is_equal.to(tl.int32) << 16)  # Two counts in one sum.
        before, total = tl.cumsum(votes, 0) - votes, tl.sum(votes, 0)
        equal_before = equal + (before >> 16)
        taken = is_better | (is_equal & (equal_before < cut.wanted))
        place = better + (before & 0xFFFF) + tl.minimum(equal_before, cut.wanted)
        is_kept = index < candidates.fresh
        position = tl.where(is_kept, tl.load(candidates.positions + index, live & is_kept, 0), index + candidates.shift)
        if scores is not None:
            tl.debug_barrier()  # Every thread has read its entries before any is overwritten.
            tl.store(scores + place, score, taken)
        tl.store(positions + place, position, taken)
        better, equal = better + (total & 0xFFFF), equal + (total >> 16)


@triton.jit
def _load(candidates: Candidates, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Scores, and which are entries. A mask that ends at a multiple of 4 lets a thread load 16 bytes at a time."""
    scores = tl.load(candidates.scores + index, index < tl.cdiv(candidates.last, 4) * 4, 0)
    return scores, (candidates.first <= index) & (index < candidates.last)


@triton.jit
def _rank(scores: tl.tensor) -> tl.tensor:
    """Both zeros have one rank. NaN has the best, so that it stays in a list until it is noticed."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    rank = tl.where((bits < 0) & (size > 0), bits, 0x7FFFFFFF - size)
    return tl.where(size > 0x7F800000, 0, rank).to(tl.uint32, bitcast=True)
