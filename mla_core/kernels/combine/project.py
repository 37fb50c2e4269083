"""Ends the absorbed path: multiplies each head's attended latents by its W_UV.

Both kernels load their strip of the matrix while attention ends. Whatever wrote it came before attention, which has
waited for it.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.combine.partials import Partials, PlanShape, find_partials, nth_of
from mla_core.kernels.common import operands, pieces, softmax
from mla_core.kernels.common.numerics import dot, narrow, scalar
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.projection import Matrices, ProjectionConfig, Strip, end_of, load_strip, multiply
from mla_core.kernels.common.rows import Rows, row_start
from mla_core.kernels.common.softmax import Softmax


class Lanes(NamedTuple):
    """How a row's partials are dealt to threads. They meet only once, after their last partial."""

    per_row: int
    loads: int  # That a lane has in flight.


@triton.jit(do_not_specialize=["tokens"])
def project_values(latents: Rows, w_uv: Matrices, out: Rows, tokens: tl.tensor, config: ProjectionConfig) -> None:
    """For latents that are merged already."""
    strip = load_strip(w_uv, tl.program_id(0), config)
    admit_next_kernel()
    await_previous_kernel()
    for first in range(strip.first_token, end_of(strip, tokens, config), config.tokens):
        token = first + tl.arange(0, config.tokens)[:, None]
        _store(out, token, token < tokens, strip, multiply(latents, token, token < tokens, strip, config), config)


@triton.jit(do_not_specialize=["plan", "tokens"])
def merge_and_project(
    plan: tl.tensor,
    tokens: tl.tensor,
    attended: Output,
    scale: tl.tensor,
    w_uv: Matrices,
    out: Rows,
    config: ProjectionConfig,
    lanes: Lanes,
    shape: PlanShape,
) -> None:
    """Stands in for the merge of a small batch. A program takes one tile of tokens, and each strip merges it again."""
    admit_next_kernel()
    strip = load_strip(w_uv, tl.program_id(0), config)
    token = strip.first_token + tl.arange(0, config.tokens)
    row, worker = token * config.heads + strip.head, pieces.read_worker(plan, 0)
    partials = find_partials(plan, config.heads, tokens * config.heads, strip.head, row, shape)
    is_live = (row >= worker.live_begin) & (row < worker.live_end) & (token < tokens)
    is_whole, column = is_live & (partials.pieces == 0), tl.arange(0, config.depth)[None, :]
    most = tl.max(partials.pieces)
    await_previous_kernel()

    whole = tl.load(row_start(attended.result, token[:, None], strip.head) + column, is_whole[:, None], 0.0)
    state, merged = _merge(attended, partials, most, scalar(scale), lanes, shape)
    latents = narrow(merged + whole.to(tl.float32), strip.matrix.dtype)
    values = dot(latents, strip.matrix, tl.zeros([config.tokens, config.columns], tl.float32))
    _store(out, token[:, None], token[:, None] < tokens, strip, values, config)
    is_first = tl.min(strip.column) == 0
    operands.finish_lse(attended, row, softmax.log2_sum(state), (token < tokens) & ~is_whole & is_first)


@triton.jit
def _merge(
    attended: Output, of_rows: Partials, most: tl.tensor, scale: tl.tensor, lanes: Lanes, shape: PlanShape
) -> tuple[Softmax, tl.tensor]:
    """Each row's softmax and real latent, which is 0 if it has no partial. The tile is [rows, lanes, columns]."""
    own, own_count, group, count = of_rows
    partials = Partials(own[:, None, None], own_count[:, None, None], group[:, None, None], count[:, None, None])
    lane, column = tl.arange(0, lanes.per_row)[None, :, None], tl.arange(0, attended.width)[None, None, :]
    top, total = softmax.begin(tl.zeros([own.shape[0], lanes.per_row, 1], tl.float32), True)
    sums = tl.zeros([own.shape[0], lanes.per_row, attended.width], tl.float32)
    for first in range(0, most, lanes.per_row * lanes.loads):
        lses: tl.tuple = ()
        parts: tl.tuple = ()
        before = top
        for load in tl.static_range(lanes.loads):
            nth = first + load * lanes.per_row + lane
            partial, present = nth_of(partials, nth, shape), nth < partials.pieces
            lses = lses + (tl.load(operands.partial_lse(attended, partial), present, float("-inf")),)
            parts = parts + (tl.load(operands.partial_values(attended, partial, column), present, 0.0),)
            top = tl.maximum(top, lses[load])
        decay = tl.exp2(before - top)
        total, sums = total * decay, sums * decay
        for load in tl.static_range(lanes.loads):
            weight = tl.exp2(lses[load] - top)
            total, sums = total + weight, sums + parts[load].to(tl.float32) * weight

    row_max = tl.max(top, 1, keep_dims=True)
    share = tl.exp2(top - row_max)
    row_sum = tl.sum(total * share, 1, keep_dims=True)
    merged = tl.sum(sums * (share * softmax.normaliser(row_sum) * scale), 1)
    return Softmax(row_max.reshape(own.shape), row_sum.reshape(own.shape)), merged


@triton.jit
def _store(
    out: Rows, token: tl.tensor, live: tl.tensor, strip: Strip, values: tl.tensor, config: ProjectionConfig
) -> None:
    target = row_start(out, token, strip.head) + strip.column
    tl.store(target, narrow(values, out.base.dtype.element_ty), live & (strip.column < config.width))
