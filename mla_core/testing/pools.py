"""Caches for testing writers: any stray or missing byte shows."""

import torch

from mla_core.cache.kv_cache import KVCache
from mla_core.formats.spec import CacheSpec
from mla_core.runtime.checks import Scale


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
