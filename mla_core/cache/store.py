"""The checks and the launch that `KVCache.write`, `update_cache` and `update_cache_` share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from mla_core.kernels.cache.store import NewKeys, Queries, Rotation, store_kernel
from mla_core.kernels.common.rows import is_regular, rows_of
from mla_core.runtime import checks, devices
from mla_core.runtime.launch import Variant, launch
from mla_core.tuning import copying

if TYPE_CHECKING:
    from mla_core.cache.kv_cache import KVCache

_NO_SLOT = -1


def check_slots(name: str, slots: torch.Tensor, cache: KVCache, skip_slot: int | None) -> int:
    """Returns `skip_slot` as kernels and references take it."""
    checks.tensor(name, slots, ("tokens",), checks.INDICES, cache.device)
    if skip_slot is None:
        skip_slot = _NO_SLOT
    checks.integer("skip_slot", skip_slot, -(2**63), 2**63 - 1)
    if checks.values_wanted(cache.device):
        checks.within(name, slots[_is_kept(slots, skip_slot)], 0, cache.capacity - 1)
    return skip_slot


def check_targets(name: str, targets: torch.Tensor, sources: torch.Tensor | None, skip_slot: int) -> None:
    """Two writes to one slot would race. A pair whose source is skipped writes nothing."""
    if checks.values_wanted(targets.device):
        targets = targets if sources is None else targets[_is_kept(sources, skip_slot)]
        slots, counts = targets[_is_kept(targets, skip_slot)].unique(return_counts=True)
        if len(repeated := slots[counts > 1]):
            raise ValueError(f"{name} holds {int(repeated[0])} more than once; a call may write a slot only once")


def check_keys(
    cache: KVCache, slots: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, skip_slot: int | None
) -> int:
    """Returns `skip_slot` as kernels and references take it."""
    checks.tensor("latent", latent, ("tokens", cache.spec.latent_dim), checks.FLOATS, cache.device)
    tokens = latent.shape[0]
    checks.tensor("k_rope", k_rope, (tokens, cache.spec.rope_dim), checks.FLOATS, cache.device)
    skip_slot = check_slots("slots", slots, cache, skip_slot)
    if slots.shape[0] > tokens:
        raise ValueError(f"slots has {len(slots)} entries; it must have at most one for each of the {tokens} tokens")
    check_targets("slots", slots, None, skip_slot)
    return skip_slot


def launch_store(
    cache: KVCache,
    slots: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    skip_slot: int,
    *,
    queries: Queries | None = None,
    heads: int = 0,
    rotation: Rotation | None = None,
    positions: torch.Tensor | None = None,
    q_factor: torch.Tensor | None = None,
) -> None:
    tokens = latent.shape[0]
    if not tokens:
        return
    in_place = queries is not None and queries.out is None
    config = copying.store(cache.spec, in_place)
    keys, vectors = NewKeys(rows_of(latent), rows_of(k_rope)), (slots, positions, q_factor)
    grid = (math.ceil(tokens / config.keys) + math.ceil(tokens * heads / config.rows),)
    bounds = (cache.capacity, rotation.cos_sin.base.shape[0] if rotation else 0)
    sizes = (tokens, slots.shape[0], skip_slot, *bounds, heads, config.keys, config.rows, in_place)
    variant = (
        _variant(cache, keys, queries, rotation, vectors, heads) if -1 <= skip_slot < 1 << 31 > max(bounds) else None
    )
    options = {"variant": variant, "num_warps": config.warps, **devices.describe(cache.device).overlap}
    launch(store_kernel, grid, cache.device, cache.pool, keys, queries, rotation, *vectors, *sizes, **options)


def _is_kept(slots: torch.Tensor, skip_slot: int) -> torch.Tensor:
    return (slots >= 0) & (slots.long() != skip_slot)


def _variant(
    cache: KVCache,
    keys: NewKeys,
    queries: Queries | None,
    rotation: Rotation | None,
    vectors: tuple[Any, ...],
    heads: int,
) -> Variant:
    """All that the compiled kernel depends on; None if an operand is irregular, and Triton has to look at it."""
    pool, operands = cache.pool, (*keys, *(queries[:3] if queries else (None,) * 3), rotation and rotation.cos_sin)
    if not (cache.is_regular and is_regular(*filter(None, operands))):
        return None
    dtypes = [rows and rows.base.dtype for rows in operands] + [v if v is None else v.dtype for v in vectors]
    scales = type(pool.scale), queries and type(queries.scale)
    return cache.spec, heads, scales, rotation and rotation.is_neox.value, *dtypes
