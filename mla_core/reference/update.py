"""The references of `update_cache` and `update_cache_`, in three steps."""

from __future__ import annotations

from typing import Protocol

import torch

from mla_core.reference import as_a_kernel
from mla_core.reference.cache import Pages, quantise, write
from mla_core.runtime.checks import Scale


class Angles(Protocol):
    """What a reference needs of a `Rotary`."""

    @property
    def cos_sin(self) -> torch.Tensor: ...
    @property
    def style(self) -> str: ...


@as_a_kernel()
def rotate(x: torch.Tensor, rotary: Angles | None, positions: torch.Tensor | None) -> torch.Tensor:
    """`[tokens, heads, rope_dim]` turned by each token's angles, in float32."""
    x = x.float()
    if rotary is None:
        return x
    half = x.shape[-1] // 2
    angles = rotary.cos_sin[positions].float()[:, None]
    cos, sin = angles[..., :half], angles[..., half:]
    if rotary.style == "neox":
        a, b = x[..., :half], x[..., half:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def store(
    cache: Pages,
    slots: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    rotary: Angles | None = None,
    positions: torch.Tensor | None = None,
    skip_slot: int = -1,
) -> None:
    write(cache, slots, latent, rotate(k_rope[:, None], rotary, positions)[:, 0], skip_slot)


@as_a_kernel()
def query(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    rotary: Angles | None = None,
    positions: torch.Tensor | None = None,
    q_scale: Scale | None = None,
    q_factor: torch.Tensor | None = None,
) -> torch.Tensor:
    """In FP8 with `q_scale`, and otherwise in float32."""
    q = torch.cat([q_latent.float(), rotate(q_rope, rotary, positions)], -1)
    if q_factor is not None:
        q = q * q_factor.float()[:, None, None]
    return q if q_scale is None else quantise(q, q_scale)
