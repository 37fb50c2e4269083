"""Finishes a decode call: merges the blocks that the plan split, and clears the rows of no request.

A block in n pieces is merged by n - 1 groups of programs, so each program reads as much as any other, in one round
trip, whether it merges many rows of 2 pieces or a few columns of 132. Its tile is [vectors, pieces, 8 columns].
A row that shares a prefix has the partials of two blocks, and is merged by itself.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import operands, pieces, softmax
from mla_core.kernels.common.numerics import scalar
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.pieces import SplitBlock, Worker
from mla_core.kernels.common.shared_rows import read_shared_row

VECTOR = tl.constexpr(8)


class SharedTile(NamedTuple):
    """What a program loads at once of a shared row."""

    vectors: int  # Or all of a narrower row's.
    pieces: int


class CombineConfig(NamedTuple):
    vectors: int  # In a program's tile.
    rows: int  # The most that the attention kernel computes of a block.
    block_rows: int
    levels: int  # A block has at most 2**levels pieces.
    warps: int
    registers: int
    shared_tiles: tuple[SharedTile, SharedTile, SharedTile]  # For rows in few, more and many pieces.
    shared_steps: tuple[int, int]  # The pieces at which "more" and "many" begin.


class Indices(NamedTuple):
    """Indices, shaped `[vectors, 1]`, `[1, pieces]` and `[1, 1, 8]`."""

    vector: tl.tensor
    piece: tl.tensor
    column: tl.tensor


@triton.jit
def combine(
    plan: tl.tensor,
    heads: tl.tensor,
    total_rows: tl.tensor,
    out: Output,
    scale: tl.tensor,
    config: CombineConfig,
    make_indices: tl.constexpr,
    SHARING: tl.constexpr,
) -> None:
    """The grid is workers by some programs: at best as many as load two blocks between them.

    Triton and Gluon each bring their own `make_indices(vectors, pieces)`.
    """
    admit_next_kernel()
    worker = pieces.read_worker(plan, tl.program_id(0))
    block = pieces.read_split_block(plan, tl.program_id(0), total_rows, config.rows)
    if SHARING:
        rows = pieces.read_sharing(plan, tl.program_id(0)).shared_rows
    for level in tl.static_range(config.levels):
        if (block.pieces > 1 << level) & (block.pieces <= 2 << level):
            _merge(heads, out, scale, block, make_indices(config.vectors >> level + 1, 2 << level), config, SHARING)
    if SHARING and rows > 0:
        # The fewer the shared rows, the more workers have a piece of each. A request's own keys add about two.
        expected, where = tl.num_programs(0) * config.block_rows // rows + 2, (plan, rows, heads, total_rows)
        if expected < config.shared_steps[0]:
            _merge_shared(*where, out, scale, _shared_indices(make_indices, config.shared_tiles[0], out.width), config)
        elif expected < config.shared_steps[1]:
            _merge_shared(*where, out, scale, _shared_indices(make_indices, config.shared_tiles[1], out.width), config)
        else:
            _merge_shared(*where, out, scale, _shared_indices(make_indices, config.shared_tiles[2], out.width), config)
    _clear_padding(heads, total_rows, out, worker, make_indices(out.width // VECTOR, 1))
    # Programs with nothing to do leave early and make room. One stays: this kernel must not end before the last.
    if tl.program_id(0) + tl.program_id(1) == 0:
        await_previous_kernel()


@triton.jit
def _merge(
    heads: tl.tensor,
    out: Output,
    scale: tl.tensor,
    block: SplitBlock,
    index: Indices,
    config: CombineConfig,
    SHARING: tl.constexpr,
) -> None:
    """Under sharing the grid suits a usual request, but the attention kernel takes any."""
    first, end = (
        (tl.program_id(1) * (block.pieces - 1) + block.share) * index.vector.shape[0],
        block.rows * (out.width // VECTOR),
    )
    if SHARING:
        for vector in range(first, end, tl.num_programs(1) * (block.pieces - 1) * index.vector.shape[0]):
            _merge_vectors(heads, out, scale, block, index, index.vector + vector, config.block_rows)
    elif first < end:
        _merge_vectors(heads, out, scale, block, index, index.vector + first, config.block_rows)


@triton.jit
def _merge_vectors(
    heads: tl.tensor,
    out: Output,
    scale: tl.tensor,
    block: SplitBlock,
    index: Indices,
    vector: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    PER_ROW: tl.constexpr = out.width // VECTOR
    row, start = (vector.to(tl.uint32) // PER_ROW).to(tl.int32), (vector & PER_ROW - 1) * VECTOR
    partial, live = pieces.nth_partial(block.first_partial, index.piece, BLOCK_ROWS) + row, row < block.rows
    present, column = live & (index.piece < block.pieces), start[:, :, None] + index.column
    await_previous_kernel()
    lses = tl.load(operands.partial_lse(out, partial), present, float("-inf"))
    parts = tl.load(operands.partial_values(out, partial[:, :, None], column), present[:, :, None], 0.0)

    state, weights = softmax.of_partials(lses)
    weights *= softmax.normaliser(state.row_sum) * scalar(scale)
    real = tl.sum(parts.to(tl.float32) * weights[:, :, None], 1)[:, None, :]
    operands.finish_values(out, heads, (block.row + row)[:, :, None], column, real, live[:, :, None])
    operands.finish_lse(out, block.row + row, softmax.log2_sum(state), live & (start == 0))


@triton.jit
def _shared_indices(make_indices: tl.constexpr, tile: SharedTile, WIDTH: tl.constexpr) -> Indices:
    return make_indices(min(WIDTH // VECTOR, tile.vectors), tile.pieces)


@triton.jit
def _merge_shared(
    plan: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    total_rows: tl.tensor,
    out: Output,
    scale: tl.tensor,
    index: Indices,
    config: CombineConfig,
) -> None:
    """Each program takes a run of strips of the shared `rows`. Partials go through the softmax as keys would."""
    BLOCK_ROWS: tl.constexpr = config.block_rows
    STRIPS: tl.constexpr = out.width // VECTOR // index.vector.shape[0]
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    run = tl.cdiv(rows * STRIPS, tl.num_programs(0) * tl.num_programs(1))
    for strip in range(program * run, tl.minimum(program * run + run, rows * STRIPS)):
        shared = read_shared_row(plan, strip // STRIPS)
        row, count = shared.row + index.vector * 0, shared.own_pieces + shared.group_pieces
        start = (index.vector + strip * index.vector.shape[0]) * VECTOR % out.width
        column = start[:, :, None] + index.column
        state, sums = softmax.begin(tl.sum(row * 0, 1).to(tl.float32), True), (column * 0).to(tl.float32)
        await_previous_kernel()
        for first in range(0, tl.where(shared.row < total_rows, count, 0), index.piece.shape[1]):
            nth = first + index.piece + index.vector * 0
            own = pieces.nth_partial(shared.own_partial, nth, BLOCK_ROWS)
            group = pieces.nth_partial(shared.group_partial, nth - shared.own_pieces, BLOCK_ROWS)
            partial, present = tl.where(nth < shared.own_pieces, own, group), nth < count
            lses = tl.load(operands.partial_lse(out, partial), present, float("-inf"))
            parts = tl.load(operands.partial_values(out, partial[:, :, None], column), present[:, :, None], 0.0)
            state, weights, decay = softmax.update(state, lses, 1.0, tl.float32)
            added = tl.sum(parts.to(tl.float32) * weights[:, :, None], 1)[:, None, :]
            sums = sums * decay[:, None][:, :, None] + added
        real, live = sums * (softmax.normaliser(state.row_sum) * scalar(scale))[:, None][:, :, None], row < total_rows
        operands.finish_values(out, heads, row[:, :, None], column, real, live[:, :, None])
        operands.finish_lse(out, row, softmax.log2_sum(state)[:, None], live & (start == 0))


@triton.jit
def _clear_padding(heads: tl.tensor, total_rows: tl.tensor, out: Output, worker: Worker, one_row: Indices) -> None:
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    column = one_row.vector[:, :, None] * VECTOR + one_row.column
    live = tl.minimum(worker.live_end, total_rows) - tl.minimum(worker.live_begin, total_rows)
    for index in range(program, total_rows - live, tl.num_programs(0) * tl.num_programs(1)):
        await_previous_kernel()
        row = tl.where(index < worker.live_begin, index, index + live)
        operands.finish_values(out, heads, row, column, (column * 0).to(tl.float32), True)
        operands.finish_lse(out, row, float("-inf"), True)
