"""Finishes a decode call: merges the blocks that the plan cut, and clears the rows of no request.

A block in n pieces is merged by n - 1 groups of programs, so each program reads about as much as any other,
whether it merges many rows of 2 pieces or a few columns of 132.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels import operands, pieces, softmax
from mla_core.kernels.numerics import scalar
from mla_core.kernels.operands import Output
from mla_core.kernels.overlap import admit_next_kernel, await_previous_kernel
from mla_core.kernels.pieces import Batch, Cut, Worker

VECTOR = tl.constexpr(8)  # Columns that a thread loads at once.


class CombineConfig(NamedTuple):
    programs: int  # For each worker.
    volume: int  # Values that a program loads at once.
    levels: int  # A block has at most 2**levels pieces.
    warps: int


@triton.jit(do_not_specialize=Batch._fields)
def combine_pieces(
    plan: tl.tensor, heads: tl.tensor, total_rows: tl.tensor, out: Output, scale: tl.tensor, config: CombineConfig
) -> None:
    batch = Batch(plan, None, None, heads, total_rows)
    admit_next_kernel()
    worker, cut = pieces.read_worker(batch, tl.program_id(1)), pieces.read_cut(batch, tl.program_id(1))
    await_previous_kernel()
    for level in tl.static_range(config.levels):
        if (cut.pieces > 1 << level) & (cut.pieces <= 2 << level):
            _merge(batch, out, scale, cut, config, 2 << level)
    _clear_padding(batch, out, worker, config)


@triton.jit
def _merge(batch: Batch, out: Output, scale: tl.tensor, cut: Cut, config: CombineConfig, PIECES: tl.constexpr) -> None:
    """The tile is [vectors of the block, pieces, columns of a vector]."""
    VECTORS: tl.constexpr = config.volume // PIECES // VECTOR
    PER_ROW: tl.constexpr = out.width // VECTOR
    piece = tl.arange(0, PIECES)[None, :, None]
    partial = pieces.nth_partial(cut, piece)
    program, programs = cut.share * config.programs + tl.program_id(0), (cut.pieces - 1) * config.programs
    for start in range(program * VECTORS, cut.rows * PER_ROW, programs * VECTORS):
        vector = start + tl.arange(0, VECTORS)[:, None, None]
        row, column = vector // PER_ROW, vector % PER_ROW * VECTOR + tl.arange(0, VECTOR)[None, None, :]
        live = row < cut.rows
        present = live & (piece < cut.pieces)
        lse = tl.load(operands.partial_lse(out, partial, row), present, float("-inf"))
        means = tl.load(operands.partial_values(out, partial, row) + column, present, 0.0)
        reference = tl.maximum(tl.max(lse, 1, keep_dims=True), -1e30)
        weights = tl.exp2(lse - reference)
        total = tl.sum(weights, 1, keep_dims=True)
        merged = tl.sum(means.to(tl.float32) * weights, 1, keep_dims=True)
        operands.finish_values(
            out, batch, cut.row + row, column, merged * (softmax.normaliser(total) * scalar(scale)), live
        )
        operands.finish_lse(
            out, cut.row + row, softmax.log2_sum(softmax.Softmax(reference, total)), live & (vector % PER_ROW == 0)
        )


@triton.jit
def _clear_padding(batch: Batch, out: Output, worker: Worker, config: CombineConfig) -> None:
    program = tl.program_id(1) * config.programs + tl.program_id(0)
    column = tl.arange(0, out.width)
    live = worker.live_end - worker.live_begin
    for index in range(program, batch.total_rows - live, tl.num_programs(1) * config.programs):
        row = tl.where(index < worker.live_begin, index, index + live)
        operands.finish_values(out, batch, row, column, tl.zeros([out.width], tl.float32), True)
        operands.finish_lse(out, row, float("-inf"), True)
