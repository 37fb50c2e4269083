"""A pool of pages in one layout."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
import triton

from mla_core.cache.store import check_keys, check_slots, check_targets, launch_store
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.cache.gather import copy_kernel, read_kernel
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.rows import Rows, is_regular
from mla_core.reference import cache as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.checks import Scale
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import constants, launch, operand
from mla_core.tuning import copying


class KVCache:
    """Wraps `storage`, `[pages, page_size, stored_width]` with any page stride, without copying it.

    Only under the plain layout is `storage[page, token]` a token's row. An FP8 cache holds
    `real / scale`; a cache of another dtype ignores its scale. So does the packed format, whose
    tokens carry their own, and whose storage may be uint8 too.

    A slot is `page * page_size + token`. Every method skips a negative slot, and `skip_slot` too.
    Past the last slot nothing is written, and NaN is read.
    """

    _state = ("_spec", "_storage", "scale")  # See `tracing`.

    def __init__(self, spec: CacheSpec, storage: torch.Tensor, scale: Scale = 1.0) -> None:
        checks.instance("spec", spec, CacheSpec)
        width, dtypes = spec.stored_width, (spec.dtype, torch.uint8) if spec.is_packed else (spec.dtype,)
        checks.tensor("storage", storage, ("pages", spec.page_size, width), dtypes)
        pages, page_elements = len(storage), spec.page_size * width
        if not storage[:1].is_contiguous() or (pages > 1 and storage.stride(0) < page_elements):
            raise ValueError(
                f"storage has strides {storage.stride()}; they must be ({page_elements} or more, {width}, 1)"
            )
        widest = max((field.dtype for field in spec.fields), key=lambda dtype: dtype.itemsize)
        if (storage.data_ptr() | storage.stride(0) * storage.itemsize) % widest.itemsize:
            raise ValueError(
                f"storage has address {storage.data_ptr():#x} and page stride {storage.stride(0)}; "
                f"the {spec.format} format holds {widest}, so both must be multiples of {widest.itemsize}"
            )
        if spec.dtype == torch.float32 and storage.device.type != "cpu":
            raise TypeError(f"storage is torch.float32 on {storage.device}; a GPU takes bfloat16, float16 or FP8")
        self._spec, self._storage = spec, storage
        self.scale = scale

    @classmethod
    def allocate(cls, spec: CacheSpec, pages: int, device: torch.device | str = "cuda", scale: Scale = 1.0) -> KVCache:
        """A new cache of zeros."""
        checks.instance("spec", spec, CacheSpec)
        checks.integer("pages", pages, 1)
        shape = (pages, spec.page_size, spec.stored_width)
        return cls(spec, torch.zeros(shape, dtype=spec.dtype, device=devices.resolve(device)), scale)

    @property
    def spec(self) -> CacheSpec:
        return self._spec

    @property
    def storage(self) -> torch.Tensor:
        return self._storage

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def capacity(self) -> int:
        """How many slots it has."""
        return self._storage.shape[0] * self._spec.page_size

    @property
    def scale(self) -> Scale:
        return self._scale

    @scale.setter
    def scale(self, scale: Scale) -> None:
        spec, storage = self._spec, self._storage
        self._scale = checks.scale("scale", scale, storage.device)
        self._pool = Pool(
            operand(storage),
            storage.stride(0),
            self._scale if spec.takes_scale else 1.0,
            *constants((spec.page_size, spec.stored_width, *spec.segments)),
        )

    @property
    def pool(self) -> Pool:
        """The cache as kernels take it."""
        return self._pool

    @cached_property
    def is_regular(self) -> bool:
        """Whether kernels can copy its pages 16 bytes at a time."""
        return is_regular(Rows(self._storage, self._storage.stride(0), 0))

    @opaque(writes=("_storage",))
    def write(
        self, slots: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, *, skip_slot: int | None = None
    ) -> None:
        """Stores real values, `[T, latent_dim]` and `[T, rope_dim]`. Tokens past the end of `slots` are skipped."""
        skip_slot = check_keys(self, slots, latent, k_rope, skip_slot)
        if devices.uses_reference(self.device):
            reference.write(self, slots, latent, k_rope, skip_slot)
        else:
            launch_store(self, slots, latent, k_rope, skip_slot)

    def _empty_keys(
        self, slots: torch.Tensor, dtype: torch.dtype | None = None, **_: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec, new = self._spec, self._storage.new_empty
        dtype = dtype or (torch.bfloat16 if spec.is_fp8 else spec.dtype)
        return new(slots.shape[0], spec.latent_dim, dtype=dtype), new(slots.shape[0], spec.rope_dim, dtype=dtype)

    @opaque(_empty_keys)
    def read(
        self, slots: torch.Tensor, dtype: torch.dtype | None = None, *, skip_slot: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The real `(latent, k_rope)` of each slot, or zeros if it is skipped.

        `dtype` defaults to the cache's, and to bfloat16 for an FP8 cache.
        """
        skip_slot = check_slots("slots", slots, self, skip_slot)
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"dtype is {dtype!r}; it must be one of {', '.join(map(str, checks.FLOATS))}")
        latent, k_rope = self._empty_keys(slots, dtype)
        if devices.uses_reference(self.device):
            real = reference.read(self, slots, skip_slot)
            return latent.copy_(real[0]), k_rope.copy_(real[1])
        self._launch(read_kernel, len(slots), skip_slot, slots, latent, k_rope)
        return latent, k_rope

    @opaque(writes=("_storage",))
    def copy(self, source_slots: torch.Tensor, target_slots: torch.Tensor, *, skip_slot: int | None = None) -> None:
        """Gives each target the bytes that its source had before the call; the two lists may overlap.

        A pair is skipped if either of its slots is.
        """
        skip_slot = check_slots("source_slots", source_slots, self, skip_slot)
        check_slots("target_slots", target_slots, self, skip_slot)
        count = len(source_slots)
        if len(target_slots) != count:
            raise ValueError(f"target_slots has {len(target_slots)} entries; it must have {count}, as source_slots has")
        check_targets("target_slots", target_slots, source_slots, skip_slot)
        if devices.uses_reference(self.device):
            reference.copy(self, source_slots, target_slots, skip_slot)
            return
        staging = operand(self._storage.new_empty(count, self._spec.stored_width))
        for to_staging in (True, False):
            self._launch(copy_kernel, count, skip_slot, source_slots, target_slots, staging, TO_STAGING=to_staging)

    def _launch(
        self, kernel: triton.JITFunction, count: int, skip_slot: int, *tensors: torch.Tensor, **flags: Any
    ) -> None:
        if count:
            keys, warps = copying.gather(self._spec)
            grid = (triton.cdiv(count, keys),)
            launch(
                kernel,
                grid,
                self.device,
                self._pool,
                *tensors,
                count,
                skip_slot,
                self.capacity,
                keys,
                num_warps=warps,
                **flags,
            )
