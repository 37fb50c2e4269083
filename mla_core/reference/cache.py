"""The twins of `KVCache`'s methods."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mla_core.checks import FP8, Scale
from mla_core.layouts import offset

if TYPE_CHECKING:
    from mla_core.cache import KVCache


def quantise(real: torch.Tensor, scale: Scale) -> torch.Tensor:
    """`real / scale` in FP8, saturating."""
    limit = torch.finfo(FP8).max
    return (real.float() / _on(real.device, scale)).clamp(-limit, limit).to(FP8)


def write(cache: KVCache, slots: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, skip_slot: int = -1) -> None:
    kept = _kept(slots, skip_slot)
    real = torch.cat([latent.float(), k_rope.float()], 1)[: len(slots)][kept]
    stored = quantise(real, cache.scale) if cache.spec.is_fp8 else real.to(cache.spec.dtype)
    _pages(cache)[_index(cache, slots[kept])] = _bits(stored)


def read(cache: KVCache, slots: torch.Tensor, skip_slot: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
    """The real latents and rope parts, in float32."""
    spec, kept = cache.spec, _kept(slots, skip_slot)
    stored = _pages(cache)[_index(cache, slots[kept])].view(spec.dtype).float()
    real = stored.new_zeros(len(slots), spec.width)
    real[kept] = stored * _on(cache.device, cache.scale) if spec.is_fp8 else stored
    return real[:, : spec.latent_dim].contiguous(), real[:, spec.latent_dim :].contiguous()


def copy(cache: KVCache, source_slots: torch.Tensor, target_slots: torch.Tensor, skip_slot: int = -1) -> None:
    pages, kept = _pages(cache), _kept(source_slots, skip_slot) & _kept(target_slots, skip_slot)
    pages[_index(cache, target_slots[kept])] = pages[_index(cache, source_slots[kept])]


def _kept(slots: torch.Tensor, skip_slot: int) -> torch.Tensor:
    return (slots >= 0) & (slots.long() != skip_slot)


def _index(cache: KVCache, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indexes `_pages` to give `[slots, width]`."""
    spec, slots = cache.spec, slots.long()[:, None]
    token = slots % spec.page_size
    offsets = [offset(segment, token, torch.arange(segment.width, device=slots.device)) for segment in spec.segments]
    return slots // spec.page_size, torch.cat(offsets, 1)


def _pages(cache: KVCache) -> torch.Tensor:
    return _bits(cache.storage).flatten(1)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, which torch can index for every dtype, and which keep a NaN's bits."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def _on(device: torch.device, scale: Scale) -> torch.Tensor:
    """On a GPU, torch divides by a plain number by multiplying with its inverse, which rounds differently."""
    return torch.as_tensor(scale, dtype=torch.float32, device=device).reshape(())
