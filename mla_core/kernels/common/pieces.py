"""The plan as kernels read it.

A request is a matrix of rows (query token x head) by tiles of 64 keys. A *piece* is one block of its rows
over a run of its tiles. The plan is an int32 array of records: one for each worker, then the pieces.
A batch-invariant plan has a piece for each whole block, and then the shorter records of their fixed splits.
A plan with shared prefixes has two runs of pieces for each worker, and the table of `shared_rows` before them.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

TILE = tl.constexpr(64)
RECORD = tl.constexpr(16)
SPLIT_RECORD = tl.constexpr(4)
INVALID = tl.constexpr(-1)  # The length of a request whose values are out of range. It reads no key, and is NaN.
# Under batch invariance, the last `STRIPED` fixed splits take turns at `STRIPE` tiles, to a request's end.
STRIPE, STRIPED = tl.constexpr(24), tl.constexpr(80)
GROUP_ROW = tl.constexpr(1 << 30)  # Past any query's rows. Those of the groups that share a prefix count from here.


class Mode(NamedTuple):
    """The options that are known at compile time. The first two are those of a `Shard`."""

    world: int = 1
    interleave: int = 1
    invariant: bool = False
    sparse: bool = False  # Whether the page table lists slots, an entry for each key.
    sharing: bool = False  # Whether groups of requests may read a prefix together.
    extra: bool = False  # Whether each token has a second list.
    whole: bool = False  # Whether no list is split, which makes a sparse call batch-invariant.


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
    tree: tl.tensor | None  # For each token, a bit for each new token that it sees.
    capacity: tl.tensor  # How many pages the pool has; or slots, if the table lists those.
    mode: Mode


class Piece(NamedTuple):
    """A worker's unit of work: one block of a request's rows, over a run of its tiles."""

    request: tl.tensor
    row: tl.tensor  # The first, counted through the whole query.
    rows: tl.tensor
    begin: tl.tensor  # Tiles, for `tile_at`. There is at least one, even if it holds no key.
    end: tl.tensor
    length: tl.tensor  # How many of the request's keys this rank holds, or `INVALID`.
    # Token t of the whole query sees the positions before `causal_offset + t`.
    # Under a tree, it is the position of the request's first new token; under `Mode.extra`, the first list's length.
    causal_offset: tl.tensor
    partial: tl.tensor  # The partial row where the result waits to be merged; -1 if it goes straight to the output.


class FixedSplit(NamedTuple):
    """A piece, as the record of its whole block and the three fields that differ."""

    block: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    partial: tl.tensor


class SplitBlock(NamedTuple):
    """A block that was split into `pieces`. The worker of each piece but the first merges one share of it."""

    row: tl.tensor
    rows: tl.tensor  # 0 if this worker continues no block.
    first_partial: tl.tensor
    pieces: tl.tensor
    share: tl.tensor


class Worker(NamedTuple):
    """What one program of the attention kernel has to do."""

    first: tl.tensor  # The records of its pieces.
    last: tl.tensor
    live_begin: tl.tensor  # The rows that belong to some request; the same for every worker.
    live_end: tl.tensor


class Sharing(NamedTuple):
    """What a worker's record adds under `Mode.sharing`."""

    turn: tl.tensor  # From this record on, its pieces are those of the second run,
    jump: tl.tensor  # which lies so much further on, or back.
    shared_rows: tl.tensor  # Of the whole step.


