"""Finds a row's partials. The plan lists them by blocks, which suits the merge, but a projection goes by heads."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import pieces
from mla_core.kernels.common.pieces import RECORD
from mla_core.kernels.common.shared_rows import SHARED_RECORD, SharedRow

CHUNK = tl.constexpr(256)  # Shared rows that are searched at a time.


class PlanShape(NamedTuple):
    workers: int
    block_rows: int
    rows: int  # The most that the attention kernel computes of a block.
    sharing: bool


class Partials(NamedTuple):
    """For each row: the run over its request's own keys, and then that over its group's. Either may be empty."""

    own: tl.tensor  # The first.
    own_pieces: tl.tensor
    group: tl.tensor
    pieces: tl.tensor  # Of both.


@triton.jit
def find_partials(
    plan: tl.tensor, heads: tl.tensor, total_rows: tl.tensor, head: tl.tensor, row: tl.tensor, shape: PlanShape
) -> Partials:
    """`row` is a vector of one head's rows. Each is compared with every worker's split block."""
    worker = tl.minimum(tl.arange(0, triton.next_power_of_2(shape.workers)), shape.workers - 1)[None, :]
    block = pieces.read_split_block(plan, worker, total_rows, shape.rows)
    inside = row[:, None] - block.row
    own, own_pieces = _pick((inside >= 0) & (inside < block.rows), block.first_partial + inside, block.pieces)
    group, group_pieces = own * 0, own * 0
    if shape.sharing:  # A member's rows are those of whole tokens, so the table goes round the heads as the query does.
        tokens = pieces.read_sharing(plan, 0).shared_rows // heads
        for first in range(0, tokens, CHUNK):
            place = tl.minimum(first + tl.arange(0, CHUNK), tokens - 1)[None, :] * heads + head
            shared = SharedRow(*pieces.read_record(plan + shape.workers * RECORD + place * SHARED_RECORD, 5))
            found = (shared.row == row[:, None]) & (shared.row < total_rows)
            partial, count = _pick(found, shared.own_partial, shared.own_pieces)
            own, own_pieces = own + partial, own_pieces + count
            partial, count = _pick(found, shared.group_partial, shared.group_pieces)
            group, group_pieces = group + partial, group_pieces + count
    return Partials(own, own_pieces, group, own_pieces + group_pieces)


@triton.jit
def nth_of(partials: Partials, nth: tl.tensor, shape: PlanShape) -> tl.tensor:
    partial = pieces.nth_partial(partials.own, nth, shape.block_rows)
    if shape.sharing:
        of_group = pieces.nth_partial(partials.group, nth - partials.own_pieces, shape.block_rows)
        partial = tl.where(nth < partials.own_pieces, partial, of_group)
    return partial


@triton.jit
def _pick(found: tl.tensor, first: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each row, the run on which all its finds agree, or zeros. One reduction carries both numbers."""
    both = tl.max(tl.where(found, count << 20 | first, 0), 1)
    return both & (1 << 20) - 1, both >> 20
