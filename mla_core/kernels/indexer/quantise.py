"""Quantises the indexer's keys into their pages, and its queries. A key and a query's head have one scale each."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.formats import index_keys
from mla_core.kernels.cache.indices import load_slots
from mla_core.kernels.cache.quantise import power_of_two_scales
from mla_core.kernels.common.numerics import in_range, nan_unless, narrow
from mla_core.kernels.common.paging import Pool, address, locate_slot
from mla_core.kernels.common.rows import Rows, row_start

WIDTH = tl.constexpr(index_keys.WIDTH)
LEAST_EXPONENT = tl.constexpr(index_keys.LEAST_EXPONENT)


@triton.jit(do_not_specialize=["slots", "count", "skip_slot", "capacity"])
def store_index_keys(
    pool: Pool,
    keys: Rows,
    slots: tl.tensor,
    count: tl.tensor,
    skip_slot: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    slot = load_slots(slots, token, count, skip_slot).to(tl.int64)
    kept = in_range(slot, capacity)
    values, scales = _encode(tl.load(row_start(keys, token, tl.zeros_like(token)) + column, kept, 0))
    page, place = locate_slot(pool, tl.where(kept, slot, 0))
    tl.store(address(pool, pool.latent, page, place, column), values, kept)
    tl.store(address(pool, pool.scales, page, place, 0), scales, kept)


@triton.jit(do_not_specialize=["weights", "weight_stride", "tokens"])
def quantise_queries(
    q: Rows,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    scale: tl.tensor,
    q_out: tl.tensor,
    weights_out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    token, head = row // HEADS, row % HEADS
    live = token < tokens
    values, scales = _encode(tl.load(row_start(q, token, head) + column, live, 0))
    weight = tl.load(weights + token.to(tl.int64) * weight_stride + head, live, 0).to(tl.float32)
    tl.store(q_out + row.to(tl.int64) * WIDTH + column, values, live)
    tl.store(weights_out + row, weight * scales * scale, live)


@triton.jit
def _encode(real: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's FP8 bytes, and a column of scales. A row that is not finite is NaN throughout."""
    real = real.to(tl.float32)
    largest = tl.max(real.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    finite = largest < 0x7F800000
    scales, inverses = power_of_two_scales(tl.where(finite, largest, 0), LEAST_EXPONENT)
    return narrow(nan_unless(finite, real * inverses), tl.uint8), nan_unless(finite, scales)
