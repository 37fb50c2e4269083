"""The plan as kernels read it.

A request is a matrix of rows (query token x head) by tiles of 64 keys. A *piece* is one block of its rows
over a run of its tiles. The plan is an int32 array of records: one for each worker, then the pieces.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

TILE = tl.constexpr(64)
RECORD = tl.constexpr(16)


class Batch(NamedTuple):
    """What changes from step to step.

    Kernels take its fields one by one, and list them in `do_not_specialize` (which does not reach inside a
    tuple), so that they compile once whatever the batch.
    """

    plan: tl.tensor
    page_table: tl.tensor
    table_stride: tl.tensor
    heads: tl.tensor
    total_rows: tl.tensor  # Of this call's query, padding included.


class Piece(NamedTuple):
    request: tl.tensor
    row: tl.tensor  # The first, counted through the whole query.
    rows: tl.tensor
    begin: tl.tensor  # Tiles. There is at least one, even if it holds no key.
    end: tl.tensor
    length: tl.tensor  # These two as in `masks.visible_keys`.
    horizon: tl.tensor
    partial: tl.tensor  # Where the result waits to be merged; -1 if the piece is all of its block.


class Cut(NamedTuple):
    """A block that was cut into `pieces`. The worker of each piece but the first merges one share of it."""

    row: tl.tensor
    rows: tl.tensor  # 0 if this worker continues no block.
    first_partial: tl.tensor
    pieces: tl.tensor
    share: tl.tensor


class Worker(NamedTuple):
    first: tl.tensor  # The records of its pieces.
    last: tl.tensor
    live_begin: tl.tensor  # The rows that belong to some request; the same for every worker.
    live_end: tl.tensor


@triton.jit
def partial_of(lane: tl.tensor, opens_block: tl.tensor) -> tl.tensor:
    """A worker leaves at most two partials: the block that it continues, and the one that it opens.

    Workers that pass a block on to one another have consecutive lanes.
    """
    return 2 * lane + opens_block


@triton.jit
def nth_partial(cut: Cut, index: tl.tensor) -> tl.tensor:
    return partial_of(cut.first_partial // 2 + index, index == 0)


@triton.jit
def read_worker(batch: Batch, worker: tl.tensor) -> Worker:
    return Worker(*_read(batch.plan + worker * RECORD, 4))


@triton.jit
def read_cut(batch: Batch, worker: tl.tensor) -> Cut:
    row, rows, first_partial, pieces, share = _read(batch.plan + worker * RECORD + 4, 5)
    return Cut(row, _inside(batch, row, rows), first_partial, pieces, share)


@triton.jit
def read_piece(batch: Batch, record: tl.tensor) -> Piece:
    request, row, rows, begin, end, length, horizon, partial = _read(batch.plan + record * RECORD, 8)
    return Piece(request, row, _inside(batch, row, rows), begin, end, length, horizon, partial)


@triton.jit
def write_worker(plan: tl.tensor, index: tl.tensor, worker: Worker) -> None:
    _write(plan + index * RECORD, worker)


@triton.jit
def write_cut(plan: tl.tensor, worker: tl.tensor, cut: Cut) -> None:
    _write(plan + worker * RECORD + 4, cut)


@triton.jit
def write_piece(plan: tl.tensor, record: tl.tensor, piece: Piece) -> None:
    _write(plan + record * RECORD, piece)


@triton.jit
def pages_of(batch: Batch, piece: Piece) -> tl.tensor:
    """The request's row of the page table."""
    return batch.page_table + piece.request.to(tl.int64) * batch.table_stride


@triton.jit
def _inside(batch: Batch, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The host cannot see the query offsets, so a query that is too short for them is caught here."""
    return tl.minimum(rows, batch.total_rows - row)


@triton.jit
def _read(fields: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for index in tl.static_range(COUNT):
        values = values + (tl.load(fields + index),)
    return values


@triton.jit
def _write(fields: tl.tensor, values: tl.tuple) -> None:
    for index in tl.static_range(len(values)):
        tl.store(fields + index, values[index])
