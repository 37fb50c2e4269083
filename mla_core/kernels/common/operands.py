"""Where a decode call's rows come from and go to."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import LN_2, LOG2_E, nan_unless, narrow, scalar
from mla_core.kernels.common.pieces import Batch, Piece
from mla_core.kernels.common.rows import Rows, row_start
from mla_core.kernels.common.shared_rows import query_row


class Query(NamedTuple):
    """The absorbed query, whose two parts may be one tensor or two."""

    latent: Rows
    rope: Rows
    rope_start: tl.tensor  # Its first column, so that one tensor can serve as both without the host slicing it.
    scale: tl.tensor  # From stored to real values.
    softmax_scale: tl.tensor


class Output(NamedTuple):
    """Where results go. `partials` is `partial_rows` outputs of `width` stored values, then their base-2 LSEs."""

    result: Rows
    lse: tl.tensor | None
    partials: tl.tensor
    partial_rows: tl.tensor
    width: int  # Of a value.


@triton.jit
def row_address(rows: Rows, heads: tl.tensor, row: tl.tensor) -> tl.tensor:
    return row_start(rows, row // heads, row % heads)


@triton.jit
def query_addresses(query: Query, batch: Batch, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the latent and the rope part of each row begin, as columns."""
    row = query_row(batch, row)
    latent, rope = row_address(query.latent, batch.heads, row), row_address(query.rope, batch.heads, row)
    return latent[:, None], rope[:, None] + query.rope_start


@triton.jit
def score_scale(query: Query, cache_scale: tl.tensor) -> tl.tensor:
    """From a product of stored values to a base-2 exponent."""
    return query.softmax_scale * LOG2_E * scalar(query.scale) * scalar(cache_scale)


@triton.jit
def partial_values(out: Output, partial: tl.tensor, column: tl.tensor) -> tl.tensor:
    return out.partials + (partial * out.width + column)


@triton.jit
def partial_lse(out: Output, partial: tl.tensor) -> tl.tensor:
    return (out.partials + out.partial_rows * out.width).to(tl.pointer_type(tl.float32)) + partial


@triton.jit
def finish_values(
    out: Output, heads: tl.tensor, row: tl.tensor, column: tl.tensor, real: tl.tensor, live: tl.tensor
) -> None:
    tl.store(row_address(out.result, heads, row) + column, narrow(real, out.result.base.dtype.element_ty), live)


@triton.jit
def finish_lse(out: Output, row: tl.tensor, log2_sum: tl.tensor, live: tl.tensor) -> None:
    if out.lse is not None:
        tl.store(out.lse + row, log2_sum * LN_2, live)


@triton.jit
def store_values(
    out: Output, batch: Batch, piece: Piece, row: tl.tensor, column: tl.tensor, output: tl.tensor, scale: tl.tensor
) -> None:
    """A piece's result, final or partial. `row` counts from the piece's first; `scale` is the cache's."""
    live = row < piece.rows
    if piece.partial < 0:
        finish_values(out, batch.heads, piece.row + row, column, output.to(tl.float32) * scalar(scale), live)
    else:
        tl.store(partial_values(out, piece.partial + row, column), narrow(output, out.partials.dtype.element_ty), live)


@triton.jit
def store_lse(out: Output, piece: Piece, row: tl.tensor, log2_sum: tl.tensor) -> None:
    live = row < piece.rows
    if piece.partial < 0:
        finish_lse(out, piece.row + row, log2_sum, live)
    else:
        tl.store(partial_lse(out, piece.partial + row), log2_sum, live)


@triton.jit
def void_rows_past(out: Output, batch: Batch, piece: Piece, column: tl.tensor, ROWS: tl.constexpr) -> None:
    """A piece has more rows than its kernel only if `max_query_len` was too small. They must not stay stale."""
    for row in range(piece.row + ROWS, piece.row + piece.rows):
        finish_values(out, batch.heads, row, column, nan_unless(column < 0, column), True)
        finish_lse(out, row, float("nan"), True)
