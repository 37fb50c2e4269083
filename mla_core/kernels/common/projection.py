"""The product of one head's rows with its own matrix, W_UK or W_UV.

A program holds a strip of the matrix's columns, and takes a run of tokens past it, a tile at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import dot
from mla_core.kernels.common.rows import Rows, row_start


class Matrices(NamedTuple):
    """`[heads, depth, width]`, with any strides."""

    base: tl.tensor
    head_stride: tl.tensor
    depth_stride: tl.tensor
    column_stride: tl.tensor


class ProjectionConfig(NamedTuple):
    heads: int
    depth: int
    width: int
    columns: int  # Of a strip.
    tokens: int  # Of a tile,
    run: int  # and of a program.


class Strip(NamedTuple):
    """One program's part."""

    head: tl.tensor
    first_token: tl.tensor
    column: tl.tensor  # As a row.
    matrix: tl.tensor


def programs(config: ProjectionConfig, tokens: int) -> int:
    return triton.cdiv(config.width, config.columns) * config.heads * triton.cdiv(tokens, config.run)


@triton.jit
def load_strip(matrices: Matrices, program: tl.tensor, config: ProjectionConfig) -> Strip:
    """Neighbouring programs take the same rows, and so find them in L2."""
    STRIPS: tl.constexpr = (config.width + config.columns - 1) // config.columns
    head, run = program // STRIPS % config.heads, program // STRIPS // config.heads
    column = program % STRIPS * config.columns + tl.arange(0, config.columns)[None, :]
    inner = tl.arange(0, max(triton.next_power_of_2(config.depth), 16))[:, None]
    offsets = inner.to(tl.int64) * matrices.depth_stride + column.to(tl.int64) * matrices.column_stride
    source = matrices.base + head.to(tl.int64) * matrices.head_stride + offsets
    return Strip(head, run * config.run, column, tl.load(source, (inner < config.depth) & (column < config.width), 0.0))


@triton.jit
def multiply(rows: Rows, token: tl.tensor, live: tl.tensor, strip: Strip, config: ProjectionConfig) -> tl.tensor:
    """`[tokens, columns]` in float32. `token` and `live` are columns."""
    inner = tl.arange(0, strip.matrix.shape[0])[None, :]
    x = tl.load(row_start(rows, token, strip.head) + inner, live & (inner < config.depth), 0.0)
    return dot(x, strip.matrix, tl.zeros([config.tokens, config.columns], tl.float32))
