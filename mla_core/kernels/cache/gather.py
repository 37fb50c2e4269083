"""Takes tokens out of the cache by slot: as real values, or as bytes on their way to other slots."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.formats.layouts import Segment
from mla_core.kernels.cache.store import load_slots
from mla_core.kernels.common.keys import load_keys
from mla_core.kernels.common.numerics import narrow, scalar
from mla_core.kernels.common.paging import Pool, address, locate_slot


@triton.jit(do_not_specialize=["count", "skip_slot"], do_not_specialize_on_alignment=["slots"])
def read_kernel(
    pool: Pool,
    slots: tl.tensor,
    latent: tl.tensor,
    rope: tl.tensor,
    count: tl.tensor,
    skip_slot: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """Fills the contiguous `latent` and `rope`, with zeros for a skipped slot."""
    token = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)[:, None]
    slot = load_slots(slots, token, count, skip_slot)
    _read_segment(pool, pool.latent, slot, latent + token * pool.latent.width, token < count)
    if pool.rope.width > 0:
        _read_segment(pool, pool.rope, slot, rope + token * pool.rope.width, token < count)


@triton.jit(do_not_specialize=["count", "skip_slot"], do_not_specialize_on_alignment=["sources", "targets"])
def copy_kernel(
    pool: Pool,
    sources: tl.tensor,
    targets: tl.tensor,
    staging: tl.tensor,
    count: tl.tensor,
    skip_slot: tl.tensor,
    KEYS: tl.constexpr,
    TO_STAGING: tl.constexpr,
) -> None:
    """Half of a copy. A target may be another pair's source, so every source is staged before any is overwritten."""
    token = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)[:, None]
    source, target = load_slots(sources, token, count, skip_slot), load_slots(targets, token, count, skip_slot)
    slot = tl.where((source >= 0) & (target >= 0), source if TO_STAGING else target, -1)
    if pool.scales.width > 0:
        staged = staging + token * pool.latent.token_stride
        _copy_segment(pool, pool.scales, slot, staged + pool.latent.width + 2 * pool.rope.width, TO_STAGING)
    else:
        staged = staging + token * (pool.latent.width + pool.rope.width)
    _copy_segment(pool, pool.latent, slot, staged, TO_STAGING)
    if pool.rope.width > 0:
        _copy_segment(pool, pool.rope, slot, staged + pool.latent.width, TO_STAGING)


@triton.jit
def _read_segment(pool: Pool, segment: Segment, slot: tl.tensor, rows: tl.tensor, live: tl.tensor) -> None:
    page, place = locate_slot(pool, tl.maximum(slot, 0))
    real = load_keys(pool, segment, page, place, slot >= 0, tl.float32) * scalar(pool.scale)
    tl.store(rows + tl.arange(0, segment.width)[None, :], narrow(real, rows.dtype.element_ty), live)


@triton.jit
def _copy_segment(pool: Pool, segment: Segment, slot: tl.tensor, rows: tl.tensor, TO_STAGING: tl.constexpr) -> None:
    page, place = locate_slot(pool, tl.maximum(slot, 0))
    column = tl.arange(0, segment.width)[None, :]
    cached = address(pool, segment, page, place, column)
    staged = rows.to(cached.dtype) + column
    if TO_STAGING:
        tl.store(staged, tl.load(cached, slot >= 0), slot >= 0)
    else:
        tl.store(cached, tl.load(staged, slot >= 0), slot >= 0)
