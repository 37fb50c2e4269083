"""From real values to the bits that a format stores. `formats.tokens` has the same rules in torch."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.common.keys import by_scale, elements_of, transposed
from mla_core.kernels.common.numerics import FP4_MAX, FP8_MAX, INTERPRETED, nan_unless, narrow, narrow_fp4, widen
from mla_core.kernels.common.paging import Pool, address, holds_exponents, holds_fp4


@triton.jit
def put(target: tl.tensor, real: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Rounds once, to the target's type. Only FP8 has a scale."""
    if target.dtype.element_ty == tl.uint8:
        real = _divide(real.to(tl.float32), scale)
    tl.store(target, narrow(real, target.dtype.element_ty), mask)


@triton.jit
def put_scaled(pool: Pool, page: tl.tensor, place: tl.tensor, latent: tl.tensor, mask: tl.tensor) -> None:
    """Stores latents with scales of their own, as `pool.scaling` says."""
    element, held = elements_of(pool.latent, mask)
    target, groups = address(pool, pool.latent, page, place, element), by_scale(pool, latent).to(tl.float32)
    if holds_fp4(pool.latent.element):
        scales, stored = _scale_fp4_groups(groups, pool.scaling.least_exponent, pool.scaling.by_inverse)
    else:
        scales, stored = _scale_fp8_groups(groups, pool.scaling.least_exponent)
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
def power_of_two_scales(largest: tl.tensor, LEAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Scales and their inverses, from the bits of the largest magnitudes: a GPU's logarithm is not exact."""
    # 448 is 1.75 * 2^8, and the sum carries into the exponent where the mantissa is above 1.75.
    exponent = tl.maximum(((largest + 0x1FFFFF) >> 23) - 127 - 8, LEAST)
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True), ((127 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scale_fp8_groups(groups: tl.tensor, LEAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The least power of two from 2^LEAST that brings each group within 448, and the groups divided by it.

    Other readers of the packed format round a scale to bfloat16 or to its exponent, which only these survive.
    """
    largest = tl.max(tl.where(groups == groups, tl.abs(groups), 0.0), 2).to(tl.int32, bitcast=True)
    scales, inverses = power_of_two_scales(largest, LEAST)
    return scales, groups * inverses[:, :, None]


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
