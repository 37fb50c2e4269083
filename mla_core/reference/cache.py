"""The references of `KVCache`'s methods."""

from __future__ import annotations

from typing import Protocol

import torch

from mla_core.formats.layouts import offset
from mla_core.formats.spec import CacheSpec
from mla_core.reference import as_a_kernel
from mla_core.runtime.checks import FP8, Scale


class Pages(Protocol):
    """What a reference needs of a `KVCache`."""

    @property
    def spec(self) -> CacheSpec: ...
    @property
    def storage(self) -> torch.Tensor: ...
    @property
    def scale(self) -> Scale: ...


def quantise(real: torch.Tensor, scale: Scale) -> torch.Tensor:
    """`real / scale` in FP8, saturating."""
    limit = torch.finfo(FP8).max
    return (real.float() / _on(real.device, scale)).clamp(-limit, limit).to(FP8)


def pack(real: torch.Tensor) -> torch.Tensor:
    """From `[T, 576]` to the packed format's `[T, 656]` bytes.

    Each scale is the least power of two from 2^-13 that keeps its values in range.
    """
    limit, groups = torch.finfo(FP8).max, real[:, :512].float().unflatten(1, (4, 128))
    powers = groups.new_tensor([2.0**exponent for exponent in range(-13, 121)])
    scales = powers[torch.searchsorted(powers * limit, groups.nan_to_num().abs().amax(2))]
    latent = (groups / scales[..., None]).clamp(-limit, limit).to(FP8).flatten(1)
    return torch.cat([part.view(torch.uint8) for part in (latent, scales, real[:, 512:].bfloat16())], 1)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """From `[T, 656]` bytes to `[T, 576]` in float32."""
    latent, scales, rope = packed.split([512, 16, 128], 1)
    latent = latent.view(FP8).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([latent, rope.view(torch.bfloat16).float()], 1)


@as_a_kernel()
def write(cache: Pages, slots: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, skip_slot: int = -1) -> None:
    kept = _kept(slots, skip_slot)
    real = torch.cat([latent.float(), k_rope.float()], 1)[: len(slots)][kept]
    _pages(cache)[_index(cache, slots[kept])] = _bits(_encode(cache, real))


def read(cache: Pages, slots: torch.Tensor, skip_slot: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
    """The real latents and rope parts, in float32."""
    spec, kept = cache.spec, _kept(slots, skip_slot)
    real = torch.zeros(len(slots), spec.width, dtype=torch.float32, device=cache.storage.device)
    real[kept] = _decode(cache, _pages(cache)[_index(cache, slots[kept])])
    return real[:, : spec.latent_dim].contiguous(), real[:, spec.latent_dim :].contiguous()


def copy(cache: Pages, source_slots: torch.Tensor, target_slots: torch.Tensor, skip_slot: int = -1) -> None:
    pages, kept = _pages(cache), _kept(source_slots, skip_slot) & _kept(target_slots, skip_slot)
    pages[_index(cache, target_slots[kept])] = pages[_index(cache, source_slots[kept])]


def _encode(cache: Pages, real: torch.Tensor) -> torch.Tensor:
    if cache.spec.is_packed:
        return pack(real)
    return quantise(real, cache.scale) if cache.spec.is_fp8 else real.to(cache.spec.dtype)


def _decode(cache: Pages, bits: torch.Tensor) -> torch.Tensor:
    if cache.spec.is_packed:
        return unpack(bits)
    stored = bits.view(cache.spec.dtype).float()
    return stored * _on(cache.storage.device, cache.scale) if cache.spec.is_fp8 else stored


def _kept(slots: torch.Tensor, skip_slot: int) -> torch.Tensor:
    return (slots >= 0) & (slots.long() != skip_slot)


def _index(cache: Pages, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indexes `_pages` to give `[slots, stored_width]`."""
    spec, slots = cache.spec, slots.long()[:, None]
    token = slots % spec.page_size
    if spec.is_packed:
        return slots // spec.page_size, token * spec.stored_width + torch.arange(spec.stored_width, device=slots.device)
    offsets = [offset(segment, token, torch.arange(segment.width, device=slots.device)) for segment in spec.segments]
    return slots // spec.page_size, torch.cat(offsets, 1)


def _pages(cache: Pages) -> torch.Tensor:
    return _bits(cache.storage).flatten(1)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, which torch can index for every dtype, and which keep a NaN's bits."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def _on(device: torch.device, scale: Scale) -> torch.Tensor:
    """On a GPU, torch divides by a plain number by multiplying with its inverse, which rounds differently."""
    return torch.as_tensor(scale, dtype=torch.float32, device=device).reshape(())
