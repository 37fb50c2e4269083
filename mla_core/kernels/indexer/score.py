"""Scores a run of a request's paged keys for a block of its tokens.

A score's bits depend on its query and its key alone: each token has a product of its own, always of one shape, and the
compiler is left no choice in how the heads are summed.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from mla_core.kernels.common.masks import as_mask
from mla_core.kernels.common.numerics import INTERPRETED, dot, in_range, widen
from mla_core.kernels.common.paging import Pool, address, locate_key
from mla_core.kernels.common.pdl import await_previous_kernel
from mla_core.kernels.common.rows import Rows, row_start
from mla_core.kernels.indexer.plan import ScoreConfig, Token, invalid_flag, part_of, read_token
from mla_core.kernels.indexer.quantise import WIDTH

FILL = tl.constexpr(1024)  # Columns at a time.


class Wave(NamedTuple):
    """What varies with the batch. Kernels take the fields one by one, since Triton specialises on all of a tuple."""

    weights: tl.tensor
    weight_stride: tl.tensor
    page_table: tl.tensor
    table_stride: tl.tensor
    pages: tl.tensor  # Of the pool.
    first: tl.tensor  # The token of the wave's row 0.


class Run(NamedTuple):
    """Keys to score. Token i of the block has its score of position `begin + j` at `target + i * stride + j`."""

    begin: tl.tensor
    end: tl.tensor
    target: tl.tensor
    stride: tl.tensor


@triton.jit(do_not_specialize=[*Wave._fields, "out", "out_stride", "width", "fills"])
def score_rows(
    weights: tl.tensor,
    weight_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    q: Rows,
    pool: Pool,
    plan: tl.tensor,
    config: ScoreConfig,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    fills: tl.tensor,
) -> None:
    """Writes the scores that each token sees, and if it `fills`, -inf after them. An invalid token's row is NaN."""
    await_previous_kernel()
    wave = Wave(weights, weight_stride, page_table, table_stride, pages, first)
    row, part = tl.program_id(0), tl.program_id(1)
    token, scores = read_token(plan, row), out + (first + row).to(tl.int64) * out_stride
    begin, end = part_of(token, part, token.block)
    if begin < end:
        score_run(wave, q, pool, row, token, Run(begin, end, scores + begin, out_stride.to(tl.int64)), config)

    invalid = tl.load(invalid_flag(plan, row)) != 0
    unseen = tl.where(invalid | (fills != 0), tl.maximum(token.seen, 0), width)
    for start in range(unseen + part * FILL, width, tl.num_programs(1) * FILL):
        column = start + tl.arange(0, FILL)
        tl.store(scores + column, tl.where(invalid, float("nan"), float("-inf")), column < width)


@triton.jit
def score_run(wave: Wave, q: Rows, pool: Pool, row: tl.tensor, token: Token, run: Run, config: ScoreConfig) -> None:
    """`run.begin` is a multiple of `config.keys`."""
    if config.tokens == 1 or token.block == 1:
        _score_block(wave, q, pool, row, token, run, config, 1)
    else:
        _score_block(wave, q, pool, row, token, run, config, config.tokens)


@triton.jit
def _score_block(
    wave: Wave, q: Rows, pool: Pool, row: tl.tensor, token: Token, run: Run, config: ScoreConfig, TOKENS: tl.constexpr
) -> None:
    queries: tl.tuple = ()
    weights: tl.tuple = ()
    for index in tl.static_range(TOKENS):
        query, weight = _load_query(wave, q, row + tl.minimum(index, token.block - 1), 0, config)
        queries, weights = queries + (query,), weights + (weight,)
    pages, key = wave.page_table + token.request.to(tl.int64) * wave.table_stride, tl.arange(0, config.keys)
    # With its stages named, a loop also fetches ahead what no product reads: the scales.
    for start in tl.range(run.begin, run.end, config.keys, num_stages=config.stages):
        keys, scales = _load_keys(wave, pool, pages, start, run.end, key)
        for index in tl.static_range(TOKENS):
            total = _sum_heads(keys, queries[index], weights[index])
            if config.heads > config.group:  # No model has so many, and so their queries are not kept at hand.
                for head in tl.range(config.group, config.heads, config.group, num_stages=1):
                    later_query, later_weight = _load_query(wave, q, row + index, head, config)
                    total += _sum_heads(keys, later_query, later_weight)
            sees = start + key < tl.where(index < token.block, tl.minimum(run.end, token.seen + index), 0)
            tl.store(run.target + index * run.stride + (start - run.begin + key), total * scales, sees)


@triton.jit
def _load_query(
    wave: Wave, q: Rows, row: tl.tensor, first_head: tl.tensor, config: ScoreConfig
) -> tuple[tl.tensor, tl.tensor]:
    """A group of one token's heads as `[128, group]`, and a row of their weights. Heads past the last are 0."""
    token, head = wave.first + row, first_head + tl.arange(0, config.group)[None, :]
    heads = _load_operand(row_start(q, token, head) + tl.arange(0, WIDTH)[:, None], head < config.heads)
    weights = tl.load(wave.weights + token.to(tl.int64) * wave.weight_stride + head, head < config.heads, 0)
    return heads, weights


@triton.jit
def _load_keys(
    wave: Wave, pool: Pool, pages: tl.tensor, start: tl.tensor, end: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The keys at `start + key` as `[keys, 128]`, and their scales: NaN, for a key whose page is not in the pool."""
    if pool.page_size % key.shape[0] == 0:  # They share a page, and one look at the table.
        page, place = locate_key(pool, pages, start, start < end)
        place, page_column = place + key, page
    else:
        page, place = locate_key(pool, pages, start + key, start + key < end)
        page_column = page[:, None]
    live = as_mask((start + key < end) & in_range(page, wave.pages))
    values = address(pool, pool.latent, page_column, place[:, None], 0) + tl.arange(0, WIDTH)[None, :]
    if pool.page_size % 4 != 0:  # Triton knows only of strides that are multiples of 16, and would load single bytes.
        values = tl.multiple_of(values, (1, 4))
    scales = tl.load(address(pool, pool.scales, page, place, 0), live, 0)
    return _load_operand(values, live[:, None]), tl.where(live, scales, float("nan"))


@triton.jit
def _load_operand(stored: tl.tensor, live: tl.tensor) -> tl.tensor:
    """FP8 bytes as a product takes them. Loaded as FP8, and not cast later, they need not pass through registers."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        operand = tl.load(stored.to(tl.pointer_type(tl.float8e4nv)), live, 0.0)
    else:
        operand = widen(tl.load(stored, live, 0))
    return operand


@triton.jit
def _sum_heads(keys: tl.tensor, query: tl.tensor, weights: tl.tensor) -> tl.tensor:
    products = dot(keys, query, tl.zeros([keys.shape[0], query.shape[1]], tl.float32))
    # A plain product could be fused into the sum, and differently in each copy of this code.
    return tl.sum(tl.fma(tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL), weights, 0.0), 1)
