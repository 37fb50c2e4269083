"""vLLM's cache and scratch as the core takes them, for the dense and the sparse backend alike."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.config import get_current_vllm_config
from vllm.v1.worker.ubatching import dbo_current_ubatch_id
from vllm.v1.worker.workspace import current_workspace_manager

import mla_core as mla

FP8 = torch.float8_e4m3fn
Query = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
CacheView = Callable[[Any, torch.Tensor, torch.Tensor], mla.KVCache]


def once_per_storage(view: CacheView) -> CacheView:
    """A cache keeps its TMA descriptors. The keys are weak, so that vLLM can free its profiling run's trial cache."""
    caches = WeakTensorKeyDictionary()

    @functools.wraps(view)
    def look_up(impl: Any, storage: torch.Tensor, scale: torch.Tensor) -> mla.KVCache:
        cache = caches.get(storage)
        if cache is None or cache.scale is not scale:
            cache = caches[storage] = view(impl, storage, scale)
        return cache

    return look_up


class EngineMemory:
    """Goes before one of vLLM's MLA impls in a class's bases. That class sets `scratch_bytes`."""

    kv_cache_dtype: str
    kv_lora_rank: int
    qk_rope_head_dim: int
    scratch_bytes: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dtype = torch.get_default_dtype()
        self.cache_dtype = FP8 if self.kv_cache_dtype.startswith("fp8") else self.dtype
        self.layout = mla.settings.cache_layout()
        self.device = torch.device(get_current_vllm_config().device_config.device)

    def spec(self, page_size: int) -> mla.CacheSpec:
        form = "fp8_ds_mla" if self.kv_cache_dtype == "fp8_ds_mla" else "uniform"
        return mla.CacheSpec(page_size, self.kv_lora_rank, self.qk_rope_head_dim, self.cache_dtype, self.layout, form)

    @once_per_storage
    def cache(self, storage: torch.Tensor, scale: torch.Tensor) -> mla.KVCache:
        return mla.KVCache(self.spec(storage.shape[1]), storage.view(self.cache_dtype), scale)

    def scratch(self) -> torch.Tensor | None:
        """vLLM may lock a second micro-batch's workspace before it has run one, so that one gets torch's allocator."""
        if dbo_current_ubatch_id():
            return None
        return current_workspace_manager().get_simultaneous(((self.scratch_bytes,), torch.uint8))[0]

    def reserve_workspace(self) -> None:
        """vLLM calls this while it measures memory, so that the cache leaves room."""
        self.scratch()

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        """The write alone, for the layers that `fusion` leaves as they are."""
        if kv_cache.numel():
            slots = slot_mapping.flatten()[: len(k_pe)]
            self.cache(kv_cache, k_scale).write(slots, kv_c_normed[: len(slots)], k_pe[: len(slots)].squeeze(1))
