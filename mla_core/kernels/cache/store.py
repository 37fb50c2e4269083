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

from mla_core.kernels.common.keys import by_scale, elements_of, transposed
from mla_core.kernels.common.numerics import (
    FP4_MAX,
    FP8_MAX,
    INTERPRETED,
    in_range,
    nan_unless,
    narrow,
    narrow_fp4,
    scalar,
    widen,
)
from mla_core.kernels.common.paging import Pool, address, holds_exponents, holds_fp4, locate_slot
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


class Rotation(NamedTuple):
    """A `Rotary` as kernels take it."""

    cos_sin: Rows
    is_neox: tl.constexpr


class Positions(NamedTuple):
    """Each token's row of a `Rotation`'s table, and how many rows that has."""

    rows: tl.tensor | None
    limit: tl.tensor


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
        store_keys(pool, keys, rotation, where, key, key < tokens, tl.where(slot < capacity, slot, -1), IN_PLACE)
    elif HEADS > 0:
        row = (program - key_programs) * ROWS + tl.arange(0, ROWS)[:, None]
        token, head = row // HEADS, row % HEADS
        # A token whose key was lost would attend to whatever its page holds. Its query becomes NaN.
        stored = load_slots(slots, token, slot_count, skip_slot) < capacity
        rows = (token, head, token < tokens, stored)
        _prepare_queries(pool, queries, rotation, where, q_factor, *rows, IN_PLACE, not IN_PLACE and w_uk is None)


@triton.jit
def load_slots(slots: tl.tensor, token: tl.tensor, count: tl.tensor, skip_slot: tl.tensor) -> tl.tensor:
    """Negative for each token that has no slot."""
    slot = tl.load(slots + token, token < count, -1)
    return tl.where(slot == skip_slot, -1, slot)


