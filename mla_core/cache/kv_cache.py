"""A pool of pages in one layout, and the checks and the launch that everything which writes it shares."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton

from mla_core.formats.spec import CacheSpec
from mla_core.formats.tokens import Scaling
from mla_core.kernels.cache.gather import copy_kernel, read_kernel
from mla_core.kernels.cache.rotary import Rotation
from mla_core.kernels.cache.store import NewKeys, Queries, store_kernel
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.projection import matrices_of, programs
from mla_core.kernels.common.rows import Rows, is_regular, rows_of
from mla_core.reference import cache as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import Scale
from mla_core.runtime.compile import opaque
from mla_core.runtime.composite import Composite
from mla_core.runtime.launch import UNSCALED, allocate, constants, launch, operand
from mla_core.runtime.slots import check_new_slots, check_slots, check_targets
from mla_core.tuning import copying
from mla_core.tuning.projection import absorbing


class KVCache(Composite):
    """A layer's paged keys. It wraps `storage`, `[pages, page_size, stored_width]` with any page stride, uncopied.

    Only under the plain layout is `storage[page, token]` a token's row, and never in the "fp8_ds_mla_v4" format.
    An FP8 cache holds `real / scale`; a cache of another dtype ignores its scale. So do the packed formats, whose
    tokens carry their own, and whose storage may be uint8 too.

    A slot is `page * page_size + token`. Every method skips a negative slot, and `skip_slot` too.
    Past the last slot nothing is written, and NaN is read.
    """

    _fields = ("_spec", "_storage", "_scale")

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
        """A new cache of zeros. Its pages are padded only where the format's other readers need that."""
        checks.instance("spec", spec, CacheSpec)
        checks.integer("pages", pages, 1)
        shape, device = (pages, spec.page_size, spec.stored_width), devices.resolve(device)
        stride = triton.cdiv(spec.page_size * spec.stored_width, spec.codec.page_multiple) * spec.codec.page_multiple
        storage = torch.zeros(pages * stride, dtype=spec.dtype, device=device)
        return cls(spec, storage.as_strided_(shape, (stride, spec.stored_width, 1)), scale)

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
        self._scale = checks.scale("scale", scale, self.device)
        vars(self).pop("_parts", None)

    @property
    def pool(self) -> Pool:
        """The cache as kernels take it."""
        spec, storage = self._spec, self._storage
        if spec.is_packed and spec.codec.scaling is None:
            raise ValueError(f"no kernel takes the {spec.format} format yet; MLA_KERNELS=torch runs its references")
        return Pool(
            operand(storage),
            storage.stride(0),
            checks.scale("scale", self._scale, self.device) if spec.takes_scale else UNSCALED,  # It may have moved.
            *constants((spec.page_size, spec.stored_width, *spec.segments, spec.codec.scaling or Scaling(0))),
        )

    @property
    def is_regular(self) -> bool:
        """Whether kernels can copy its pages 16 bytes at a time."""
        return is_regular(Rows(self._storage, self._storage.stride(0), 0))

    @opaque(writes=("_storage",))
    @bound
    def write(
        self, slots: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, *, skip_slot: int | None = None
    ) -> None:
        """Stores real values, `[T, latent_dim]` and `[T, rope_dim]`. Tokens past the end of `slots` are skipped."""
        new = check_keys(self, slots, latent, k_rope, skip_slot)
        if devices.uses_reference(self.device):
            reference.write(self, *new)
        else:
            launch_store(self, new)

    def _empty_keys(
        self, slots: torch.Tensor, dtype: torch.dtype | None = None, **_: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec, count = self._spec, slots.shape[0]
        dtype = dtype or (torch.bfloat16 if spec.is_fp8 else spec.dtype)
        latent, k_rope = (allocate((count, width), dtype, self.device) for width in (spec.latent_dim, spec.rope_dim))
        return latent, k_rope

    @opaque(_empty_keys)
    @bound
    def read(
        self, slots: torch.Tensor, dtype: torch.dtype | None = None, *, skip_slot: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The real `(latent, k_rope)` of each slot, or zeros if it is skipped.

        `dtype` defaults to the cache's, and to bfloat16 for an FP8 cache.
        """
        skip_slot = check_slots("slots", slots, self.capacity, self.device, skip_slot)
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"dtype is {dtype!r}; it must be one of {', '.join(map(str, checks.FLOATS))}")
        latent, k_rope = self._empty_keys(slots, dtype)
        if devices.uses_reference(self.device):
            real = reference.read(self, slots, skip_slot)
            return latent.copy_(real[0]), k_rope.copy_(real[1])
        self._launch(read_kernel, len(slots), skip_slot, slots, latent, k_rope)
        return latent, k_rope

    @opaque(writes=("_storage",))
    @bound
    def copy(self, source_slots: torch.Tensor, target_slots: torch.Tensor, *, skip_slot: int | None = None) -> None:
        """Gives each target the bytes that its source had before the call; the two lists may overlap.

        A pair is skipped if either of its slots is.
        """
        skip_slot = check_slots("source_slots", source_slots, self.capacity, self.device, skip_slot)
        check_slots("target_slots", target_slots, self.capacity, self.device, skip_slot)
        count = len(source_slots)
        if len(target_slots) != count:
            raise ValueError(f"target_slots has {len(target_slots)} entries; it must have {count}, as source_slots has")
        check_targets("target_slots", target_slots, skip_slot, source_slots)
        if devices.uses_reference(self.device):
            reference.copy(self, source_slots, target_slots, skip_slot)
            return
        staging = operand(allocate((count, self._spec.stored_width), self._storage.dtype, self.device))
        for to_staging in (True, False):
            self._launch(copy_kernel, count, skip_slot, source_slots, target_slots, staging, TO_STAGING=to_staging)

    def _launch(
        self, kernel: triton.JITFunction, count: int, skip_slot: int, *tensors: torch.Tensor, **flags: Any
    ) -> None:
        if count:
            keys, warps = copying.gather(self._spec)
            grid = (triton.cdiv(count, keys),)
            arguments = (self.pool, *tensors, count, skip_slot, self.capacity, keys)
            launch(kernel, grid, self.device, *arguments, num_warps=warps, **flags)


class NewTokens(NamedTuple):
    """The keys that a call stores, checked."""

    slots: torch.Tensor
    latent: torch.Tensor
    k_rope: torch.Tensor
    skip_slot: int


def check_keys(
    cache: KVCache, slots: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, skip_slot: int | None
) -> NewTokens:
    checks.tensor("latent", latent, ("tokens", cache.spec.latent_dim), checks.FLOATS, cache.device)
    tokens = latent.shape[0]
    checks.tensor("k_rope", k_rope, (tokens, cache.spec.rope_dim), checks.FLOATS, cache.device)
    return NewTokens(slots, latent, k_rope, check_new_slots(slots, tokens, cache.capacity, cache.device, skip_slot))


def launch_store(
    cache: KVCache,
    new: NewTokens,
    queries: Queries | None = None,
    rotation: Rotation | None = None,
    positions: torch.Tensor | None = None,
    *,
    q_factor: torch.Tensor | None = None,
    w_uk: torch.Tensor | None = None,
    static_w_uk: bool = False,
) -> None:
    """The one launch of `KVCache.write`, `update_cache` and `update_cache_`."""
    tokens, heads = new.latent.shape[0], 0 if queries is None else queries.rope.base.shape[1]
    if not tokens:
        return
    spec, gpu, in_place = cache.spec, devices.describe(cache.device), queries is not None and queries.out is None
    if w_uk is None:
        config, rows = copying.store(spec, in_place), tokens * heads
        matrices, absorbers, run, projection, options = None, 0, 0, None, gpu.options(config.warps)
    else:  # A row's program then takes only its rope part.
        tiles = absorbing(tokens, w_uk.shape, gpu)
        config, rows = copying.store_beside_product(spec, tiles.config.tokens), tokens * heads if spec.rope_dim else 0
        matrices, absorbers, run = matrices_of(w_uk), programs(tiles.config, tokens, tiles.run), tiles.run
        projection, options = constants(tiles.config), gpu.options(tiles.warps, tiles.registers)
    grid = (absorbers + triton.cdiv(tokens, config.keys) + triton.cdiv(rows, config.rows),)
    keys = NewKeys(rows_of(new.latent), rows_of(new.k_rope))
    max_positions = 0 if rotation is None else len(rotation.cos_sin.base)
    operands = (cache.pool, keys, queries, matrices, rotation, new.slots, positions, q_factor)
    sizes = (tokens, len(new.slots), new.skip_slot, cache.capacity, max_positions, absorbers, run)
    fixed = (projection, static_w_uk and w_uk is not None, heads, config.keys, config.rows, in_place)
    launch(store_kernel, grid, cache.device, *operands, *sizes, *fixed, num_stages=1, **options)
