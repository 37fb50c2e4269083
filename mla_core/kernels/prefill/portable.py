"""Expanded attention for any GPU and head size."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common import masks, softmax
from mla_core.kernels.common.numerics import dot, narrow
from mla_core.kernels.common.pieces import INVALID
from mla_core.kernels.common.rows import Rows, row_start
from mla_core.kernels.prefill import schedule
from mla_core.kernels.prefill.schedule import PrefillBatch, QueryTile


class PortablePrefillConfig(NamedTuple):
    rows: int
    keys: int  # For each step of the loop; divides `rows`.
    warps: int
    stages: int
    edges: tuple[int, ...]  # Cut a query's columns into blocks whose widths are powers of two.
    own_width: int  # The columns of `k`. The rest come from `k_rope`.
    value_width: int


@triton.jit(do_not_specialize=PrefillBatch._fields)
def portable_prefill(
    q: Rows,
    k: Rows,
    k_rope: Rows | None,
    v: Rows,
    out: Rows,
    lse: tl.tensor,
    scale: tl.tensor,
    records: tl.tensor,
    runs: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    causal: tl.tensor,
    cached_keys: tl.tensor,
    config: PortablePrefillConfig,
) -> None:
    batch = PrefillBatch(records, runs, heads, splits, causal, cached_keys)
    if tl.program_id(0) >= schedule.count_tickets(batch):
        return
    tile = schedule.find_tile(batch, tl.program_id(0), config.rows)
    row, column = tl.arange(0, config.rows), tl.arange(0, config.keys)
    token, live = tile.query_start + tile.first_row + row, (tile.first_row + row >= 0)[:, None]
    queries = ()  # type: tuple
    for block in tl.static_range(len(config.edges) - 1):
        queries += (_load_block(q, token, tile, live, config.edges[block], config.edges[block + 1]),)
    visible = schedule.visible_keys(batch, tile, row, config.rows)
    WIDTH: tl.constexpr = triton.next_power_of_2(config.value_width)
    wanted = (tl.arange(0, WIDTH) < config.value_width)[None, :]

    state = softmax.begin(tl.zeros([config.rows], tl.float32), tile.key_start != INVALID)
    acc = tl.zeros([config.rows, WIDTH], tl.float32)
    for key in range(schedule.first_key(tile, config.keys), tile.keys, config.keys):
        keys, own = tile.key_start + key + column, (key + column >= 0)[:, None]  # A neighbour's may be NaN.
        scores = _score(queries, k, k_rope, keys, tile, own, config)
        if (key < 0) | (key >= schedule.diagonal(batch, tile, config.rows)):
            scores = masks.hide(scores, column, -key, (visible - key)[:, None])
        state, probs, decay = softmax.update(state, scores, tl.cast(scale, tl.float32), v.base.dtype.element_ty)
        values = _load_block(v, keys, tile, own & wanted, 0, WIDTH)
        acc = dot(narrow(probs, values.dtype), values, acc * decay[:, None])

    output = narrow(acc * softmax.normaliser(state.row_sum)[:, None], out.base.dtype.element_ty)
    target = row_start(out, token, schedule.out_head(batch, tile))[:, None]
    tl.store(target + tl.arange(0, WIDTH)[None, :], output, live & wanted)
    schedule.store_lse(lse, batch, tile, row, state)


@triton.jit
def _score(
    queries: tl.tuple,
    k: Rows,
    k_rope: Rows | None,
    keys: tl.tensor,
    tile: QueryTile,
    own: tl.tensor,
    config: PortablePrefillConfig,
) -> tl.tensor:
    scores = tl.zeros([config.rows, config.keys], tl.float32)
    for block in tl.static_range(len(queries)):
        if config.edges[block] < config.own_width:
            part = _load_block(k, keys, tile, own, config.edges[block], config.edges[block + 1])
        else:
            part = _load_block(
                k_rope,
                keys,
                tile,
                own,
                config.edges[block] - config.own_width,
                config.edges[block + 1] - config.own_width,
            )
        scores = dot(queries[block], part.T, scores)
    return scores


@triton.jit
def _load_block(
    rows: Rows, token: tl.tensor, tile: QueryTile, live: tl.tensor, BEGIN: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    return tl.load(row_start(rows, token, tile.head)[:, None] + tl.arange(BEGIN, END)[None, :], live, 0.0)
