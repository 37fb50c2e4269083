"""A pool of pages in one layout."""

from __future__ import annotations

import torch

from mla_core import checks
from mla_core.checks import Scale
from mla_core.kernels.launch import constants, operand
from mla_core.kernels.paging import Pool
from mla_core.spec import CacheSpec


class KVCache:
    """Wraps `storage`, `[pages, page_size, width]` with any page stride, without copying it.

    Only under the plain layout is `storage[page, token]` a token's row. An FP8 cache holds
    `real / scale`; a cache of another dtype ignores its scale.
    """

    def __init__(self, spec: CacheSpec, storage: torch.Tensor, scale: Scale = 1.0) -> None:
        checks.instance("spec", spec, CacheSpec)
        checks.tensor("storage", storage, ("pages", spec.page_size, spec.width), (spec.dtype,))
        pages, page_elements = len(storage), spec.page_size * spec.width
        if not storage[:1].is_contiguous() or (pages > 1 and storage.stride(0) < page_elements):
            raise ValueError(
                f"storage has strides {storage.stride()}; they must be ({page_elements} or more, {spec.width}, 1)"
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
        return cls(spec, torch.zeros(pages, spec.page_size, spec.width, dtype=spec.dtype, device=device), scale)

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
    def scale(self) -> Scale:
        return self._scale

    @scale.setter
    def scale(self, scale: Scale) -> None:
        spec, storage = self._spec, self._storage
        self._scale = checks.scale("scale", scale, storage.device)
        self._pool = Pool(
            operand(storage),
            storage.stride(0),
            self._scale if spec.is_fp8 else 1.0,
            *constants((spec.page_size, *spec.segments)),
        )

    @property
    def pool(self) -> Pool:
        """The cache as kernels take it."""
        return self._pool
