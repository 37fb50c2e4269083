"""Scores a run of a request's paged keys for a block of its tokens."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from mla_core.kernels.common.masks import as_mask
from mla_core.kernels.common.numerics import INTERPRETED, in_range
from mla_core.kernels.common.paging import Pool, address, locate_key, locate_slot
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.rows import Rows
from mla_core.kernels.indexer import operands
from mla_core.kernels.indexer.heads import load_heads, sum_heads
from mla_core.kernels.indexer.plan import (
    Block,
    ScoreConfig,
    Wave,
    find_block,
    load_integers,
    own_keys,
    own_tokens,
    pages_of,
)
from mla_core.kernels.indexer.radix import NO_RANK, rank

FILL = tl.constexpr(1024)  # Columns at a time.
PREFETCH = tl.constexpr("""{
.reg .pred live; setp.ne.u32 live, $3, 0; @live prefetch.global.L2 [$1]; @live prefetch.global.L2 [$2];
} // $0""")


class Run(NamedTuple):
    """Keys to score. Token i of the block has its result for position `begin + j` at `target + i * stride + j`."""

    begin: tl.tensor  # A multiple of the keys in a product.
    end: tl.tensor
    target: tl.tensor  # Of float32 scores, or of the uint32 ranks of a list.
    stride: tl.tensor


@triton.jit(do_not_specialize=[*Wave._fields, "out", "out_stride", "width", "fills"])
def score_rows(
    weights: tl.tensor,
    weight_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    kv_lens: tl.tensor,
    query_starts: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    max_query_len: tl.tensor,
    max_length: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    share: tl.tensor,
    q: Rows,
    pool: Pool,
    config: ScoreConfig,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    fills: tl.tensor,
) -> None:
    """Writes the scores that each token sees, and if it `fills`, -inf after them. An invalid token's row is NaN."""
    wave = Wave(
        weights, weight_stride, page_table, table_stride, pages, kv_lens, query_starts, requests, tokens,
        max_query_len, max_length, first, last, share,
    )  # fmt: skip
    prefetch_first_keys(wave, pool, config)
    await_previous_kernel()
    admit_next_kernel()
    done, stop = own_tokens(wave)
    for token in tl.range(done, stop, disable_licm=True):
        if token == done:
            block, stride = find_block(wave, token, stop, config, EARLY=False), out_stride.to(tl.int64)
            begin, end = own_keys(block.seen + block.tokens - 1, block.span)
            if begin < end:
                score_run(wave, q, pool, block, Run(begin, end, out + token * stride + begin, stride), config)
            if block.invalid | (fills != 0):
                filler = tl.where(block.invalid, float("nan"), float("-inf"))
                for index in range(block.tokens):
                    _fill(out + (token + index) * stride, tl.maximum(block.seen + index, 0), width, filler)
            done += block.tokens


@triton.jit
def prefetch_first_keys(wave: Wave, pool: Pool, config: ScoreConfig) -> None:
    """Into L2, while the previous kernel drains. That one may yet change the batch, so nothing here is kept."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        if tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0) < config.resident:
            first, last = own_tokens(wave)
            block = find_block(wave, first, last, config, EARLY=True)
            begin, end = own_keys(block.seen, block.span)
            position = begin + tl.arange(0, 2 * config.keys)
            entry, place = locate_slot(pool, position.to(tl.uint32))
            page = load_integers(pages_of(wave, block) + entry, position < end, EARLY=True)
            values, scale = address(pool, pool.latent, page, place, 0), address(pool, pool.scales, page, place, 0)
            live = (position < end) & in_range(page, wave.pages)
            arguments = [values.to(tl.int64), scale.to(tl.int64), live.to(tl.int32)]
            tl.inline_asm_elementwise(PREFETCH, "=r,l,l,r", arguments, tl.int32, is_pure=False, pack=1)


@triton.jit
def score_run(wave: Wave, q: Rows, pool: Pool, block: Block, run: Run, config: ScoreConfig) -> None:
    """The loop is compiled for a decode, for one with a draft and for a prompt."""
    if config.tokens == 1 or block.tokens == 1:
        _score_block(wave, q, pool, block, run, config, 1, config.stages)
    elif block.tokens <= config.tokens // 2:
        _score_block(wave, q, pool, block, run, config, config.tokens // 2, config.stages)
    else:
        _score_block(wave, q, pool, block, run, config, config.tokens, config.prompt_stages)


@triton.jit
def _score_block(
    wave: Wave,
    q: Rows,
    pool: Pool,
    block: Block,
    run: Run,
    config: ScoreConfig,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    heads, pages = load_heads(wave, q, block, 0, config, TOKENS), pages_of(wave, block)
    key, token = tl.arange(0, config.keys)[:, None], tl.arange(0, TOKENS)[None, :]
    targets = run.target + token * run.stride + key
    seen = tl.where(token < block.tokens, tl.minimum(run.end, block.seen + token) - run.begin, 0)  # Of the run's keys.
    # With its stages named, a loop also fetches ahead what no product reads: the scales.
    for step in tl.range(0, run.end - run.begin, config.keys, num_stages=STAGES):
        keys, scales = _load_keys(wave, pool, pages, run.begin + step, run.end, config.keys)
        sums = sum_heads(keys, heads, config)
        if config.heads > config.group:  # No model has so many, and so their queries are not kept at hand.
            for head in tl.range(config.group, config.heads, config.group, num_stages=1):
                sums += sum_heads(keys, load_heads(wave, q, block, head, config, 1), config)
        scores, sees = sums * scales[:, None], step + key < seen
        if run.target.dtype.element_ty == tl.float32:
            tl.store(targets + step, scores, sees)
        else:  # A list is padded to the end of its last tile.
            tl.store(targets + step, tl.where(sees, rank(scores), NO_RANK), step < seen)


@triton.jit
def _load_keys(
    wave: Wave, pool: Pool, pages: tl.tensor, start: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The keys from `start`, and their scales: NaN, for a key whose page is not in the pool."""
    key = tl.arange(0, KEYS)
    if pool.page_size % KEYS == 0:
        # They share a page, and one look at the table. Those past `end` are read too; no other score depends on them.
        page, place = locate_key(pool, pages, start, start < end)
        place, live = place + key, as_mask(in_range(page, wave.pages))
        page_column, live_column = page, live
    else:
        page, place = locate_key(pool, pages, start + key, start + key < end)
        live = as_mask((start + key < end) & in_range(page, wave.pages))
        page_column, live_column = page[:, None], live[:, None]
    scales = tl.load(address(pool, pool.scales, page, place, 0), live, 0)
    rows = address(pool, pool.latent, page_column, place[:, None], 0)
    return operands.load_keys(rows, live_column, pool.page_size % 4 == 0), tl.where(live, scales, float("nan"))


@triton.jit
def _fill(row: tl.tensor, begin: tl.tensor, end: tl.tensor, value: tl.tensor) -> None:
    """The programs of a token's parts take turns."""
    for start in range(begin + tl.program_id(1) * FILL, end, tl.num_programs(1) * FILL):
        column = start + tl.arange(0, FILL)
        tl.store(row + column, value, column < end)
