"""Which keys a query sees. Masks go by a key's position in its request, so any split between tiles is legal."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import INTERPRETED
from mla_core.kernels.common.pieces import GROUP_ROW, Batch, Mode, Piece


class RowMask(NamedTuple):
    """Which keys the rows of a piece see."""

    common: tl.tensor  # All of them see the keys before this one.
    own: tl.tensor  # For each row, how many keys it sees; under a tree, a bit for each key from `common` on.


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """For a load's or store's mask that has a scalar comparison. Triton 3.9's interpreter spreads that as integers."""
    if INTERPRETED:
        condition = condition != 0
    return condition


@triton.jit
def visible_keys(length: tl.tensor, causal_offset: tl.tensor, token: tl.tensor) -> tl.tensor:
    """How many of a request's `length` keys query `token` sees, if token 0 would see `causal_offset`.

    A causal mask from the bottom right has `causal_offset = length - last token`; none has `causal_offset = length`.
    """
    return tl.minimum(causal_offset + token, length)


@triton.jit
def hide(scores: tl.tensor, column: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Keeps the columns from `begin` up to `end`, which broadcast against the `[rows, keys]` scores.

    It selects, because a hidden score may be NaN. In a matrix unit's layout only bits 1 and 2 of a column differ
    between threads: moved to the other side of the comparison, they leave constants in place of registers.
    """
    fixed, own = (column & ~6)[None, :], (column & 6)[None, :]
    return tl.where((fixed >= begin - own) & (fixed < end - own), scores, float("-inf"))


@triton.jit
def held(reach: tl.tensor, mode: Mode) -> tl.tensor:
    """How many of `reach` global positions this rank holds, counted from its own first one."""
    if mode.world > 1:
        PERIOD: tl.constexpr = mode.world * mode.interleave
        reach = tl.maximum(reach, 0)
        reach = reach // PERIOD * mode.interleave + tl.minimum(reach % PERIOD, mode.interleave)
    return reach


@triton.jit
def visible_here(length: tl.tensor, causal_offset: tl.tensor, token: tl.tensor, mode: Mode) -> tl.tensor:
    """`visible_keys` on one rank, which holds `length` keys. `causal_offset` is global."""
    return tl.minimum(held(causal_offset + token, mode), length)


@triton.jit
def row_mask(batch: Batch, piece: Piece, row: tl.tensor) -> RowMask:
    """Works out once, for a whole piece, what `hide_unseen` applies to each tile. `row` counts from its first."""
    token = (piece.row + row) // batch.heads
    if batch.tree is None:
        common = visible_here(piece.length, piece.causal_offset, piece.row // batch.heads, batch.mode)
        own = visible_here(piece.length, piece.causal_offset, token, batch.mode)
    else:
        common = visible_here(piece.length, piece.causal_offset, 0, batch.mode)
        bits, has_bits = batch.tree + token, (row < piece.rows) & (piece.length > 0)
        if batch.mode.sharing:  # A group's keys are all older than the new tokens.
            has_bits &= piece.row < GROUP_ROW
        own = _held_bits(tl.load(bits, as_mask(has_bits), 0), piece, common, batch.mode)
    return RowMask(common, own)


@triton.jit
def hide_unseen(
    scores: tl.tensor, batch: Batch, piece: Piece, mask: RowMask, start: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Masks the scores of up to 64 of a request's keys, from position `start`."""
    if batch.tree is None:
        scores = hide(scores, column, 0, (mask.own - start)[:, None])
    else:
        older = mask.common - start
        own = tl.where(older < 0, mask.own >> _at_most_63(-older), mask.own << _at_most_63(older))
        bits = (own | _low_bits(older)) & _low_bits(piece.length - start)
        bits = bits[:, None] >> (column & 6)[None, :]  # Split as in `hide`.
        scores = tl.where(bits >> (column & ~6)[None, :] & 1 != 0, scores, float("-inf"))
    return scores


@triton.jit
def validity(live: tl.tensor) -> tl.tensor:
    """The mask of a list of slots, for `hide_unlisted`. A loader can make it, and hand it on with the keys."""
    return tl.where(live, float("inf"), float("-inf"))


@triton.jit
def hide_unlisted(scores: tl.tensor, validity: tl.tensor) -> tl.tensor:
    """`validity` is a row. A minimum hides NaN as a selection does, and needs no comparison."""
    if INTERPRETED:  # Triton 3.6's interpreter keeps the NaN.
        scores = tl.where(validity > 0, scores, validity)
    return tl.minimum(scores, validity)


@triton.jit
def _held_bits(bits: tl.tensor, piece: Piece, first: tl.tensor, mode: Mode) -> tl.tensor:
    """From a bit for each new token to a bit for each that this rank holds. Its key `first` is the first of them."""
    if mode.world > 1:
        kept = bits * 0
        for key in range(first, tl.minimum(piece.length, first + 64)):
            position = key + key // mode.interleave * ((mode.world - 1) * mode.interleave)
            kept |= (bits >> _at_most_63(position - piece.causal_offset) & 1) << (key - first)
        bits = kept
    return bits


@triton.jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    return tl.where(count < 64, ~(tl.cast(-1, tl.int64) << _at_most_63(count)), -1)


@triton.jit
def _at_most_63(shift: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(shift, 0), 63)
