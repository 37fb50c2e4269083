"""Writing, reading and copying tokens, by the format's `encode` and `decode` and the layout's `offset`."""

from __future__ import annotations

from typing import Protocol

import torch

from mla_core.formats.layouts import offset
from mla_core.formats.spec import CacheSpec
from mla_core.reference import as_a_kernel
from mla_core.runtime.checks import NO_PAGE, Scale


class Pages(Protocol):
    """What a reference needs of a `KVCache`."""

    @property
    def spec(self) -> CacheSpec: ...
    @property
    def storage(self) -> torch.Tensor: ...
    @property
    def scale(self) -> Scale: ...


def encode(spec: CacheSpec, real: torch.Tensor, scale: Scale = 1.0) -> torch.Tensor:
    """From real `[T, width]` keys to the bits of their `[T, stored_width]` elements, in the order of `Fields`."""
    numbers = spec.codec.encode(spec.fields, real[:, : spec.latent_dim], real[:, spec.latent_dim :], scale)
    return torch.cat([_bits(part, spec.dtype) for part in numbers], 1)


def decode(spec: CacheSpec, bits: torch.Tensor, scale: Scale = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `encode`, as float32 latents and rope parts."""
    parts = bits.split([field.nbytes // bits.itemsize for field in spec.fields], 1)
    latent, scales, rope, tail = (part.view(field.dtype) for part, field in zip(parts, spec.fields, strict=True))
    return spec.codec.decode(spec.fields, (latent, scales, rope, tail), scale)


@as_a_kernel()
def write(cache: Pages, slots: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, skip_slot: int = -1) -> None:
    real = torch.cat([latent.float(), k_rope.float()], 1)[: len(slots)]
    _scatter(cache, slots, _kept(slots, skip_slot), encode(cache.spec, real, cache.scale))


def read(cache: Pages, slots: torch.Tensor, skip_slot: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
    """The real latents and rope parts, in float32."""
    kept = _kept(slots, skip_slot)[:, None]
    latent, rope = decode(cache.spec, _gather(cache, slots), cache.scale)
    return latent.where(kept, 0), rope.where(kept, 0)


def copy(cache: Pages, source_slots: torch.Tensor, target_slots: torch.Tensor, skip_slot: int = -1) -> None:
    kept = _kept(source_slots, skip_slot) & _kept(target_slots, skip_slot)
    _scatter(cache, target_slots, kept, _gather(cache, source_slots))


def capacity(cache: Pages) -> int:
    return len(cache.storage) * cache.spec.page_size


def is_lost(cache: Pages, slots: torch.Tensor, skip_slot: int = -1) -> torch.Tensor:
    """Which slots are past the pool."""
    return _kept(slots, skip_slot) & (slots.long() >= capacity(cache))


def slots_of(pages: torch.Tensor, positions: torch.Tensor, page_size: int) -> torch.Tensor:
    """From positions in a request, through its row of the page table. A negative page is past any pool."""
    page = pages[positions // page_size].long()
    return page.where((page >= 0) & (page < NO_PAGE), NO_PAGE) * page_size + positions % page_size


def _kept(slots: torch.Tensor, skip_slot: int) -> torch.Tensor:
    return (slots >= 0) & (slots.long() != skip_slot)


def _gather(cache: Pages, slots: torch.Tensor) -> torch.Tensor:
    """A slot outside the pool has all bits set, which is NaN in every format."""
    pages, exists = _pages(cache), (slots >= 0) & ~is_lost(cache, slots)
    bits = pages.new_full((len(slots), cache.spec.stored_width), -1)
    bits[exists] = pages[_index(cache.spec, slots[exists])]
    return bits


def _scatter(cache: Pages, slots: torch.Tensor, kept: torch.Tensor, bits: torch.Tensor) -> None:
    kept = kept & ~is_lost(cache, slots)
    _pages(cache)[_index(cache.spec, slots[kept])] = bits[kept]


def _index(spec: CacheSpec, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indexes `_pages` to give `[slots, stored_width]`."""
    slots, offsets = slots.long()[:, None], []
    for field, segment in zip(spec.fields, spec.segments, strict=True):
        size = field.dtype.itemsize // spec.dtype.itemsize  # In elements of storage.
        element = torch.arange(field.elements * size, device=slots.device)
        offsets.append(offset(segment, slots % spec.page_size, element // size) * size + element % size)
    return slots // spec.page_size, torch.cat(offsets, 1)


def _pages(cache: Pages) -> torch.Tensor:
    return _bits(cache.storage, cache.spec.dtype).flatten(1)


def _bits(tensor: torch.Tensor, like: torch.dtype) -> torch.Tensor:
    """As integers, which torch can index for every dtype, and which keep a NaN's bits."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[like.itemsize])
