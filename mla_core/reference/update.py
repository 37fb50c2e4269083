"""The steps of `update_cache` and `update_cache_`: rotate, store, and put the query together."""

from __future__ import annotations

from typing import Protocol

import torch

from mla_core.formats.tokens import quantise
from mla_core.reference import as_a_kernel
from mla_core.reference.cache import Pages, is_lost, write
from mla_core.runtime.checks import Scale


class Angles(Protocol):
    """What a reference needs of a `Rotary`."""

    @property
    def cos_sin(self) -> torch.Tensor: ...
    @property
    def style(self) -> str: ...


@as_a_kernel()
def rotate(x: torch.Tensor, rotary: Angles | None, positions: torch.Tensor | None) -> torch.Tensor:
    """`[tokens, heads, rope_dim]` turned by each token's angles, in float32; NaN if its position has none."""
    x = x.float()
    if rotary is None:
        return x
    half = x.shape[-1] // 2
    assert positions is not None
    known = (positions >= 0) & (positions < len(rotary.cos_sin))
    angles = x.new_full((len(x), 1, 2 * half), torch.nan)
    angles[known, 0] = rotary.cos_sin[positions[known]].float()
    cos, sin = angles[..., :half], angles[..., half:]
    if rotary.style == "neox":
        a, b = x[..., :half], x[..., half:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def nan_where_lost(q: torch.Tensor, cache: Pages, slots: torch.Tensor, skip_slot: int) -> torch.Tensor:
    """A token whose slot is past the pool has no key to attend to, and so no query."""
    lost = torch.nn.functional.pad(is_lost(cache, slots, skip_slot), (0, len(q) - len(slots)))
    return q.masked_fill(lost[:, None, None], torch.nan)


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
