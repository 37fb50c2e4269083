"""Takes tokens out of the cache by slot: as real values, or as bytes on their way to other slots."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.formats.layouts import Segment
from mla_core.kernels.cache.indices import load_slots
from mla_core.kernels.common.keys import elements_of, load_keys
from mla_core.kernels.common.numerics import in_range, nan_unless, narrow, scalar
from mla_core.kernels.common.paging import Pool, address, as_elements, locate_slot


@triton.jit(do_not_specialize=["count", "skip_slot", "capacity"], do_not_specialize_on_alignment=["slots"])
def read_kernel(
    pool: Pool,
    slots: tl.tensor,
    latent: tl.tensor,
    rope: tl.tensor,
    count: tl.tensor,
    skip_slot: tl.tensor,
    capacity: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """Fills the contiguous `latent` and `rope`, with zeros for a skipped slot and NaN for one past the pool."""
    token = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)[:, None]
    slot = load_slots(slots, token, count, skip_slot)
    _read_segment(pool, pool.latent, slot, capacity, latent + token * pool.latent.width, token < count)
    if pool.rope.width > 0:
        _read_segment(pool, pool.rope, slot, capacity, rope + token * pool.rope.width, token < count)


@triton.jit(do_not_specialize=["count", "skip_slot", "capacity"], do_not_specialize_on_alignment=["sources", "targets"])
def copy_kernel(
    pool: Pool,
    sources: tl.tensor,
    targets: tl.tensor,
    staging: tl.tensor,
    count: tl.tensor,
    skip_slot: tl.tensor,
    capacity: tl.tensor,
    KEYS: tl.constexpr,
    TO_STAGING: tl.constexpr,
) -> None:
    """Half of a copy. A target may be another pair's source, so every source is staged before any is overwritten."""
    token = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)[:, None]
    source, target = load_slots(sources, token, count, skip_slot), load_slots(targets, token, count, skip_slot)
    slot = tl.where((source >= 0) & (target >= 0), source if TO_STAGING else target, -1)
    staged = staging + token * pool.stored_width
    _copy_segment(pool, pool.latent, slot, capacity, staged, TO_STAGING)
    staged = _past(staged, pool.latent)
    if pool.scales.width > 0:
        _copy_segment(pool, pool.scales, slot, capacity, staged, TO_STAGING)
    staged = _past(staged, pool.scales)
    if pool.rope.elements > 0:
        _copy_segment(pool, pool.rope, slot, capacity, staged, TO_STAGING)
    if pool.tail.width > 0:
        _copy_segment(pool, pool.tail, slot, capacity, _past(staged, pool.rope), TO_STAGING)


@triton.jit
def _read_segment(
    pool: Pool, segment: Segment, slot: tl.tensor, capacity: tl.tensor, rows: tl.tensor, live: tl.tensor
) -> None:
    page, place = locate_slot(pool, tl.maximum(slot, 0))
    stored = load_keys(pool, segment, page, place, in_range(slot, capacity), tl.float32)
    real = stored * nan_unless(slot < capacity, tl.zeros(slot.shape, tl.float32) + scalar(pool.scale))
    tl.store(rows + tl.arange(0, segment.width)[None, :], narrow(real, rows.dtype.element_ty), live)


@triton.jit
def _copy_segment(
    pool: Pool, segment: Segment, slot: tl.tensor, capacity: tl.tensor, rows: tl.tensor, TO_STAGING: tl.constexpr
) -> None:
    page, place = locate_slot(pool, tl.maximum(slot, 0))
    column, exists = elements_of(segment, in_range(slot, capacity))
    cached = address(pool, segment, page, place, column)
    staged = rows.to(cached.dtype) + column
    if TO_STAGING:
        nan = narrow(tl.full([1, 1], float("nan"), tl.float32), cached.dtype.element_ty)
        tl.store(staged, tl.load(cached, exists, nan), elements_of(segment, slot >= 0)[1])
    else:
        tl.store(cached, tl.load(staged, exists), exists)


@triton.jit
def _past(staged: tl.tensor, segment: Segment) -> tl.tensor:
    return as_elements(staged, segment) + segment.elements
