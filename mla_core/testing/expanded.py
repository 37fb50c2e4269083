"""Cases of `prefill` and `extend` in which any stray read or missed write shows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton

import mla_core as mla
from mla_core.reference import cache as cache_reference
from mla_core.reference import prefill as reference
from mla_core.testing.cases import BOUND, CACHE_SCALE, JUNK_PAGE, poisoned
from mla_core.testing.measures import relative_error
from mla_core.testing.numerics import NUMERICS

SCALE = 0.135
BOUNDS = {torch.bfloat16: BOUND, torch.float16: BOUND / 8}
Lengths = Sequence[tuple[int, int]]


class PrefillCase(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
    v: torch.Tensor
    query_starts: torch.Tensor
    key_starts: torch.Tensor

    @classmethod
    def make(
        cls,
        lengths: Lengths,
        device: torch.device,
        heads: int = 2,
        widths: tuple[int, int, int] = (128, 64, 128),
        dtype: torch.dtype = torch.bfloat16,
        pair: bool = True,
        seed: int = 0,
        numerics: str = "gaussian",
    ) -> PrefillCase:
        """`lengths` are (queries, keys); `widths` are a head's own key, the shared rope part and the value.

        The query is head-major, keys and values are slices of one projection, and the spare rows of each hold NaN.
        """
        (nope, rope, value), generator = widths, torch.Generator(device).manual_seed(seed)
        starts = [*accumulate((n for n, _ in lengths), initial=0)], [*accumulate((n for _, n in lengths), initial=3)]
        tokens, keys = starts[0][-1], starts[1][-1]

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device).to(dtype)

        q = normal(heads, tokens + 2, nope + rope).transpose(0, 1)
        projected, k_rope = normal(keys + 3, heads, nope + value), normal(keys + 3, 16 + rope)[:, 16:]
        NUMERICS[numerics].queries(q)
        for own in map(slice, starts[1], starts[1][1:]):
            whole = torch.cat([projected[own, :, :nope], k_rope[own, None].expand(-1, heads, -1)], -1)
            NUMERICS[numerics].keys(whole, SCALE)
            projected[own, :, :nope], k_rope[own] = whole[..., :nope], whole[:, 0, nope:]
        for spare in (q[tokens:], projected[:3], projected[keys:], k_rope[:3], k_rope[keys:]):
            spare.fill_(torch.nan)
        k_nope, v = projected.split([nope, value], -1)
        k = (k_nope, k_rope) if pair else torch.cat([k_nope, k_rope[:, None].expand(-1, heads, -1)], -1)
        return cls(q, k, v, *(torch.tensor(offsets, dtype=torch.int32, device=device) for offsets in starts))

    def run(self, out_dtype: torch.dtype | None = None, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        out = self.q.new_full((*self.q.shape[:2], self.v.shape[2]), torch.nan, dtype=out_dtype)
        return mla.prefill(*self, scale=SCALE, out=out, return_lse=True, **options)

    def verify(self, causal: bool = True, out_dtype: torch.dtype | None = None, **options: Any) -> None:
        """Runs it, and holds each row to twice the bound, so that an empty one must be exactly 0."""
        out, lse = self.run(out_dtype, causal=causal, **options)
        want, want_lse = reference.prefill(*self, scale=SCALE, causal=causal)
        torch.testing.assert_close(lse, want_lse, atol=1e-4, rtol=1e-5)
        error, bound = relative_error(out, want), BOUNDS[self.q.dtype]
        assert error <= bound, f"the relative error is {error:.5f}"
        assert ((out - want).norm(dim=-1) <= 2 * bound * want.norm(dim=-1)).all(), "a row is past twice the bound"


class ExtendCase:
    """Requests of (new, cached) tokens on shuffled pages. What they do not own is NaN, or a wild page id."""

    def __init__(
        self,
        spec: mla.CacheSpec,
        lengths: Lengths,
        device: torch.device,
        heads: int = 2,
        widths: tuple[int, int] = (64, 64),
        seed: int = 0,
        numerics: str = "gaussian",
    ) -> None:
        self.spec, self.heads, self.widths, self._numerics = spec, heads, widths, NUMERICS[numerics]
        self.query_lens, self.prefix_lens = (list(column) for column in zip(*lengths, strict=True))
        self.projected: list[int] = []  # How many latents each call of `up_project` got.
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device).bfloat16()

        counts = [triton.cdiv(prefix, spec.page_size) for prefix in self.prefix_lens]
        storage = poisoned((sum(counts) + 1, spec.page_size, spec.stored_width), spec.dtype, device)
        self.cache = mla.KVCache(spec, storage, CACHE_SCALE)
        pages = torch.randperm(sum(counts), generator=generator, device=device).split(counts)
        self.table = torch.full((len(lengths), max(counts) + 3), JUNK_PAGE, dtype=torch.int32, device=device)[:, 1:]
        self.slots = []
        for row, ids, prefix in zip(self.table, pages, self.prefix_lens, strict=True):
            row[: len(ids)] = ids
            slots = (ids[:, None] * spec.page_size + torch.arange(spec.page_size, device=device)).flatten()[:prefix]
            self._shape(keys := normal(prefix, spec.width))
            cache_reference.write(self.cache, slots, *keys.split([spec.latent_dim, spec.rope_dim], 1))
            self.slots.append(slots)
        tokens = sum(self.query_lens)
        self.q = normal(tokens, heads, widths[0] + spec.rope_dim)
        self._numerics.queries(self.q[..., widths[0] :])
        self._shape(new := normal(tokens, spec.width))
        self.latent, self.k_rope = new.split([spec.latent_dim, spec.rope_dim], 1)
        self.weight = normal(spec.latent_dim, heads * sum(widths)) * spec.latent_dim**-0.5

    def _shape(self, keys: torch.Tensor) -> None:
        """Only the rope part, since the projection would smear a latent's channels."""
        self._numerics.keys(keys[:, self.spec.latent_dim :], SCALE)

    def up_project(self, latent: torch.Tensor) -> Any:
        self.projected.append(len(latent))
        return (latent @ self.weight).unflatten(1, (self.heads, -1)).split(self.widths, -1)

    def plan(self, **changes: Any) -> mla.ExtendPlan:
        own: dict[str, Any] = {name: getattr(self, name) for name in ("spec", "query_lens", "prefix_lens", "heads")}
        own["page_table"] = self.table
        return mla.ExtendPlan(**own | changes)

    def run(self, plan: mla.ExtendPlan, **changes: Any) -> tuple[torch.Tensor, torch.Tensor]:
        own = {name: getattr(self, name) for name in ("q", "latent", "k_rope", "cache", "up_project")}
        return mla.extend(plan=plan, scale=SCALE, return_lse=True, **own | changes)

    def verify(self, out: torch.Tensor, lse: torch.Tensor) -> None:
        """Against one causal attention over each request's whole context."""
        new = torch.cat([self.latent, self.k_rope], 1).split(self.query_lens)
        old = [torch.cat(cache_reference.read(self.cache, slots), 1).bfloat16() for slots in self.slots]
        contexts = [torch.cat(parts) for parts in zip(old, new, strict=True)]
        latent, k_rope = torch.cat(contexts).split([self.spec.latent_dim, self.spec.rope_dim], 1)
        k_nope, v = self.up_project(latent)
        starts = (torch.tensor([0, *accumulate(lengths)]) for lengths in (self.query_lens, map(len, contexts)))
        want, want_lse = reference.prefill(self.q, (k_nope, k_rope), v, *starts, scale=SCALE)
        for request, pair in enumerate(zip(out.split(self.query_lens), want.split(self.query_lens), strict=True)):
            error = relative_error(*pair)
            assert error <= BOUND, f"request {request} has a relative error of {error:.5f}"
        # A product of another height may round a few keys the other way.
        torch.testing.assert_close(lse, want_lse, atol=5e-3, rtol=0)
