"""Absorbed attention over the cache, for any GPU, width, page size and layout."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks, operands, pieces, softmax
from mla_core.kernels.common.keys import Keys, find_keys, is_valid, load_group, load_keys, prefetch_keys
from mla_core.kernels.common.numerics import dot, narrow, widen_once
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel, publish
from mla_core.kernels.common.pieces import TILE, Batch, Mode, Piece
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.lists import Lists, plan_lists


class PortableDecodeConfig(NamedTuple):
    rows: int
    few_rows: int  # Pieces of up to so many take cheaper products, among others of `rows`. 0 for none.
    keys: int  # For each step of the loop; divides the plan's tile.
    warps: int
    stages: int
    registers: int | None  # For each thread. Only NVIDIA's compiler is told.
    prefetch: bool = False  # Whether the next step's keys are brought into L2 during this one.


@triton.jit(do_not_specialize=Batch._fields + Lists._fields)
def portable_decode(
    plan: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    heads: tl.tensor,
    total_rows: tl.tensor,
    tree: tl.tensor | None,
    capacity: tl.tensor,
    mode: Mode,
    lengths: tl.tensor | None,
    width: tl.tensor | None,
    planning: PlanConfig | None,
    query: Query,
    pool: Pool,
    out: Output,
    config: PortableDecodeConfig,
) -> None:
    if mode.sparse:
        plan_lists(plan, heads, total_rows, mode, Lists(lengths, width), planning, tl.arange(0, 256))
        tl.debug_barrier()
    # Assigned to a name, a tuple would lose its compile-time constants.
    _run(Batch(plan, page_table, table_stride, heads, total_rows, tree, capacity, mode), query, pool, out, config)


@triton.jit
def _run(batch: Batch, query: Query, pool: Pool, out: Output, config: PortableDecodeConfig) -> None:
    worker = pieces.this_worker(batch)
    await_previous_kernel()
    for record in range(worker.first, worker.last):
        piece = pieces.read_piece(batch, record)
        if config.few_rows > 0 and piece.rows <= config.few_rows:
            _attend(batch, piece, query, pool, out, config, config.few_rows)
        else:
            _attend(batch, piece, query, pool, out, config, config.rows)
    if batch.mode.sparse:  # The merge reads the plan before it waits.
        publish()
    admit_next_kernel()


@triton.jit
def _attend(
    batch: Batch, piece: Piece, query: Query, pool: Pool, out: Output, config: PortableDecodeConfig, ROWS: tl.constexpr
) -> None:
    dtype: tl.constexpr = out.partials.dtype.element_ty
    # A value times a scale of one byte is exact in bfloat16. A float32 scale is kept apart, with its group of columns.
    GROUPS: tl.constexpr = pool.scales.width if pool.scales.width > 0 and pool.scales.element == "float32" else 1
    WIDTH: tl.constexpr = pool.latent.width // GROUPS
    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    latent_rows, rope_rows = operands.query_addresses(query, batch, piece.row + row)
    q_latents: tl.tuple = ()
    sums: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        q_latents = q_latents + (_load(latent_rows + group * WIDTH + column, (row < piece.rows)[:, None], dtype),)
        sums = sums + (tl.zeros([ROWS, WIDTH], tl.float32),)
    if pool.rope.width > 0:
        q_rope = _load(rope_rows + tl.arange(0, pool.rope.width)[None, :], (row < piece.rows)[:, None], dtype)
    mask, scale = masks.row_mask(batch, piece, row), operands.score_scale(query, pool.scale)

    valid = is_valid(batch, piece, pool, tl.arange(0, 1024), ROWS)
    operands.void_rows_past(out, batch, piece, tl.arange(0, out.width), ROWS)
    state = softmax.begin(tl.zeros([ROWS], tl.float32), valid)
    for count in range(piece.begin * TILE, tl.minimum(piece.end * TILE, piece.length), config.keys):
        key, start = tl.arange(0, config.keys), count
        if batch.mode.invariant:
            start = (pieces.tile_at(batch, piece, count // TILE) - count // TILE) * TILE + count
        run = find_keys(batch, piece, pool, start, key[:, None])
        if config.prefetch:
            page, token, live = find_keys(batch, piece, pool, start + config.keys, key[:, None])
            live &= count + config.keys < piece.end * TILE
            prefetch_keys(pool, Keys(page, token, live), tl.arange(0, 8)[None, :], 8)
        latents, scales = _load_latents(pool, run, GROUPS, dtype)
        scores = tl.zeros([ROWS, config.keys], tl.float32)
        if pool.rope.width > 0:
            scores = dot(q_rope, load_keys(pool, pool.rope, run.page, run.token, run.live, dtype).T, scores)
        scores = _add_scores(scores, q_latents, latents, scales)
        if batch.mode.sparse:
            scores = masks.hide_unlisted(scores, masks.validity(run.live.T))
        else:
            scores = masks.hide_unseen(scores, batch, piece, mask, start, key)
        state, probs, decay = softmax.update(state, scores, scale, dtype)
        sums = _add_values(sums, decay, probs, latents, scales)

    for group in tl.static_range(GROUPS):
        output = sums[group] * softmax.normaliser(state.row_sum)[:, None]
        operands.store_values(out, batch, piece, row[:, None], group * WIDTH + column, output, pool.scale)
    operands.store_lse(out, piece, row, softmax.log2_sum(state))


@triton.jit
def _load_latents(pool: Pool, run: Keys, GROUPS: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """Each group's stored values, and their scales if those are kept apart. No scale is rounded into a score."""
    latents: tl.tuple = ()
    scales: tl.tuple = ()
    if GROUPS == 1:
        latents = (load_keys(pool, pool.latent, run.page, run.token, run.live, dtype),)
    else:
        for group in tl.static_range(GROUPS):
            values, scale = load_group(pool, run, group, dtype)
            latents, scales = latents + (values,), scales + (scale,)
    return latents, scales


@triton.jit
def _add_scores(scores: tl.tensor, q_latents: tl.tuple, latents: tl.tuple, scales: tl.tuple) -> tl.tensor:
    for group in tl.static_range(len(latents)):
        if len(scales) > 0:
            scores += dot(q_latents[group], latents[group].T, tl.zeros_like(scores)) * scales[group].T
        else:
            scores = dot(q_latents[group], latents[group].T, scores)
    return scores


@triton.jit
def _add_values(sums: tl.tuple, decay: tl.tensor, probs: tl.tensor, latents: tl.tuple, scales: tl.tuple) -> tl.tuple:
    """A value times its scale is too fine for bfloat16, and a probability times a scale too small for float16."""
    added: tl.tuple = ()
    for group in tl.static_range(len(sums)):
        own, values = probs, latents[group]
        if len(scales) > 0:
            if values.dtype == tl.bfloat16:
                own = probs * scales[group].T
            else:
                values = narrow(values.to(tl.float32) * scales[group], values.dtype)
        added = added + (dot(narrow(own, values.dtype), values, sums[group] * decay[:, None]),)
    return added


@triton.jit
def _load(pointers: tl.tensor, live: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return widen_once(tl.load(pointers, live, 0), dtype)
