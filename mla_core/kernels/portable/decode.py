"""Absorbed attention over the cache, for any GPU, width, page size and layout."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels import masks, operands, pieces, softmax
from mla_core.kernels.numerics import dot, narrow, widen
from mla_core.kernels.operands import Output, Query
from mla_core.kernels.overlap import admit_next_kernel, await_previous_kernel
from mla_core.kernels.paging import Pool, address, locate_key
from mla_core.kernels.pieces import TILE, Batch, Piece
from mla_core.layouts import Segment


class PortableConfig(NamedTuple):
    rows: int
    keys: int  # For each step of the loop; divides the plan's tile.
    warps: int
    stages: int


@triton.jit(do_not_specialize=Batch._fields)
def portable_decode(
    plan: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    heads: tl.tensor,
    total_rows: tl.tensor,
    query: Query,
    pool: Pool,
    out: Output,
    config: PortableConfig,
) -> None:
    batch = Batch(plan, page_table, table_stride, heads, total_rows)
    worker = pieces.read_worker(batch, tl.program_id(0))
    await_previous_kernel()
    for record in range(worker.first, worker.last):
        _attend(batch, pieces.read_piece(batch, record), query, pool, out, config)
    admit_next_kernel()


@triton.jit
def _attend(batch: Batch, piece: Piece, query: Query, pool: Pool, out: Output, config: PortableConfig) -> None:
    dtype: tl.constexpr = out.partials.dtype.element_ty
    row = tl.arange(0, config.rows)
    latent_rows, rope_rows = operands.query_addresses(query, batch, piece.row + row)
    q_latent = _load(latent_rows + tl.arange(0, pool.latent.width)[None, :], (row < piece.rows)[:, None], dtype)
    if pool.rope.width > 0:
        q_rope = _load(rope_rows + tl.arange(0, pool.rope.width)[None, :], (row < piece.rows)[:, None], dtype)
    visible = masks.visible_keys(piece.length, piece.horizon, (piece.row + row) // batch.heads)
    scale, pages = operands.score_scale(query, pool), pieces.pages_of(batch, piece)

    state = softmax.begin(tl.zeros([config.rows], tl.float32))
    acc = tl.zeros([config.rows, pool.latent.width], tl.float32)
    for start in range(piece.begin * TILE, tl.minimum(piece.end * TILE, piece.length), config.keys):
        key = tl.arange(0, config.keys)
        live = (start + key < piece.length)[:, None]  # A page's tail may hold NaN, which no weight cancels.
        if pool.page_size % config.keys == 0:
            page, token = locate_key(pool, pages, start, True)
            token += key[:, None]
        else:
            page, token = locate_key(pool, pages, (start + key)[:, None], live)
        latents = _load_keys(pool, pool.latent, page, token, live, dtype)
        scores = tl.zeros([config.rows, config.keys], tl.float32)
        if pool.rope.width > 0:
            scores = dot(q_rope, _load_keys(pool, pool.rope, page, token, live, dtype).T, scores)
        scores = masks.hide(dot(q_latent, latents.T, scores), key, 0, (visible - start)[:, None])
        state, weights, decay = softmax.update(state, scores, scale)
        acc = dot(narrow(weights, dtype), latents, acc * decay[:, None])

    means = acc * softmax.normaliser(state.total)[:, None]
    operands.store_values(out, batch, piece, row[:, None], tl.arange(0, pool.latent.width)[None, :], means, pool.scale)
    operands.store_lse(out, piece, row, softmax.log2_sum(state))


@triton.jit
def _load_keys(
    pool: Pool, segment: Segment, page: tl.tensor, token: tl.tensor, live: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    return _load(address(pool, segment, page, token, tl.arange(0, segment.width)[None, :]), live, dtype)


@triton.jit
def _load(pointers: tl.tensor, live: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(widen(tl.load(pointers, live, 0)), dtype)
