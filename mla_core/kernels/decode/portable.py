"""Absorbed attention over the cache, for any GPU, width, page size and layout."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks, operands, pieces, softmax
from mla_core.kernels.common.keys import Keys, find_keys, load_group, load_keys
from mla_core.kernels.common.numerics import dot, narrow, widen
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.pieces import TILE, Batch, Mode, Piece


class PortableConfig(NamedTuple):
    rows: int
    keys: int  # For each step of the loop; divides the plan's tile.
    warps: int
    stages: int
    registers: int | None  # For each thread. Only NVIDIA's compiler is told.


@triton.jit(do_not_specialize=Batch._fields)
def portable_decode(
    plan: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    heads: tl.tensor,
    total_rows: tl.tensor,
    tree: tl.tensor | None,
    slots: tl.tensor | None,
    mode: Mode,
    query: Query,
    pool: Pool,
    out: Output,
    config: PortableConfig,
) -> None:
    batch = Batch(plan, page_table, table_stride, heads, total_rows, tree, slots, mode)
    worker = pieces.this_worker(batch)
    await_previous_kernel()
    for record in range(worker.first, worker.last):
        _attend(batch, pieces.read_piece(batch, record), query, pool, out, config)
    admit_next_kernel()


@triton.jit
def _attend(batch: Batch, piece: Piece, query: Query, pool: Pool, out: Output, config: PortableConfig) -> None:
    dtype: tl.constexpr = out.partials.dtype.element_ty
    GROUPS: tl.constexpr = pool.scales.width if pool.scales.width > 0 else 1  # Of columns that share a scale.
    WIDTH: tl.constexpr = pool.latent.width // GROUPS
    row, column = tl.arange(0, config.rows), tl.arange(0, WIDTH)[None, :]
    latent_rows, rope_rows = operands.query_addresses(query, batch, piece.row + row)
    q_latents: tl.tuple = ()
    sums: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        q_latents = q_latents + (_load(latent_rows + group * WIDTH + column, (row < piece.rows)[:, None], dtype),)
        sums = sums + (tl.zeros([config.rows, WIDTH], tl.float32),)
    if pool.rope.width > 0:
        q_rope = _load(rope_rows + tl.arange(0, pool.rope.width)[None, :], (row < piece.rows)[:, None], dtype)
    sight, scale = masks.sight_of(batch, piece, row), operands.score_scale(query, pool)

    state = softmax.begin(tl.zeros([config.rows], tl.float32))
    for start in range(piece.begin * TILE, tl.minimum(piece.end * TILE, piece.length), config.keys):
        key = tl.arange(0, config.keys)
        run = find_keys(batch, piece, pool, start, key[:, None])
        latents, scales = _load_latents(pool, run, GROUPS, dtype)
        scores = tl.zeros([config.rows, config.keys], tl.float32)
        if pool.rope.width > 0:
            scores = dot(q_rope, load_keys(pool, pool.rope, run.page, run.token, run.live, dtype).T, scores)
        scores = _add_scores(scores, q_latents, latents, scales)
        if batch.slots is not None:
            scores = masks.hide_unlisted(scores, masks.ceilings(run.live.T))
        else:
            scores = masks.hide_unseen(scores, batch, piece, sight, start, key)
        state, weights, decay = softmax.update(state, scores, scale)
        sums = _add_values(sums, decay, weights, latents, scales)

    for group in tl.static_range(GROUPS):
        means = sums[group] * softmax.normaliser(state.total)[:, None]
        operands.store_values(out, batch, piece, row[:, None], group * WIDTH + column, means, pool.scale)
    operands.store_lse(out, piece, row, softmax.log2_sum(state))


@triton.jit
def _load_latents(pool: Pool, run: Keys, GROUPS: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """Each group's values, and any scales that they still need.

    A packed value times its scale is too fine for bfloat16, and a weight times a scale too small for float16.
    """
    latents: tl.tuple = ()
    scales: tl.tuple = ()
    if GROUPS == 1:
        latents = (load_keys(pool, pool.latent, run.page, run.token, run.live, dtype),)
    else:
        for group in tl.static_range(GROUPS):
            values, scale = load_group(pool, run, group)
            if dtype == tl.bfloat16:
                scales = scales + (scale.T,)
            else:
                values = values.to(tl.float32) * scale
            latents = latents + (narrow(values, dtype),)
    return latents, scales


@triton.jit
def _add_scores(scores: tl.tensor, q_latents: tl.tuple, latents: tl.tuple, scales: tl.tuple) -> tl.tensor:
    for group in tl.static_range(len(latents)):
        if len(scales) > 0:
            scores += dot(q_latents[group], latents[group].T, tl.zeros_like(scores)) * scales[group]
        else:
            scores = dot(q_latents[group], latents[group].T, scores)
    return scores


@triton.jit
def _add_values(sums: tl.tuple, decay: tl.tensor, weights: tl.tensor, latents: tl.tuple, scales: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for group in tl.static_range(len(sums)):
        own = narrow(weights * scales[group] if len(scales) > 0 else weights, latents[group].dtype)
        added = added + (dot(own, latents[group], sums[group] * decay[:, None]),)
    return added


@triton.jit
def _load(pointers: tl.tensor, live: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(widen(tl.load(pointers, live, 0)), dtype)
