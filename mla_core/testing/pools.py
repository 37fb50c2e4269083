"""Caches for testing writers: any stray or missing byte shows."""

import torch

from mla_core.cache.kv_cache import KVCache
from mla_core.formats.spec import CacheSpec
from mla_core.runtime.checks import FP8, Scale

OTHER_TOKENS = {
    "656-no-rope": CacheSpec(rope_dim=0, dtype=FP8, format="fp8_ds_mla"),
    "352": CacheSpec(dtype=FP8, format="nvfp4_ds_mla"),
    "584": CacheSpec(rope_dim=0, dtype=FP8, format="fp8_ds_mla_v4"),
    "528": CacheSpec(rope_dim=0, dtype=FP8, format="fp8_ds_mla_v41"),
    "288": CacheSpec(rope_dim=0, dtype=FP8, format="nvfp4_ds_mla_v41"),
}
"""The packed tokens other than DeepSeek-V3.2's, by their bytes."""


def junk_cache(spec: CacheSpec, slots: int, device: torch.device, scale: Scale = 0.75) -> KVCache:
    """At least `slots` slots of random bytes, the same on each call. Another layer's page lies before each page."""
    shape = (-(-slots // spec.page_size), 2, spec.page_size, spec.stored_width * spec.dtype.itemsize)
    junk = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return KVCache(spec, junk.to(device).view(spec.dtype)[:, 1], scale)


def all_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The whole allocation that `tensor` is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def same_bytes(cache: KVCache, other: KVCache) -> bool:
    """Those between the pages included."""
    return torch.equal(all_bytes(cache.storage), all_bytes(other.storage))


def varied_keys(width: int, copies: int = 1) -> torch.Tensor:
    """Seven bfloat16 keys for each copy, for the formats with scales.

    Six go from zeros, by way of the least scales, to more than FP4 holds. The last has only ties of FP4.
    """
    sizes = torch.tensor([0, 1e-6, 1e-3, 1, 30, 3000]).repeat(copies)[:, None] * torch.rand(6 * copies, width // 16)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    scales = torch.randint(1, 127, (copies, width // 16, 1), dtype=torch.uint8).view(FP8).float()
    spread = torch.randn(6 * copies, width) * sizes.repeat_interleave(16, 1)
    return torch.cat([spread, (scales * torch.cat([ties, -ties])).flatten(1)]).bfloat16()
