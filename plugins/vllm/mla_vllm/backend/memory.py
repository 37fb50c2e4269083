"""vLLM's cache and scratch as the core takes them, for the dense and the sparse backend alike."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.worker.ubatching import dbo_current_ubatch_id
from vllm.v1.worker.workspace import current_workspace_manager

import mla_core as mla

FP8 = torch.float8_e4m3fn
Query = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class CacheViews:
    """One `KVCache` for each tensor that a layer is passed, since a cache keeps its bound launches.

    vLLM makes a new view for each call, so a tensor is known by its memory. An entry ends with its `owner`, which lets
    vLLM free the trial cache of its profiling run.
    """

    KEPT = 2  # A layer's own cache, and a gathered copy.

    def __init__(self, wrap: Callable[[torch.Tensor, Any], mla.KVCache]) -> None:
        self._wrap = wrap
        self._caches: dict[Hashable, tuple[mla.KVCache, weakref.ref]] = {}

    def __call__(
        self, storage: torch.Tensor, scale: torch.Tensor | float, owner: torch.Tensor | None = None
    ) -> mla.KVCache:
        key = storage.data_ptr(), storage.shape, storage.stride(0), id(scale)
        if (entry := self._caches.get(key)) is None:
            if len(self._caches) == self.KEPT:
                self._caches.popitem()
            ending = weakref.ref(storage if owner is None else owner, lambda _: self._caches.pop(key, None))
            entry = self._caches[key] = self._wrap(storage, scale), ending
        return entry[0]


class EngineMemory:
    """Goes before one of vLLM's MLA impls in a class's bases. That class sets `scratch_bytes`."""

    kv_cache_dtype: str
    kv_lora_rank: int
    qk_rope_head_dim: int
    scratch_bytes: int
    adapted = False  # Whether `kv_b_proj` may hold a LoRA. `hooks.adapt` finds out.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dtype = torch.get_default_dtype()
        self.cache_dtype = FP8 if self.kv_cache_dtype.startswith(("fp8", "nvfp4")) else self.dtype
        self.layout = mla.settings.cache_layout()
        self.device = torch.device(get_current_vllm_config().device_config.device)
        self.cache = CacheViews(self._pages)

    def spec(self, page_size: int) -> mla.CacheSpec:
        form = self.kv_cache_dtype if self.kv_cache_dtype.endswith("_ds_mla") else "uniform"
        return mla.CacheSpec(page_size, self.kv_lora_rank, self.qk_rope_head_dim, self.cache_dtype, self.layout, form)

    def _pages(self, storage: torch.Tensor, scale: torch.Tensor) -> mla.KVCache:
        return mla.KVCache(self.spec(storage.shape[1]), storage.view(self.cache_dtype), scale)

    @functools.cached_property
    def _scratch(self) -> torch.Tensor:
        """All layers get the same tensor. vLLM's shared scratch would have to be asked for again at each call."""
        size = self.scratch_bytes
        return current_workspace_manager().get_persistent(("mla_core", size), (size,), torch.uint8)

    def scratch(self) -> torch.Tensor | None:
        """vLLM may lock a second micro-batch's workspace before it has run one, so that one gets torch's allocator."""
        return None if dbo_current_ubatch_id() else self._scratch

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
