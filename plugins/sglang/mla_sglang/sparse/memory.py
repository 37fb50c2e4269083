"""The pool's rows, as the core's caches."""

from typing import Any

import torch

import mla_core as mla
from mla_sglang.sparse import rules


class Caches:
    """A list names slots, so the caches have pages of one token."""

    def __init__(self, backend: Any) -> None:
        widths = backend.kv_lora_rank, backend.qk_rope_head_dim
        self.spec = mla.CacheSpec(
            1, *widths, backend.kv_cache_dtype, format=rules.cache_format(backend.dsa_kv_cache_store_fp8)
        )
        self._by_address: dict[int, mla.KVCache] = {}

    def over(self, rows: torch.Tensor) -> mla.KVCache:
        """The same object for as long as a layer's rows keep their place and number."""
        cache = self._by_address.get(rows.data_ptr())
        if cache is None or cache.capacity != len(rows):
            cache = self._by_address[rows.data_ptr()] = mla.KVCache(self.spec, rows)
        return cache
