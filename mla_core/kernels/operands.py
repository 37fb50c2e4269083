"""Where a decode call's rows come from and go to."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.numerics import LN_2, LOG2_E, narrow, scalar
from mla_core.kernels.paging import Pool
from mla_core.kernels.pieces import Batch, Piece
from mla_core.kernels.rows import Rows, row_start

LSE_ROOM = tl.constexpr(128)  # Elements after a partial's values: 64 float32, if the elements are 16-bit.


class Query(NamedTuple):
    latent: Rows
    rope: Rows
    rope_start: tl.tensor  # Its first column, so that one tensor can serve as both without the host slicing it.
    scale: tl.tensor  # From stored to real values.
    softmax_scale: tl.tensor


class Output(NamedTuple):
    """A partial is `block_rows` means of `width` stored values, then their base-2 LSEs."""

    result: Rows
    lse: tl.tensor | None
    partials: tl.tensor
    block_rows: int
    width: int


@triton.jit
def row_address(rows: Rows, batch: Batch, row: tl.tensor) -> tl.tensor:
    return row_start(rows, row // batch.heads, row % batch.heads)


@triton.jit
def query_addresses(query: Query, batch: Batch, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the latent and the rope part of each row begin, as columns."""
    return row_address(query.latent, batch, row)[:, None], row_address(query.rope, batch, row)[
        :, None
    ] + query.rope_start


@triton.jit
def score_scale(query: Query, pool: Pool) -> tl.tensor:
    """From a product of stored values to a base-2 exponent."""
    return query.softmax_scale * LOG2_E * scalar(query.scale) * scalar(pool.scale)


@triton.jit
def partial_values(out: Output, partial: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return out.partials + (partial * (out.block_rows * out.width + LSE_ROOM) + (row * out.width + column))


@triton.jit
def partial_lse(out: Output, partial: tl.tensor, row: tl.tensor) -> tl.tensor:
    PER_FLOAT: tl.constexpr = 32 // out.partials.dtype.element_ty.primitive_bitwidth
    VALUES: tl.constexpr = out.block_rows * out.width // PER_FLOAT
    return out.partials.to(tl.pointer_type(tl.float32)) + (partial * (VALUES + LSE_ROOM // PER_FLOAT) + (VALUES + row))


@triton.jit
def finish_values(
    out: Output, batch: Batch, row: tl.tensor, column: tl.tensor, real: tl.tensor, live: tl.tensor
) -> None:
    tl.store(row_address(out.result, batch, row) + column, narrow(real, out.result.base.dtype.element_ty), live)


@triton.jit
def finish_lse(out: Output, row: tl.tensor, log2_sum: tl.tensor, live: tl.tensor) -> None:
    if out.lse is not None:
        tl.store(out.lse + row, log2_sum * LN_2, live)


@triton.jit
def store_values(
    out: Output, batch: Batch, piece: Piece, row: tl.tensor, column: tl.tensor, means: tl.tensor, scale: tl.tensor
) -> None:
    """A piece's result, final or partial. `row` counts from the piece's first; `scale` is the cache's."""
    live = row < piece.rows
    if piece.partial < 0:
        finish_values(out, batch, piece.row + row, column, means.to(tl.float32) * scalar(scale), live)
    else:
        tl.store(partial_values(out, piece.partial, row, column), narrow(means, out.partials.dtype.element_ty), live)


@triton.jit
def store_lse(out: Output, piece: Piece, row: tl.tensor, log2_sum: tl.tensor) -> None:
    live = row < piece.rows
    if piece.partial < 0:
        finish_lse(out, piece.row + row, log2_sum, live)
    else:
        tl.store(partial_lse(out, piece.partial, row), log2_sum, live)
