"""The product of one head's rows with its own matrix, W_UK or W_UV.

A program holds a strip of the matrix's columns, and takes a run of tokens past it, a tile at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from mla_core.kernels.common.numerics import INTERPRETED, dot
from mla_core.kernels.common.rows import Rows, row_start

PREFETCHED = tl.constexpr(32)  # The 16-bit values that come with one prefetch.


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
    tokens: int  # Of a tile.
    step: int = 0  # If not 0, a strip is not held, but passes by in steps of so much of the depth.


class Strip(NamedTuple):
    """One program's part."""

    head: tl.tensor
    column: tl.tensor  # As a row.
    matrix: tl.tensor


def matrices_of(tensor: torch.Tensor) -> Matrices:
    return Matrices(tensor, *tensor.stride())


def programs(config: ProjectionConfig, tokens: int, run: int) -> int:
    return triton.cdiv(config.width, config.columns) * config.heads * triton.cdiv(tokens, run)


@triton.jit
def load_strip(matrices: Matrices, program: tl.tensor, config: ProjectionConfig) -> Strip:
    head, _, first_column = locate(program, config)
    column = first_column + tl.arange(0, config.columns)[None, :]
    inner = tl.arange(0, max(triton.next_power_of_2(config.depth), 16))[:, None]
    matrix = tl.load(address(matrices, head, inner, column), (inner < config.depth) & (column < config.width), 0.0)
    return Strip(head, column, matrix)


@triton.jit
def prefetch_strip(matrices: Matrices, program: tl.tensor, config: ProjectionConfig) -> None:
    """Brings a strip into L2, which is safe before the wait. It takes one address for each run of neighbours."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        head, _, first_column = locate(program, config)
        DEPTH: tl.constexpr = triton.next_power_of_2(config.depth)
        ALONG_DEPTH: tl.constexpr = isinstance(matrices.depth_stride, int)  # Triton makes a stride of 1 a constant.
        DOWN: tl.constexpr = min(PREFETCHED, DEPTH) if ALONG_DEPTH else 1
        ACROSS: tl.constexpr = 1 if ALONG_DEPTH else min(PREFETCHED, config.columns)
        inner = tl.minimum(tl.arange(0, DEPTH // DOWN)[:, None] * DOWN, config.depth - 1)
        column = tl.minimum(first_column + tl.arange(0, config.columns // ACROSS)[None, :] * ACROSS, config.width - 1)
        source = address(matrices, head, inner, column)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [source], tl.int32, is_pure=False, pack=1)


@triton.jit
def locate(program: tl.tensor, config: ProjectionConfig) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's head, run of tokens and first column. Neighbours take the same rows, and so find them in L2."""
    STRIPS: tl.constexpr = (config.width + config.columns - 1) // config.columns
    return program // STRIPS % config.heads, program // STRIPS // config.heads, program % STRIPS * config.columns


@triton.jit
def address(matrices: Matrices, head: tl.tensor, inner: tl.tensor, column: tl.tensor) -> tl.tensor:
    offsets = inner.to(tl.int64) * matrices.depth_stride + column.to(tl.int64) * matrices.column_stride
    return matrices.base + head.to(tl.int64) * matrices.head_stride + offsets


@triton.jit
def multiply(rows: Rows, token: tl.tensor, live: tl.tensor, strip: Strip, config: ProjectionConfig) -> tl.tensor:
    """`[tokens, columns]` in float32. `token` and `live` are columns."""
    inner = tl.arange(0, strip.matrix.shape[0])[None, :]
    x = tl.load(row_start(rows, token, strip.head) + inner, live & (inner < config.depth), 0.0)
    return dot(x, strip.matrix, tl.zeros([config.tokens, config.columns], tl.float32))
