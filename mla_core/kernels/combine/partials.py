"""Merges one head's rows, for a kernel that projects them next. Triton and Gluon both call it: it creates no tensor.

A program has `LANES` lanes, and gives each of its tokens an equal number. A token's lanes take its partials in turn.
Their sums are never added up: the projection is linear, so each goes through it as a row of its own.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import operands, pieces, softmax
from mla_core.kernels.common.numerics import narrow
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pieces import RECORD
from mla_core.kernels.common.rows import row_start
from mla_core.kernels.common.shared_rows import SHARED_RECORD, SharedRow
from mla_core.kernels.common.softmax import Softmax

LANES = tl.constexpr(8)
COUNT_SHIFT = tl.constexpr(20)  # A run is one number, so that one reduction finds it: its length, then its first row.


class MergeConfig(NamedTuple):
    workers: int
    search: int  # Records that are searched at a time: a power of two, and at least `workers`.
    block_rows: int
    sharing: bool
    lanes: int  # For each token.
    loads: int  # The partials that a lane has in flight.


class Lanes(NamedTuple):
    """What each lane works on. All have one shape, which broadcasts against the columns."""

    token: tl.tensor
    turn: tl.tensor  # Among its token's lanes.
    own: tl.tensor  # The run of partials over its request's own keys, or 0,
    group: tl.tensor  # and that over its group's.


@triton.jit
def find_runs(
    plan: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    record: tl.tensor,
    height: tl.tensor,
    config: MergeConfig,
) -> tuple[tl.tensor, tl.tensor]:
    """The runs of a column of tokens. The plan lists partials by blocks, so this searches it, by the row `record`.

    `height` is the most rows that the attention kernel computes of a block.
    """
    row, total_rows = token * heads + head, tokens * heads
    block = pieces.read_split_block(plan, tl.minimum(record, config.workers - 1), total_rows, height)
    listed = pieces.read_sharing(plan, 0).shared_rows // heads if config.sharing else 0
    inside = row - block.row
    own = _pick((inside >= 0) & (inside < block.rows), block.first_partial + inside, block.pieces)
    group = own * 0
    if config.sharing:  # Members bring whole tokens, so the table goes round the heads as the query does.
        for first in range(0, listed, config.search):
            place = tl.minimum(first + record, listed - 1) * heads + head
            shared = SharedRow(*pieces.read_record(plan + config.workers * RECORD + place * SHARED_RECORD, 5))
            found = (shared.row == row) & (row < total_rows)
            own += _pick(found, shared.own_partial, shared.own_pieces)
            group += _pick(found, shared.group_partial, shared.group_pieces)
    return own, group


@triton.jit
def merge_lanes(
    attended: Output,
    worker: pieces.Worker,
    heads: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    lanes: Lanes,
    column: tl.tensor,
    writes_lse: tl.tensor,
    config: MergeConfig,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row is `sums * share * scale + whole`, over its lanes. `whole` is the result of a block in one piece."""
    row, leads = lanes.token * heads + head, (lanes.turn == 0) & (lanes.token < tokens)
    is_whole = leads & (lanes.own == 0) & (row >= worker.live_begin) & (row < worker.live_end)
    whole = tl.load(row_start(attended.result, lanes.token, head) + column, is_whole, 0.0).to(tl.float32)
    state, sums = _sum_lanes(attended, lanes, column, config)

    BY_TOKEN: tl.constexpr = (LANES // config.lanes, config.lanes)
    top, weights = softmax.of_partials(state.row_max.reshape(BY_TOKEN))
    merged = Softmax(top.row_max, tl.sum(state.row_sum.reshape(BY_TOKEN) * weights, 1)[:, None])
    is_merged = (leads & ~is_whole & writes_lse).reshape(BY_TOKEN)
    operands.finish_lse(attended, row.reshape(BY_TOKEN), softmax.log2_sum(merged), is_merged)
    return sums, (weights * softmax.normaliser(merged.row_sum)).reshape(row.shape), whole


@triton.jit
def in_two_terms(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x` rounded, and what that lost. The product is too small to cost anything, so a merged latent keeps its bits."""
    rounded = narrow(x, DTYPE)
    return rounded, narrow(x - rounded.to(tl.float32), DTYPE)


@triton.jit
def _sum_lanes(attended: Output, lanes: Lanes, column: tl.tensor, config: MergeConfig) -> tuple[Softmax, tl.tensor]:
    """Each lane's softmax over its partials, and their weighted sum. No lane needs another's."""
    STEP: tl.constexpr = config.lanes * config.loads
    top, total = softmax.begin((lanes.turn * 0).to(tl.float32), True)
    sums, end = total + column * 0, _longest(lanes.own)
    if config.sharing:
        turn = tl.cdiv(end, STEP) * STEP
        end = turn + _longest(lanes.group)
    for first in range(0, end, STEP):
        run, nth = lanes.own, first + lanes.turn
        if config.sharing:
            run, nth = tl.where(first < turn, run, lanes.group), tl.where(first < turn, nth, nth - turn)
        lses, parts = _load_partials(attended, run, nth, column, config)
        before = top
        for load in tl.static_range(config.loads):
            top = tl.maximum(top, lses[load])
        total, sums = total * tl.exp2(before - top), sums * tl.exp2(before - top)
        for load in tl.static_range(config.loads):
            weight = tl.exp2(lses[load] - top)
            total, sums = total + weight, sums + parts[load].to(tl.float32) * weight
    return Softmax(top, total), sums


@triton.jit
def _load_partials(
    attended: Output, run: tl.tensor, nth: tl.tensor, column: tl.tensor, config: MergeConfig
) -> tuple[tl.tuple, tl.tuple]:
    """From the `nth` on. All but a run's first lie at equal distances, and so share one address register."""
    APART: tl.constexpr = 2 * config.lanes * config.block_rows
    first, left = run - (run >> COUNT_SHIFT << COUNT_SHIFT), (run >> COUNT_SHIFT) - nth
    lses: tl.tuple = ()
    parts: tl.tuple = ()
    for load in tl.static_range(config.loads):
        partial = pieces.nth_partial(first, nth + (config.lanes if load > 0 else 0), config.block_rows)
        skip, present = max(load - 1, 0) * APART, left > load * config.lanes
        lses = lses + (tl.load(operands.partial_lse(attended, partial) + skip, present, float("-inf")),)
        parts = parts + (
            tl.load(operands.partial_values(attended, partial, column) + skip * attended.width, present, 0.0),
        )
    return lses, parts


@triton.jit
def _longest(runs: tl.tensor) -> tl.tensor:
    return tl.max(runs.reshape(LANES), 0) >> COUNT_SHIFT


@triton.jit
def _pick(found: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """For each row, the run on which all its finds agree, or 0."""
    return tl.max(tl.where(found, count << COUNT_SHIFT | first, 0), 1)
