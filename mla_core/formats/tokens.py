"""Which numbers a cached token holds, and how real values become them. `layouts` says where in a page they lie.

A format is one `Format` record in `FORMATS`. Storage, addresses and the references follow from it. The kernels take
it once their device code has its `encode` and `decode` too: see `KERNEL_FORMATS` in `kernels/common/paging.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mla_core.runtime.checks import FP8, Scale

FP8_MAX = torch.finfo(FP8).max


class Field(NamedTuple):
    """`width` elements of one type in each token. The kernels take each element for one column."""

    width: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.width * self.dtype.itemsize


class Fields(NamedTuple):
    """A token's parts, in the order of their bytes. Each of the `scales` serves an equal share of the latent."""

    latent: Field
    scales: Field
    rope: Field


Numbers = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""`[T, width]` for each of the `Fields`."""


@dataclass(frozen=True)
class Format:
    """One way to store a token."""

    fields: Callable[[int, int, torch.dtype], Fields]  # From a spec's `latent_dim`, `rope_dim` and `dtype`.
    encode: Callable[[Fields, torch.Tensor, torch.Tensor, Scale], Numbers]  # From a real latent and rope part.
    decode: Callable[[Numbers, Scale], tuple[torch.Tensor, torch.Tensor]]  # Back to them, in float32.
    requires: Mapping[str, object]  # The attributes of a spec that it leaves no choice in.
    query_dtype: torch.dtype | None = None  # The usual one, if not the cache's.
    value_width: int | None = None  # How many of a key's first columns are its value, if not just the latent's.


def quantise(real: torch.Tensor, scale: Scale) -> torch.Tensor:
    """`real / scale` in FP8, saturating."""
    return (real.float() / _on(real.device, scale)).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _on(device: torch.device, scale: Scale) -> torch.Tensor:
    """On a GPU, torch divides by a plain number by multiplying with its inverse, which rounds differently."""
    return torch.as_tensor(scale, dtype=torch.float32, device=device).reshape(())


def _uniform_fields(latent_dim: int, rope_dim: int, dtype: torch.dtype) -> Fields:
    return Fields(Field(latent_dim, dtype), Field(0, dtype), Field(rope_dim, dtype))


def _encode_uniform(fields: Fields, latent: torch.Tensor, rope: torch.Tensor, scale: Scale) -> Numbers:
    dtype = fields.latent.dtype
    latent, rope = (quantise(part, scale) if dtype == FP8 else part.to(dtype) for part in (latent, rope))
    return latent, latent[:, :0], rope


def _decode_uniform(numbers: Numbers, scale: Scale) -> tuple[torch.Tensor, torch.Tensor]:
    latent, _, rope = numbers
    factor = _on(latent.device, scale if latent.dtype == FP8 else 1.0)
    return latent.float() * factor, rope.float() * factor


def _ds_mla_fields(latent_dim: int, rope_dim: int, _: torch.dtype) -> Fields:
    return Fields(Field(latent_dim, FP8), Field(latent_dim // 128, torch.float32), Field(rope_dim, torch.bfloat16))


def _encode_scaled(fields: Fields, latent: torch.Tensor, rope: torch.Tensor, _: Scale) -> Numbers:
    """Each scale is the least power of two from 2^-13 that keeps its values in range."""
    groups = latent.float().unflatten(1, (fields.scales.width, -1))
    powers = groups.new_tensor([2.0**exponent for exponent in range(-13, 121)])
    scales = powers[torch.searchsorted(powers * FP8_MAX, groups.nan_to_num().abs().amax(2))]
    return quantise(groups / scales[..., None], 1.0).flatten(1), scales, rope.to(fields.rope.dtype)


def _decode_scaled(numbers: Numbers, _: Scale) -> tuple[torch.Tensor, torch.Tensor]:
    latent, scales, rope = numbers
    return (latent.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1), rope.float()


FORMATS = {
    # Every number has the spec's dtype. An FP8 cache has one scale for all of them.
    "uniform": Format(_uniform_fields, _encode_uniform, _decode_uniform, requires={}),
    # DeepSeek-V3.2's 656 bytes: 512 FP8 latents, a float32 scale for each 128 of them, and 64 bfloat16 rope values.
    "fp8_ds_mla": Format(
        _ds_mla_fields,
        _encode_scaled,
        _decode_scaled,
        requires={"dtype": FP8, "latent_dim": 512, "rope_dim": 64, "layout": "plain"},
        query_dtype=torch.bfloat16,
    ),
}
