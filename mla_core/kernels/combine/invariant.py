"""Finishes a wave of a batch-invariant call: merges each row's partials, in an order that nothing else affects."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import operands, pieces, softmax
from mla_core.kernels.common.numerics import scalar
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.plan.invariant import MAX_SPLITS


class InvariantCombineConfig(NamedTuple):
    columns: int  # For each program.
    lanes: int  # Partials that are loaded at once. Split s is always summed in lane `s % lanes`.


@triton.jit(do_not_specialize=["plan", "heads", "first_row", "wave_rows"])
def combine_invariant(
    plan: tl.tensor,
    heads: tl.tensor,
    split_counts: tl.tensor,
    first_row: tl.tensor,
    wave_rows: tl.tensor,
    out: Output,
    scale: tl.tensor,
    config: InvariantCombineConfig,
) -> None:
    """The grid is the wave's rows by strips of columns. A row of no request has no partials, which makes it 0."""
    admit_next_kernel()
    row, worker = first_row + tl.program_id(0), pieces.read_worker(plan, 0)
    count = tl.load(split_counts + row // heads, (row >= worker.live_begin) & (row < worker.live_end), 0)
    column = (tl.program_id(1) * config.columns + tl.arange(0, config.columns))[None, :]
    await_previous_kernel()

    split = tl.arange(0, MAX_SPLITS)[None, :]
    lses = tl.load(operands.partial_lse(out, split * wave_rows + tl.program_id(0)), split < count, float("-inf"))
    state, _ = softmax.of_partials(lses)
    sums = tl.zeros([config.lanes, config.columns], tl.float32)
    for first in range(0, count, config.lanes):
        lane = first + tl.arange(0, config.lanes)[:, None]
        partial = lane * wave_rows + tl.program_id(0)
        output = tl.load(operands.partial_values(out, partial, column), lane < count, 0.0)
        lse = tl.load(operands.partial_lse(out, partial), lane < count, float("-inf"))
        sums += output.to(tl.float32) * tl.exp2(lse - state.row_max)
    real = tl.sum(sums, 0)[None, :] * (softmax.normaliser(state.row_sum) * scalar(scale))
    operands.finish_values(out, heads, row, column, real, True)
    zero = tl.zeros([1, 1], tl.int32)  # Triton 3.9's interpreter cannot broadcast a scalar mask.
    operands.finish_lse(out, row + zero, softmax.log2_sum(state), tl.program_id(1) == zero)
