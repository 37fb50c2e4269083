"""What a layer does to its new tokens before it attends: rotate, quantise, store, and put the query together."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from mla_core.cache.kv_cache import KVCache, check_keys, launch_store
from mla_core.kernels.cache.rotary import Rotation
from mla_core.kernels.cache.store import Queries
from mla_core.kernels.common.rows import rows_of
from mla_core.reference import update as reference
from mla_core.reference.projection import per_head
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import Scale
from mla_core.runtime.compile import opaque
from mla_core.runtime.composite import Composite
from mla_core.runtime.launch import UNSCALED, allocate, constants
from mla_core.tuning.projection import MAX_WIDTH


@dataclass(frozen=True, eq=False)
class Rotary(Composite):
    """Rotary position embedding. `cos_sin` is `[positions, rope_dim]`: each pair's cosine, then each pair's sine.

    Pair i is columns `(i, i + rope_dim / 2)` in the "neox" style and `(2i, 2i + 1)` in the "gptj" style.
    """

    cos_sin: torch.Tensor
    style: str = "neox"

    _watched = True  # The table is often a buffer of the model's, which the model may change.

    def __post_init__(self) -> None:
        checks.tensor("cos_sin", self.cos_sin, ("positions", "rope_dim"), checks.FLOATS)
        if self.cos_sin.shape[1] % 2:
            raise ValueError(f"cos_sin has shape {list(self.cos_sin.shape)}; it must have an even number of columns")
        object.__setattr__(self, "style", checks.choice("style", self.style, ("neox", "gptj")))


def _empty_query(cache: KVCache, q_latent: torch.Tensor, q_scale: Scale | None = None, **_: object) -> torch.Tensor:
    dtype = q_latent.dtype if q_scale is None else checks.FP8
    return allocate((*q_latent.shape[:2], cache.spec.width), dtype, q_latent.device)


@opaque(_empty_query, writes=("_storage",))
@bound
def update_cache(
    cache: KVCache,
    slots: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    *,
    rotary: Rotary | None = None,
    positions: torch.Tensor | None = None,
    q_scale: Scale | None = None,
    q_factor: torch.Tensor | None = None,
    skip_slot: int | None = None,
    out: torch.Tensor | None = None,
    w_uk: torch.Tensor | None = None,
    static_w_uk: bool = False,
) -> torch.Tensor:
    """Stores the tokens' keys and returns their queries, `[T, H, R + E]`, with both rope parts rotated. One launch.

    `latent` is `[T, R]`, `k_rope` `[T, E]`, `q_latent` `[T, H, R]` and `q_rope` `[T, H, E]`. A token is not stored
    if its slot is negative, equals `skip_slot` or is past the end of `slots`; its query is produced all the same.

    `q_factor`, `[T]`, multiplies each token's query. With `q_scale` the result is FP8 and holds `query / q_scale`;
    without, it has the dtype of `out`, or else of `q_latent`.

    With `w_uk`, `[H, N, R]`, the query's first part is `[T, H, N]`, and the same launch absorbs each head's matrix.
    `static_w_uk` promises that no kernel which may still be running writes it, so it is loaded while those end.
    """
    checks.instance("cache", cache, KVCache)
    spec, device = cache.spec, cache.device
    new = check_keys(cache, slots, latent, k_rope, skip_slot)
    tokens, skip_slot = latent.shape[0], new.skip_slot
    checks.tensor(
        "q_latent", q_latent, (tokens, "heads", spec.latent_dim if w_uk is None else "N"), checks.FLOATS, device
    )
    _, heads, depth = q_latent.shape
    checks.instance("static_w_uk", static_w_uk, bool)
    if w_uk is not None:
        checks.dtype("q_latent's dtype, with w_uk,", q_latent.dtype, checks.FLOATS[: 3 if device.type == "cpu" else 2])
        checks.integer("q_latent's head count, with w_uk,", heads, 1)
        checks.integer("q_latent's width, with w_uk,", depth, 1, MAX_WIDTH)
        checks.strided("w_uk", w_uk, (heads, depth, spec.latent_dim), (q_latent.dtype,), device)
    checks.tensor("q_rope", q_rope, (tokens, heads, spec.rope_dim), checks.FLOATS, device)
    rotation = _rotation(cache, rotary, positions, tokens)
    if q_scale is not None:
        q_scale = checks.scale("q_scale", q_scale, device)
    if q_factor is not None:
        checks.tensor("q_factor", q_factor, (tokens,), checks.FLOATS, device)
    if out is None:
        out = _empty_query(cache, q_latent, q_scale)
    else:
        dtypes = checks.FLOATS if q_scale is None else (checks.FP8,)
        checks.tensor("out", out, (tokens, heads, spec.width), dtypes, device)
        checks.writable("out", out)

    if rotation is None:
        rotary = positions = None
    if devices.uses_reference(device):
        reference.store(cache, slots, latent, k_rope, rotary, positions, skip_slot)
        q_latent = q_latent if w_uk is None else per_head(q_latent, w_uk)
        q_latent, q_rope = (reference.nan_where_lost(part, cache, slots, skip_slot) for part in (q_latent, q_rope))
        return out.copy_(reference.query(q_latent, q_rope, rotary, positions, q_scale, q_factor))
    scale = UNSCALED if q_scale is None else q_scale
    queries = Queries(rows_of(q_latent), rows_of(q_rope), rows_of(out), scale)
    launch_store(cache, new, queries, rotation, positions, q_factor=q_factor, w_uk=w_uk, static_w_uk=static_w_uk)
    return out


@opaque(writes=("_storage", "k_rope", "q_rope"))
@bound
def update_cache_(
    cache: KVCache,
    slots: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    q_rope: torch.Tensor,
    *,
    rotary: Rotary | None = None,
    positions: torch.Tensor | None = None,
    skip_slot: int | None = None,
) -> None:
    """`update_cache` for an engine that rotates before it absorbs: rotates `k_rope` and `q_rope` where they are.

    Every token is rotated, stored or not. The cache gets the rotated key from float32, not by way of `k_rope`.
    """
    checks.instance("cache", cache, KVCache)
    new = check_keys(cache, slots, latent, k_rope, skip_slot)
    tokens, skip_slot = latent.shape[0], new.skip_slot
    checks.tensor("q_rope", q_rope, (tokens, "heads", cache.spec.rope_dim), checks.FLOATS, cache.device)
    checks.writable("k_rope", k_rope)
    checks.writable("q_rope", q_rope)
    rotation = _rotation(cache, rotary, positions, tokens)

    if not cache.spec.rope_dim:
        cache.write(slots, latent, k_rope, skip_slot=skip_slot)
    elif devices.uses_reference(cache.device):
        reference.store(cache, slots, latent, k_rope, rotary, positions, skip_slot)
        k_rope.detach().copy_(reference.rotate(k_rope[:, None], rotary, positions)[:, 0])
        rotated = reference.rotate(q_rope, rotary, positions)
        q_rope.detach().copy_(reference.nan_where_lost(rotated, cache, slots, skip_slot))
    else:
        queries = Queries(None, rows_of(q_rope), None, UNSCALED)
        launch_store(cache, new, queries, rotation, positions if rotation else None)


def _rotation(cache: KVCache, rotary: Rotary | None, positions: torch.Tensor | None, tokens: int) -> Rotation | None:
    """Checks `rotary` and `positions`. None if there is nothing to rotate."""
    if rotary is None:
        return None
    checks.instance("rotary", rotary, Rotary)
    checks.tensor("rotary.cos_sin", rotary.cos_sin, ("positions", cache.spec.rope_dim), checks.FLOATS, cache.device)
    if positions is None:
        raise TypeError(f"positions is None; with rotary, it must be a tensor of shape [{tokens}]")
    checks.tensor("positions", positions, (tokens,), checks.INDICES, cache.device)
    if checks.values_wanted(cache.device):
        checks.within("positions", positions, 0, len(rotary.cos_sin) - 1)
    return Rotation(rows_of(rotary.cos_sin), constants(rotary.style == "neox")) if cache.spec.rope_dim else None