@triton.jit
def store_keys(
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
        _put_scaled(pool, page, place, latent, slot >= 0)
    else:
        put(address(pool, pool.latent, page, place, column), latent, scale, slot >= 0)


@triton.jit
def _put_scaled(pool: Pool, page: tl.tensor, place: tl.tensor, latent: tl.tensor, mask: tl.tensor) -> None:
    """Stores latents with scales of their own, as `pool.scaling` says."""
    element, held = elements_of(pool.latent, mask)
    target, groups = address(pool, pool.latent, page, place, element), by_scale(pool, latent).to(tl.float32)
    if holds_fp4(pool.latent.element):
        scales, stored = _scale_fp4_groups(groups, pool.scaling.least_exponent, pool.scaling.by_inverse)
    else:
        scales, stored = _scale_groups(groups, pool.scaling.least_exponent)
    group = tl.arange(0, pool.scales.width)[None, :]
    if holds_exponents(pool.scales.element):
        scales = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    if pool.tail.width > 0:
        scales = tl.where(group < pool.scales.width - 1, scales, 0)
    scales = transposed(scales, pool.scales.width // pool.scaling.turns)
    tl.store(address(pool, pool.scales, page, place, group), scales, mask)
    if holds_fp4(pool.latent.element):
        tl.store(target, narrow_fp4(stored.reshape(latent.shape)), held)
    else:
        tl.store(target, narrow(stored.reshape(latent.shape), tl.uint8), held)


@triton.jit
def _scale_groups(groups: tl.tensor, LEAST: tl.constexpr = -13) -> tuple[tl.tensor, tl.tensor]:
    """The least power of two from 2^LEAST that brings each group within 448, and the groups divided by it.

    Other readers of the packed format round a scale to bfloat16 or to its exponent, which only these survive.
    """
    largest = tl.max(tl.where(groups == groups, tl.abs(groups), 0.0), 2).to(tl.int32, bitcast=True)
    scales, inverses = power_of_two_scales(largest, LEAST)
    return scales, groups * inverses[:, :, None]


@triton.jit
def power_of_two_scales(largest: tl.tensor, LEAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Scales and their inverses, from the bits of the largest magnitudes: a GPU's logarithm is not exact."""
    # 448 is 1.75 * 2^8, and the sum carries into the exponent where the mantissa is above 1.75.
    exponent = tl.maximum(((largest + 0x1FFFFF) >> 23) - 127 - 8, LEAST)
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True), ((127 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scale_fp4_groups(groups: tl.tensor, LEAST: tl.constexpr, BY_INVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The FP8 scale that brings each group's largest magnitude nearest to 6, and the groups divided by it.

    FP4 has no NaN. So a group with one, or with an infinity, becomes zeros whose scale is NaN.
    """
    largest = tl.max(tl.where(groups == groups, tl.abs(groups), float("inf")), 2)
    finite = largest < float("inf")
    scales = narrow(nan_unless(finite, tl.maximum(largest * (1 / FP4_MAX), 2.0**LEAST)), tl.uint8)
    divisors = widen(scales).to(tl.float32)[:, :, None]
    # Many 16-bit values land on a tie, which Triton's approximate `/` would move.
    quotients = groups * tl.div_rn(1.0, divisors) if BY_INVERSE else tl.div_rn(groups, divisors)
    return scales, tl.where(finite[:, :, None], quotients, 0.0)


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
            put(target + column, weigh(latent, q_factor, token, live), scale, live)
        if pool.rope.width > 0:
            put(target + pool.latent.width + rope_column, weigh(rope, q_factor, token, live), scale, live)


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
    put(row_start(queries.out, token, strip.head) + strip.column, weigh(latent, q_factor, token, live), scale, live)


@triton.jit
def rotate(
    x: tl.tensor, rotation: Rotation | None, positions: Positions, token: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Each row of `x` turned by its token's angles, in float32; NaN if the table has none for its position."""
    if rotation is not None:
        ROWS: tl.constexpr = x.shape[0]
        PAIRS: tl.constexpr = x.shape[1] // 2
        position = tl.load(positions.rows + token, live, 0)
        known = in_range(position, positions.limit)
        cosines = row_start(rotation.cos_sin, position, tl.zeros_like(token)) + tl.arange(0, PAIRS)[None, :]
        cos, sin = nan_unless(known, tl.load(cosines, known)), tl.load(cosines + PAIRS, known).to(tl.float32)

        if rotation.is_neox:
            pairs = x.reshape(ROWS, 2, PAIRS).permute(0, 2, 1)
        else:
            pairs = x.reshape(ROWS, PAIRS, 2)
        a, b = pairs.to(tl.float32).split()
        turned = tl.join(a * cos - b * sin, b * cos + a * sin)
        if rotation.is_neox:
            turned = turned.permute(0, 2, 1)
        x = turned.reshape(ROWS, 2 * PAIRS)
    return x


@triton.jit
def weigh(x: tl.tensor, factors: tl.tensor | None, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    if factors is not None:
        x = x.to(tl.float32) * tl.load(factors + token, live).to(tl.float32)
    return x


@triton.jit
def put(target: tl.tensor, real: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Rounds once, to the target's type. Only FP8 has a scale."""
    if target.dtype.element_ty == tl.uint8:
        real = _divide(real.to(tl.float32), scale)
    tl.store(target, narrow(real, target.dtype.element_ty), mask)


@triton.jit
def _divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`x / scale`, rounded as IEEE division rounds it wherever FP8 can tell.

    Triton's `/` is approximate and would move ties, and `div_rn` branches for each element, which slows a small
    launch. So this multiplies by the inverse and takes back the excess, which a fused multiply-add finds exactly.
    """
    if INTERPRETED:  # Its `fma` rounds twice.
        quotient = tl.div_rn(x, scale)
    else:
        inverse = tl.div_rn(1.0, scale)
        guess = x * inverse
        excess = tl.fma(guess, scale, x * -1.0)  # Triton's `-x` is `0 - x`, which would lose the sign of a zero.
        # A guess that saturates needs no correction, and an infinite one would become NaN.
        quotient = tl.where(tl.abs(guess) < FP8_MAX, tl.fma(excess, inverse * -1.0, guess), guess)
    return quotient


@triton.jit
def _overwrite(source: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    tl.debug_barrier()  # Several warps may each have loaded a copy of the same value.
    tl.store(source, narrow(x, source.dtype.element_ty), live)