@triton.jit
def partial_of(lane: tl.tensor, opens_block: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """A worker leaves at most two partials: the block that it continues, and the one that it opens.

    Workers that pass a block on to one another have consecutive lanes.
    """
    return (2 * lane + opens_block) * BLOCK_ROWS


@triton.jit
def nth_partial(first_partial: tl.tensor, index: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    return first_partial + partial_of(index, index == 0, BLOCK_ROWS) - BLOCK_ROWS


@triton.jit
def this_worker(batch: Batch) -> Worker:
    return read_worker(batch.plan, tl.program_id(0))


@triton.jit
def read_worker(plan: tl.tensor, worker: tl.tensor) -> Worker:
    return Worker(*read_record(plan + worker * RECORD, 4))


@triton.jit
def read_split_block(plan: tl.tensor, worker: tl.tensor, total_rows: tl.tensor, ROWS: tl.constexpr) -> SplitBlock:
    row, rows, first_partial, pieces, share = read_record(plan + worker * RECORD + 4, 5)
    return SplitBlock(row, _inside(row, tl.minimum(rows, ROWS), total_rows), first_partial, pieces, share)


@triton.jit
def read_sharing(plan: tl.tensor, worker: tl.tensor) -> Sharing:
    return Sharing(*read_record(plan + worker * RECORD + 9, 3))


@triton.jit
def read_piece(batch: Batch, record: tl.tensor) -> Piece:
    if batch.mode.sharing:
        sharing = read_sharing(batch.plan, tl.program_id(0))
        record += tl.where(record < sharing.turn, 0, sharing.jump)
    if batch.mode.invariant:
        block, begin, end, partial = read_record(batch.plan + record * SPLIT_RECORD, 4)
        request, row, rows, _, _, length, causal_offset, _ = read_record(batch.plan + block * RECORD, 8)
    else:
        request, row, rows, begin, end, length, causal_offset, partial = read_record(batch.plan + record * RECORD, 8)
    inside = _inside(row, rows, batch.total_rows)
    if batch.mode.sharing:
        inside = tl.where(row < GROUP_ROW, inside, rows)
    return Piece(request, row, inside, begin, end, length, causal_offset, partial)


@triton.jit
def write_worker(plan: tl.tensor, index: tl.tensor, worker: Worker, live: tl.tensor = None) -> None:
    write_record(plan + index * RECORD, worker, live)


@triton.jit
def write_split_block(plan: tl.tensor, worker: tl.tensor, block: SplitBlock, live: tl.tensor = None) -> None:
    write_record(plan + worker * RECORD + 4, block, live)


@triton.jit
def write_sharing(plan: tl.tensor, worker: tl.tensor, sharing: Sharing) -> None:
    write_record(plan + worker * RECORD + 9, sharing, None)


@triton.jit
def write_piece(plan: tl.tensor, record: tl.tensor, piece: Piece, live: tl.tensor = None) -> None:
    write_record(plan + record * RECORD, piece, live)


@triton.jit
def write_fixed_split(plan: tl.tensor, record: tl.tensor, split: FixedSplit, live: tl.tensor) -> None:
    write_record(plan + record * SPLIT_RECORD, split, live)


@triton.jit
def tile_at(batch: Batch, piece: Piece, tile: tl.tensor) -> tl.tensor:
    """Which of its request's tiles a piece means. After each stripe, a fixed split skips those of the others."""
    if batch.mode.invariant:
        tile = ((-piece.begin + tile).to(tl.uint32) // STRIPE).to(tl.int32) * ((STRIPED - 1) * STRIPE) + tile
    return tile


@triton.jit
def by_list(piece: Piece) -> tuple[Piece, Piece]:
    """Its part of the token's own list, and that of the extra one. Either may have no tiles."""
    request, row, rows, begin, end, length, own_length, partial = piece
    tiles = tl.cdiv(own_length, TILE)
    own = Piece(request, row, rows, begin, tl.minimum(end, tiles), own_length, 0, partial)
    return own, Piece(request, row, rows, tl.maximum(begin - tiles, 0), end - tiles, length - tiles * TILE, 0, partial)


@triton.jit
def pages_of(batch: Batch, piece: Piece) -> tl.tensor:
    """The request's row of the page table."""
    return batch.page_table + piece.request.to(tl.int64) * batch.table_stride


@triton.jit
def _inside(row: tl.tensor, rows: tl.tensor, total_rows: tl.tensor) -> tl.tensor:
    """The host cannot see the query offsets, so a query that is too short for them is caught here."""
    return tl.minimum(rows, total_rows - row)


@triton.jit
def read_record(fields: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for index in tl.static_range(COUNT):
        values = values + (tl.load(fields + index),)
    return values


@triton.jit
def write_record(fields: tl.tensor, values: tl.tuple, live: tl.tensor | None) -> None:
    for index in tl.static_range(len(values)):
        tl.store(fields + index, values[index], live)
