"""The weighted sum over a token's heads, which takes longer than the product before it.

Keys are the rows of a product, and the heads of a block's tokens its columns. Every addition is spelt out, so a
score's bits depend on its query and its key alone, and not on how the compiler lays a product out.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.rows import Rows, row_start
from mla_core.kernels.indexer import operands
from mla_core.kernels.indexer.plan import Block, ScoreConfig, Wave


class Heads(NamedTuple):
    """A group of heads of each token of a block, one token after another. Heads past a token's last are 0."""

    queries: tl.tuple  # For each product.
    weights: tl.tuple  # For each token, `[1, strip]` for each strip of its heads.


@triton.jit
def load_heads(
    wave: Wave, q: Rows, block: Block, first_head: tl.tensor, config: ScoreConfig, TOKENS: tl.constexpr
) -> Heads:
    """A block of fewer than `TOKENS` repeats its last."""
    COLUMNS: tl.constexpr = min(config.columns, TOKENS * config.group)
    queries: tl.tuple = ()
    weights: tl.tuple = ()
    for first in tl.static_range(0, TOKENS * config.group, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        token = block.first + tl.minimum(column // config.group, block.tokens - 1)
        head = first_head + column % config.group
        queries = queries + (operands.load_queries(row_start(q, token, head), head < config.heads),)
    for index in tl.static_range(TOKENS):
        weights = weights + (
            _load_weights(wave, block.first + tl.minimum(index, block.tokens - 1), first_head, config),
        )
    return Heads(queries, weights)


@triton.jit
def sum_heads(keys: tl.tuple, heads: Heads, config: ScoreConfig) -> tl.tensor:
    """`[keys, tokens]`, before the keys' scales.

    Cutting a product into strips only renames registers, so a value costs one maximum and one fused multiply-add.
    What is left of all tokens then crosses threads together, once, and so reaches the threads that store it.
    """
    queries = heads.queries
    strips: tl.tuple = ()
    terms: tl.tuple = ()
    for token in tl.static_range(len(heads.weights)):
        sums = tl.zeros([config.keys, config.strip], tl.float32)
        for strip in tl.static_range(len(heads.weights[token])):
            if len(strips) == 0:  # Only now, so that one product is alive at a time.
                strips, queries = _strips(operands.multiply(keys, queries[0]), config.strip), queries[1:]
            positive, strips = tl.maximum(strips[0], 0.0, propagate_nan=tl.PropagateNan.ALL), strips[1:]
            sums = tl.fma(positive, heads.weights[token][strip], sums)
        even, odd = sums.reshape(config.keys, config.strip // 2, 2).split()  # Neighbours share a thread.
        terms = terms + (even + odd,)
    stacked = _stack(terms, 0, 1).reshape(config.keys, config.strip // 2, len(terms))
    return operands.to_real(_sum_by_pairs(stacked.permute(0, 2, 1)))


@triton.jit
def _load_weights(wave: Wave, token: tl.tensor, first_head: tl.tensor, config: ScoreConfig) -> tl.tuple:
    strips: tl.tuple = ()
    for first in tl.static_range(0, config.group, config.strip):
        head = first_head + first + tl.arange(0, config.strip)[None, :]
        strips = strips + (
            tl.load(wave.weights + token.to(tl.int64) * wave.weight_stride + head, head < config.heads, 0),
        )
    return strips


@triton.jit
def _strips(matrix: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    if matrix.shape[1] == COLUMNS:
        strips = (matrix,)
    else:
        left, right = matrix.reshape(matrix.shape[0], 2, matrix.shape[1] // 2).permute(0, 2, 1).split()
        strips = _strips(left, COLUMNS) + _strips(right, COLUMNS)
    return strips


@triton.jit
def _stack(tensors: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`tensors[FIRST::STEP]` along new dimensions of size 2, which flatten into their order."""
    if len(tensors) == STEP:
        stacked = tensors[FIRST]
    else:
        stacked = tl.join(_stack(tensors, FIRST, 2 * STEP), _stack(tensors, FIRST + STEP, 2 * STEP))
    return stacked


@triton.jit
def _sum_by_pairs(terms: tl.tensor) -> tl.tensor:
    """Along the last of three dimensions."""
    if terms.shape[2] == 1:
        total = terms.reshape(terms.shape[0], terms.shape[1])
    else:
        even, odd = terms.reshape(terms.shape[0], terms.shape[1], terms.shape[2] // 2, 2).split()
        total = _sum_by_pairs(even + odd)
    return total
