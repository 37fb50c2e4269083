"""A decode step in which any stray read or missed write shows.

Pages are shuffled and padded; every slot and query row that is not in use holds NaN; so do the output and the
workspace; unused table entries point far outside the pool; the softmax is peaked; no scale is 1.
"""

import functools
import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch

import mla_core as mla
from mla_core.absorbed.decode import reference_decode
from mla_core.absorbed.shard import WHOLE
from mla_core.formats.tokens import quantise
from mla_core.reference import cache as cache_reference
from mla_core.reference import decode as decode_reference
from mla_core.runtime.checks import FP8
from mla_core.testing.measures import relative_error
from mla_core.testing.numerics import NUMERICS

BOUND = 0.004
FP8_TERM_ERROR = 2.0**-10  # FlashMLA's is 2^-11 on a constant rope channel, and so is ours.
CACHE_SCALE, QUERY_SCALE = 0.37, 0.25
JUNK_PAGE = 2**31 - 1


def poisoned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """All bits set, which is NaN in every floating-point type."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 0xFF, dtype=torch.uint8, device=device).view(dtype)


def random_trees(sizes: Sequence[int], seed: int) -> torch.Tensor:
    """A `tree_mask` in which each token sees itself and what a random earlier one sees."""
    rng, masks = random.Random(seed), []
    for size in sizes:
        tree = [1][:size]
        for token in range(1, size):
            tree.append(rng.choice(tree) | 1 << token)
        masks += tree
    return torch.tensor(masks, dtype=torch.uint64).view(torch.int64)


class DecodeCase:
    """`query_lens` is one length for all requests or one for each. `sharpness` is the spread of the scores.

    With `tree`, each request's new tokens form a random tree. With `shard`, the cache holds that rank's keys of the
    same requests that the other ranks' cases hold. `numerics` names one of `NUMERICS`.
    """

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
        batch_invariant: bool = False,
        tree: bool = False,
        shard: mla.Shard = WHOLE,
        numerics: str = "gaussian",
    ) -> None:
        query_lens = [query_lens] * len(kv_lens) if isinstance(query_lens, int) else query_lens
        self.spec, self.heads, self.device, self.max_query_len = spec, heads, device, max(query_lens, default=0)
        self.scale = sharpness * spec.width**-0.5
        self._numerics = NUMERICS[numerics]
        self._random = torch.Generator(device).manual_seed(seed)
        self.kv_lens = torch.tensor(kv_lens, dtype=torch.int32, device=device)
        self.query_starts = torch.tensor([0, *itertools.accumulate(query_lens)], dtype=torch.int32, device=device)
        self.shard, self.tree_mask = shard, random_trees(query_lens, seed).to(device) if tree else None
        self._fill_cache(kv_lens, seed)

        tokens, dtype = sum(query_lens), query_dtype or spec.dtype
        self._numerics.queries(real := self._normal(tokens, heads, spec.width))
        self.q_scale = QUERY_SCALE if dtype == FP8 else None
        self.q = poisoned((tokens + padding_tokens, heads, spec.width), dtype, device)
        self.q[:tokens] = quantise(real, QUERY_SCALE) if dtype == FP8 else real
        sizes = (heads, max(len(kv_lens), 1), max(len(self.q), 1), device)
        self.builder = mla.MetadataBuilder(spec, *sizes, batch_invariant=batch_invariant)
        scratch = mla.workspace_bytes(spec, *sizes, batch_invariant=batch_invariant)
        self.workspace = poisoned((scratch,), torch.uint8, device)

    def build(self, **options: Any) -> mla.Step:
        options = {"max_query_len": self.max_query_len, "tree_mask": self.tree_mask, "shard": self.shard} | options
        return self.builder.build(self.page_table, self.kv_lens, self.query_starts, **options)

    def decode(self, step: mla.Step | None = None, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the LSE. `options` replace this case's own arguments."""
        return mla.decode(step=step or self.build(), return_lse=True, **self._arguments() | options)

    def expected(self, causal: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = self.page_table, self.kv_lens, self.query_starts, self.max_query_len
        step = mla.Step(self.builder, *inputs, causal, self.tree_mask, self.shard)
        return reference_decode(self.q.float() * (self.q_scale or 1.0), self.cache, step, self.scale)

    def verify(self, out: torch.Tensor, lse: torch.Tensor, causal: bool = True, invalid: Sequence[int] = ()) -> None:
        """Asserts the bound for each request by itself, so that a short one cannot hide behind the others.

        The `invalid` requests must be NaN throughout.
        """
        want, want_lse = self.expected(causal)
        bound = 1e-5 if self.q.dtype == torch.float32 else BOUND + self._fp8_product_error()
        for request, (begin, end) in enumerate(itertools.pairwise(self.query_starts.tolist())):
            if request in invalid:
                assert out[begin:end].isnan().all(), f"request {request} is invalid, but not NaN"
                want_lse[begin:end] = torch.nan
                continue
            error = relative_error(out[begin:end], want[begin:end])
            assert error <= bound, f"request {request} has a relative error of {error:.5f}"
        assert not out[want_lse == -torch.inf].any(), "a row that sees no key is not 0"
        torch.testing.assert_close(lse, want_lse, atol=bound, rtol=bound / 4, equal_nan=bool(invalid))

    def empty_output(self) -> torch.Tensor:
        dtype = torch.bfloat16 if self.q.dtype == FP8 else self.q.dtype
        return poisoned((len(self.q), self.heads, self.spec.value_width), dtype, self.device)

    def _fp8_product_error(self) -> float:
        """What an outlier adds to the error of Hopper's FP8 product, which keeps 14 bits of its largest term."""
        family = mla.choose_decode(self.spec, self.heads, device=self.device, query_dtype=self.q.dtype).family
        if self.q.dtype != FP8 or family != "hopper" or self._numerics is NUMERICS["gaussian"]:
            return 0.0
        keys = torch.cat(cache_reference.read(self.cache, torch.cat(self.slots)), 1)
        q = self.q.float().nan_to_num().flatten(0, 1) * QUERY_SCALE
        largest = (q.abs().amax(0) * keys.abs().amax(0)).max() if len(q) and len(keys) else 0
        return FP8_TERM_ERROR * float(largest) * self.scale

    def _arguments(self) -> dict[str, Any]:
        out = self.empty_output()
        own = {"q": self.q, "cache": self.cache, "scale": self.scale, "q_scale": self.q_scale, "out": out}
        return own | {"workspace": self.workspace.fill_(0xFF)}

    def _fill_cache(self, kv_lens: Sequence[int], seed: int) -> None:
        spec, device, shard = self.spec, self.device, self.shard
        held = [torch.arange(length) // shard.interleave % shard.world == shard.rank for length in kv_lens]
        counts = [-(-int(own.sum()) // spec.page_size) for own in held]
        pages, elements = sum(counts) + 2, spec.page_size * spec.stored_width
        stride = -(-elements // spec.codec.page_multiple) * spec.codec.page_multiple + 64
        storage = poisoned((pages, stride), spec.dtype, device)[:, :elements]
        self.cache = mla.KVCache(spec, storage.unflatten(1, (spec.page_size, spec.stored_width)), CACHE_SCALE)
        # Page 0 stays NaN, since that is where a masked read of the table leads.
        order = 1 + torch.randperm(pages - 1, generator=torch.Generator().manual_seed(seed)).to(device)
        table = torch.full((len(counts), max(counts, default=0) + 4), JUNK_PAGE, dtype=torch.int32, device=device)
        self.page_table, self.slots = table[:, :-3], []
        for row, is_held, own in zip(self.page_table, held, order[:-1].split(counts), strict=False):
            row[: len(own)] = own
            self._numerics.keys(keys := self._normal(len(is_held), spec.width), self.scale)
            keys = keys[is_held]
            position = torch.arange(len(keys), device=device)
            self.slots.append(own[position // spec.page_size] * spec.page_size + position % spec.page_size)
            cache_reference.write(self.cache, self.slots[-1], keys[:, : spec.latent_dim], keys[:, spec.latent_dim :])

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random, device=self.device)


class SparseCase(DecodeCase):
    """Each token lists `topk` slots of one context. A share, `holes`, of the entries is negative or past the end.

    With `ragged`, each token has a length, and the entries beyond it name a slot that holds NaN.
    """

    def __init__(
        self,
        spec: mla.CacheSpec,
        heads: int,
        tokens: int,
        topk: int,
        device: torch.device,
        *,
        context: int = 1000,
        holes: float = 0.1,
        ragged: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(spec, heads, [context], tokens, device, **options)
        self.query_starts = torch.arange(tokens + 1)  # Holds each token to the bound.
        draw = functools.partial(torch.randint, generator=self._random, device=device)
        invalid = torch.tensor([-1, -1, -(2**31), len(self.cache.storage) * spec.page_size, JUNK_PAGE], device=device)
        shape = (tokens, topk + 3)
        entries = torch.where(
            draw(1000, shape) < 1000 * holes, invalid[draw(5, shape)], self.slots[0][draw(context, shape)]
        )
        self.indices, self.lengths = entries.int()[:, :topk], draw(topk + 1, (tokens,)).int() if ragged else None
        if self.lengths is not None:
            self.indices[torch.arange(topk, device=device) >= self.lengths[:, None]] = 0

    def attend(self, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        own: dict[str, Any] = self._arguments() | {"indices": self.indices, "lengths": self.lengths}
        return mla.sparse_attention(return_lse=True, **own | options)

    def expected(self, causal: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        real = self.q.float() * (self.q_scale or 1.0)
        return decode_reference.sparse_attention(real, self.cache, self.indices, scale=self.scale, lengths=self.lengths)
