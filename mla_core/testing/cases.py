"""A decode step in which any stray read or missed write shows.

Pages are shuffled and padded; every slot and query row that is not in use holds NaN; so do the output and the
workspace; unused table entries point far outside the pool; the softmax is peaked; no scale is 1.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

import mla_core as mla
from mla_core.checks import FP8
from mla_core.reference import cache as cache_twin
from mla_core.reference import decode as decode_twin
from mla_core.testing.measures import relative_error

BOUND = 0.004
CACHE_SCALE, QUERY_SCALE = 0.37, 0.25
JUNK_PAGE = 2**31 - 1


def poisoned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """All bits set, which is NaN in every floating-point type."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 0xFF, dtype=torch.uint8, device=device).view(dtype)


class DecodeCase:
    """`query_lens` is one length for all requests or one for each. `sharpness` is the spread of the scores."""

    def __init__(
        self,
        spec: mla.CacheSpec,
        heads: int,
        kv_lens: Sequence[int],
        query_lens: int | Sequence[int],
        device: torch.device,
        *,
        query_dtype: torch.dtype | None = None,
        padding_tokens: int = 0,
        sharpness: float = 3.0,
        seed: int = 0,
    ) -> None:
        query_lens = [query_lens] * len(kv_lens) if isinstance(query_lens, int) else query_lens
        self.spec, self.heads, self.device, self.max_query_len = spec, heads, device, max(query_lens, default=0)
        self.scale = sharpness * spec.width**-0.5
        self._random = torch.Generator(device).manual_seed(seed)
        self.kv_lens = torch.tensor(kv_lens, dtype=torch.int32, device=device)
        self.query_starts = torch.tensor([0, *itertools.accumulate(query_lens)], dtype=torch.int32, device=device)
        self._fill_cache(kv_lens)

        tokens, dtype = sum(query_lens), query_dtype or spec.dtype
        real = self._normal(tokens, heads, spec.width)
        self.q_scale = QUERY_SCALE if dtype == FP8 else None
        self.q = poisoned((tokens + padding_tokens, heads, spec.width), dtype, device)
        self.q[:tokens] = cache_twin.quantise(real, QUERY_SCALE) if dtype == FP8 else real
        sizes = (heads, max(len(kv_lens), 1), max(len(self.q), 1), device)
        self.builder = mla.MetadataBuilder(spec, *sizes)
        self.workspace = poisoned((mla.workspace_bytes(spec, *sizes),), torch.uint8, device)

    def build(self, **options: Any) -> mla.Step:
        options.setdefault("max_query_len", self.max_query_len)
        return self.builder.build(self.page_table, self.kv_lens, self.query_starts, **options)

    def decode(self, step: mla.Step | None = None, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the LSE. `options` replace this case's own arguments."""
        dtype = torch.bfloat16 if self.q.dtype == FP8 else self.q.dtype
        out = poisoned((len(self.q), self.heads, self.spec.latent_dim), dtype, self.device)
        own = {"q": self.q, "cache": self.cache, "scale": self.scale, "q_scale": self.q_scale, "out": out}
        arguments: dict[str, Any] = own | {"workspace": self.workspace.fill_(0xFF)} | options
        return mla.decode(step=step or self.build(), return_lse=True, **arguments)

    def expected(self, causal: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        step = mla.Step(self.builder, self.page_table, self.kv_lens, self.query_starts, self.max_query_len, causal)
        return decode_twin.decode(self.q.float() * (self.q_scale or 1.0), self.cache, step, scale=self.scale)

    def verify(self, out: torch.Tensor, lse: torch.Tensor, causal: bool = True) -> None:
        """Asserts the bound for each request by itself, so that a short one cannot hide behind the others."""
        want, want_lse = self.expected(causal)
        bound = 1e-5 if self.q.dtype == torch.float32 else BOUND
        for request, (begin, end) in enumerate(itertools.pairwise(self.query_starts.tolist())):
            error = relative_error(out[begin:end], want[begin:end])
            assert error <= bound, f"request {request} has a relative error of {error:.5f}"
        assert not out[want_lse == -torch.inf].any(), "a row that sees no key is not 0"
        torch.testing.assert_close(lse, want_lse, atol=bound, rtol=bound / 4)

    def _fill_cache(self, kv_lens: Sequence[int]) -> None:
        spec, device = self.spec, self.device
        counts = [-(-length // spec.page_size) for length in kv_lens]
        pages, elements = sum(counts) + 2, spec.page_size * spec.width
        storage = poisoned((pages, elements + 64), spec.dtype, device)[:, :elements]
        self.cache = mla.KVCache(spec, storage.unflatten(1, (spec.page_size, spec.width)), CACHE_SCALE)
        # Page 0 stays NaN, since that is where a masked read of the table leads.
        order = 1 + torch.randperm(pages - 1, generator=self._random, device=device)
        table = torch.full((len(counts), max(counts, default=0) + 4), JUNK_PAGE, dtype=torch.int32, device=device)
        self.page_table = table[:, :-3]
        for row, length, own in zip(self.page_table, kv_lens, order[:-1].split(counts), strict=False):
            row[: len(own)] = own
            position = torch.arange(length, device=device)
            slots = own[position // spec.page_size] * spec.page_size + position % spec.page_size
            cache_twin.write(
                self.cache, slots, self._normal(length, spec.latent_dim), self._normal(length, spec.rope_dim)
            )

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random, device=self.device)
