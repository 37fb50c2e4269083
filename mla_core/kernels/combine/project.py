"""Ends the absorbed path: multiplies each head's attended latents by its W_UV.

Both kernels load their strip of the matrix while attention ends. Whatever wrote it came before attention, which has
waited for it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.combine.partials import LANES, Lanes, MergeConfig, find_runs, in_two_terms, merge_lanes
from mla_core.kernels.common import pieces
from mla_core.kernels.common.numerics import dot, narrow, scalar
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.projection import (
    Matrices,
    ProjectionConfig,
    address,
    load_strip,
    locate,
    multiply,
    prefetch_strip,
)
from mla_core.kernels.common.rows import Rows, row_start


@triton.jit(do_not_specialize=["tokens"])
def project_values(latents: Rows, w_uv: Matrices, out: Rows, tokens: tl.tensor, config: ProjectionConfig) -> None:
    """For latents that are merged already. Neighbouring programs take the same strip, and so find it in L2."""
    admit_next_kernel()
    tiles = tl.cdiv(tokens, config.tokens)
    tile, program = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    head, _, first_column = locate(program, config)
    token = tile * config.tokens + tl.arange(0, config.tokens)[:, None]
    column = first_column + tl.arange(0, config.columns)[None, :]
    if config.step == 0:
        strip = load_strip(w_uv, program, config)
        await_previous_kernel()
        values = multiply(latents, token, token < tokens, strip, config)
    else:
        if tile == 0:
            prefetch_strip(w_uv, program, config)
        await_previous_kernel()
        values = tl.zeros([config.tokens, config.columns], tl.float32)
        for first in range(0, config.depth, config.step):
            inner = first + tl.arange(0, config.step)
            rows = tl.load(row_start(latents, token, head) + inner[None, :], token < tokens, 0.0)
            values = dot(rows, tl.load(address(w_uv, head, inner[:, None], column), column < config.width, 0.0), values)
    _store(out, tokens, token, head, column, values, config)


@triton.jit(do_not_specialize=["plan", "tokens", "height"])
def portable_project(
    plan: tl.tensor,
    tokens: tl.tensor,
    height: tl.tensor,
    attended: Output,
    scale: tl.tensor,
    w_uv: Matrices,
    out: Rows,
    config: ProjectionConfig,
    merge: MergeConfig,
) -> None:
    """Stands in for the merge of a small batch. A program takes a few tokens, and each strip merges them again."""
    admit_next_kernel()
    strip, lane = load_strip(w_uv, tl.program_id(0), config), tl.arange(0, LANES)[:, None]
    head, tile, first_column = locate(tl.program_id(0), config)
    token, worker = tile * config.tokens + lane // merge.lanes, pieces.read_worker(plan, 0)
    own, group = find_runs(plan, config.heads, tokens, head, token, tl.arange(0, merge.search)[None, :], height, merge)
    await_previous_kernel()

    lanes, inner = Lanes(token, lane % merge.lanes, own[:, None], group[:, None]), tl.arange(0, config.depth)[None, :]
    leads = first_column == 0
    sums, share, whole = merge_lanes(attended, worker, config.heads, tokens, head, lanes, inner, leads, merge)
    high, low = in_two_terms((sums * (share * scalar(scale)) + whole).T, strip.matrix.dtype)
    products = dot(strip.matrix.T, high, dot(strip.matrix.T, low, tl.zeros([config.columns, LANES], tl.float32)))
    values = tl.sum(products.reshape(config.columns, config.tokens, merge.lanes), 2).T
    _store(out, tokens, tile * config.tokens + tl.arange(0, config.tokens)[:, None], head, strip.column, values, config)


@triton.jit
def _store(
    out: Rows,
    tokens: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    config: ProjectionConfig,
) -> None:
    live = (token < tokens) & (column < config.width)
    tl.store(row_start(out, token, head) + column, narrow(values, out.base.dtype.element_ty), live)
