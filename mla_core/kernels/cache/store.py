"""Rotates, quantises and stores the new tokens' keys, and prepares their queries, in one launch.

The first programs take a few keys each, and the others a few query rows (token x head) each. No program needs
another's result, so a single token with 128 heads spreads over the GPU as well as a long prompt does.

For a query that is not yet absorbed, the rows are only its rope parts, and a third kind of program multiplies the rest
by W_UK. Those come before the others, since they have the most to load.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.cache.indices import load_slots
from mla_core.kernels.cache.quantise import put, put_scaled
from mla_core.kernels.cache.rotary import Positions, Rotation, rotate
from mla_core.kernels.common.numerics import nan_unless, narrow, scalar
from mla_core.kernels.common.paging import Pool, address, locate_slot
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.projection import (
    Matrices,
    ProjectionConfig,
    Strip,
    load_strip,
    locate,
    multiply,
    prefetch_strip,
)
from mla_core.kernels.common.rows import Rows, row_start


class NewKeys(NamedTuple):
    latent: Rows
    rope: Rows


class Queries(NamedTuple):
    """Without `out`, the rope parts are rotated where they are, and `latent` is None too."""

    latent: Rows | None
    rope: Rows
    out: Rows | None
    scale: tl.tensor


@triton.jit(
    do_not_specialize=["tokens", "slot_count", "skip_slot", "capacity", "max_positions", "absorbers", "run"],
    do_not_specialize_on_alignment=["slots", "positions", "q_factor"],
)
def store_kernel(
    pool: Pool,
    keys: NewKeys,
    queries: Queries | None,
    w_uk: Matrices | None,
    rotation: Rotation | None,
    slots: tl.tensor,
    positions: tl.tensor | None,
    q_factor: tl.tensor | None,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    skip_slot: tl.tensor,
    capacity: tl.tensor,
    max_positions: tl.tensor,
    absorbers: tl.tensor,
    run: tl.tensor,
    projection: ProjectionConfig,
    STATIC_W_UK: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    IN_PLACE: tl.constexpr,
) -> None:
    program, key_programs = tl.program_id(0) - absorbers, tl.cdiv(tokens, KEYS)
    where = Positions(positions, max_positions)
    if w_uk is None:  # In this order, a kernel that starts early finds everything before this one complete.
        await_previous_kernel()
    admit_next_kernel()  # With `w_uk` the next is attention, which then fetches its first keys during the product.
    if w_uk is not None and program >= 0:
        await_previous_kernel()

    if w_uk is not None and program < 0:
        strip = _await_strip(w_uk, projection, STATIC_W_UK)
        begin = locate(tl.program_id(0), projection)[1] * run
        for first in range(begin, tl.minimum(begin + run, tokens), projection.tokens):
            owner = first + tl.arange(0, projection.tokens)[:, None]
            kept = load_slots(slots, owner, slot_count, skip_slot) < capacity
            _absorb(queries, strip, q_factor, owner, owner < tokens, kept, projection)
    elif program < key_programs:
        key = program * KEYS + tl.arange(0, KEYS)[:, None]
        slot = load_slots(slots, key, slot_count, skip_slot)
        _store_keys(pool, keys, rotation, where, key, key < tokens, tl.where(slot < capacity, slot, -1), IN_PLACE)
    elif HEADS > 0:
        row = (program - key_programs) * ROWS + tl.arange(0, ROWS)[:, None]
        token, head = row // HEADS, row % HEADS
        # A token whose key was lost would attend to whatever its page holds. Its query becomes NaN.
        stored = load_slots(slots, token, slot_count, skip_slot) < capacity
        rows = (token, head, token < tokens, stored)
        _prepare_queries(pool, queries, rotation, where, q_factor, *rows, IN_PLACE, not IN_PLACE and w_uk is None)


@triton.jit
def _store_keys(
    pool: Pool,
    keys: NewKeys,
    rotation: Rotation | None,
    positions: Positions,
    token: tl.tensor,
    live: tl.tensor,
    slot: tl.tensor,
    IN_PLACE: tl.constexpr,
) -> None:
    head, scale = tl.zeros_like(token), scalar(pool.scale)
    page, place = locate_slot(pool, tl.maximum(slot, 0))
    column = tl.arange(0, pool.latent.width)[None, :]
    latent = tl.load(row_start(keys.latent, token, head) + column, live)
    if pool.rope.width > 0:
        rope_column = tl.arange(0, pool.rope.width)[None, :]
        source = row_start(keys.rope, token, head) + rope_column
        rope = rotate(tl.load(source, live), rotation, positions, token, live)
        if IN_PLACE:
            _overwrite(source, rope, live)
        if pool.scales.width > 0 and pool.rope.element == "float8_e4m3fn":  # An infinity would saturate.
            rope = nan_unless(tl.abs(rope) < float("inf"), rope)
        put(address(pool, pool.rope, page, place, rope_column), rope, scale, slot >= 0)
    elif pool.rope.elements > 0:
        tl.store(address(pool, pool.rope, page, place, tl.arange(0, pool.rope.elements)[None, :]), 0.0, slot >= 0)
    if pool.tail.width > 0:
        tail_column = tl.arange(0, pool.tail.width)[None, :]
        tail = tl.load(row_start(keys.latent, token, head) + pool.latent.width - pool.tail.width + tail_column, live)
        put(address(pool, pool.tail, page, place, tail_column), tail, scale, slot >= 0)
    if pool.scales.width > 0:
        put_scaled(pool, page, place, latent, slot >= 0)
    else:
        put(address(pool, pool.latent, page, place, column), latent, scale, slot >= 0)


@triton.jit
def _prepare_queries(
    pool: Pool,
    queries: Queries,
    rotation: Rotation | None,
    positions: Positions,
    q_factor: tl.tensor | None,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    stored: tl.tensor,
    IN_PLACE: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:
    if not IN_PLACE:
        scale = scalar(queries.scale)
    if LATENT:
        column = tl.arange(0, pool.latent.width)[None, :]
        latent = nan_unless(stored, tl.load(row_start(queries.latent, token, head) + column, live))
    if pool.rope.width > 0:
        rope_column = tl.arange(0, pool.rope.width)[None, :]
        source = row_start(queries.rope, token, head) + rope_column
        rope = nan_unless(stored, rotate(tl.load(source, live), rotation, positions, token, live))
    if IN_PLACE:
        _overwrite(source, rope, live)
    else:
        target = row_start(queries.out, token, head)
        if LATENT:
            put(target + column, _weigh(latent, q_factor, token, live), scale, live)
        if pool.rope.width > 0:
            put(target + pool.latent.width + rope_column, _weigh(rope, q_factor, token, live), scale, live)


@triton.jit
def _await_strip(w_uk: Matrices, config: ProjectionConfig, STATIC: tl.constexpr) -> Strip:
    """Unless the matrix is static, the kernel in front may yet write it. Fetching it into L2 is safe even so."""
    if not STATIC:
        prefetch_strip(w_uk, tl.program_id(0), config)
        await_previous_kernel()
    strip = load_strip(w_uk, tl.program_id(0), config)
    if STATIC:
        await_previous_kernel()
    return strip


@triton.jit
def _absorb(
    queries: Queries,
    strip: Strip,
    q_factor: tl.tensor | None,
    token: tl.tensor,
    live: tl.tensor,
    stored: tl.tensor,
    config: ProjectionConfig,
) -> None:
    scale, latent = scalar(queries.scale), nan_unless(stored, multiply(queries.latent, token, live, strip, config))
    put(row_start(queries.out, token, strip.head) + strip.column, _weigh(latent, q_factor, token, live), scale, live)


@triton.jit
def _weigh(x: tl.tensor, factors: tl.tensor | None, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    if factors is not None:
        x = x.to(tl.float32) * tl.load(factors + token, live).to(tl.float32)
    return x


@triton.jit
def _overwrite(source: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    tl.debug_barrier()  # Several warps may each have loaded a copy of the same value.
    tl.store(source, narrow(x, source.dtype.element_ty), live)
