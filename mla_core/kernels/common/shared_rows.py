"""The rows that attend to a shared prefix together, as a plan with `Mode.sharing` lists them.

A group is one more request to the attention kernel: its keys are the prefix, and its rows are those of its members,
which lie anywhere in the query. So they are numbered from `GROUP_ROW`, and a table after the workers' records says
which row each one is, and where its partials wait. Every function here needs a grid whose first axis is the workers.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.pieces import GROUP_ROW, RECORD, Batch, read_record

SHARED_RECORD = tl.constexpr(8)


class SharedRow(NamedTuple):
    """A row with two runs of partials: those over its request's own keys, and those over its group's."""

    row: tl.tensor
    own_partial: tl.tensor
    own_pieces: tl.tensor
    group_partial: tl.tensor
    group_pieces: tl.tensor


@triton.jit
def record_of(plan: tl.tensor, place: tl.tensor) -> tl.tensor:
    return plan + tl.num_programs(0) * RECORD + place * SHARED_RECORD


@triton.jit
def read_shared_row(plan: tl.tensor, place: tl.tensor) -> SharedRow:
    return SharedRow(*read_record(record_of(plan, place), 5))


@triton.jit
def query_row(batch: Batch, row: tl.tensor) -> tl.tensor:
    """The row of the query that a piece's row stands for. One that the query lacks reads its last, and is dropped."""
    if batch.mode.sharing:
        listed = tl.load(record_of(batch.plan, row - GROUP_ROW), row >= GROUP_ROW, 0)
        row = tl.where(row >= GROUP_ROW, tl.minimum(listed, batch.total_rows - 1), row)
    return row
