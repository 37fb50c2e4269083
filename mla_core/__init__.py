"""Multi-head Latent Attention: a paged latent cache and the ops that write it and attend over it."""

from mla_core.cache import KVCache
from mla_core.spec import CacheSpec

__all__ = [
    "CacheSpec",
    "KVCache",
]
