"""A decode workload's tensors, and its right answer."""

import functools
from dataclasses import replace

import torch

from mla_core import CacheSpec, KVCache
from mla_core.bench.workloads import MAX_LAYERS, POOL_TOKENS, SCALE, Case
from mla_core.formats import layouts
from mla_core.reference.cache import encode, read
from mla_core.testing.cases import random_trees


class Batch:
    """A case's tensors. As in an engine, there is one table of shuffled pages and a cache for each layer.

    With `tree`, each request's new tokens form a random tree instead of a chain.
    """

    def __init__(self, case: Case, device: torch.device, pool_tokens: int = POOL_TOKENS, tree: bool = False) -> None:
        spec, lengths, (heads, query_len) = case.spec, case.traffic.lengths, case.shape
        counts = torch.tensor([-(-length // spec.page_size) for length in lengths])
        own = counts.clone()
        for request, _, keys in case.traffic.forks:
            own[request] -= keys // spec.page_size
        live = int(own.sum())
        pool = _pool(replace(spec, page_size=1, layout="plain"), max(pool_tokens, live * spec.page_size), device)
        layers = min(MAX_LAYERS, len(pool) // spec.page_size // live)
        pages = len(pool) // spec.page_size // layers
        storages = pool[: layers * pages * spec.page_size].view(layers, pages, spec.page_size, -1)
        generator = torch.Generator(device).manual_seed(1)

        self.case, self.device = case, device
        self.caches = [KVCache(spec, storage) for storage in storages]
        self.live_pages = torch.randperm(pages, generator=generator, dtype=torch.int32, device=device)[:live]
        self._pages_of = pages_of = list(self.live_pages.split(own.tolist()))
        for request, other, keys in case.traffic.forks:
            pages_of[request] = torch.cat([pages_of[other][: keys // spec.page_size], pages_of[request]])
        self.page_table = torch.zeros(len(lengths), int(counts.max()), dtype=torch.int32, device=device)
        self.page_table[(torch.arange(int(counts.max())) < counts[:, None]).to(device)] = torch.cat(self._pages_of)
        self.kv_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.query_starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device=device) * query_len
        q = torch.randn(len(lengths) * query_len, heads, spec.width, generator=generator, device=device)
        self.q = q.to(case.query_dtype)
        self.tree_mask = random_trees([query_len] * len(lengths), seed=0).to(device) if tree else None

    def cache(self, layer: int) -> KVCache:
        return self.caches[layer % len(self.caches)]

    def new_tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The position and the slot of each query token."""
        page_size, query_len = self.case.spec.page_size, self.case.shape.query_len
        positions = self.kv_lens[:, None].long() + torch.arange(-query_len, 0, device=self.device)
        slots = self.page_table.gather(1, positions // page_size) * page_size + positions % page_size
        return positions.flatten(), slots.flatten()

    def error(self, out: torch.Tensor) -> float:
        """The relative error of layer 0's `out` in its worst request, so that no request hides behind the others."""
        return worst_error(out, self.answer)

    @functools.cached_property
    def answer(self) -> torch.Tensor:
        """Attention in float32 on the stored values, `[requests, query_len, heads, latent]`."""
        spec, query_len = self.case.spec, self.case.shape.query_len
        new = torch.arange(query_len, device=self.device)
        unseen = new > new.repeat(len(self.kv_lens))[:, None]
        if self.tree_mask is not None:
            unseen = self.tree_mask[:, None] >> new & 1 == 0
        queries, masks = (self.q.float() * SCALE).split(query_len), unseen[:, None].split(query_len)
        answers = []
        for q, mask, ids, length in zip(queries, masks, self._pages_of, self.case.traffic.lengths, strict=True):
            keys = self._keys(ids)[:length]
            scores = q @ keys.T
            scores[..., -query_len:].masked_fill_(mask, -torch.inf)
            answers.append(scores.softmax(-1) @ keys[:, : spec.latent_dim])
        return torch.stack(answers)

    def _keys(self, ids: torch.Tensor) -> torch.Tensor:
        """Layer 0's. The reference gathers value by value, and a grid of a hundred cells wants whole pages."""
        cache, spec = self.caches[0], self.case.spec
        token, column = (torch.arange(size, device=self.device) for size in (spec.page_size, spec.width))
        if spec.is_packed:
            return torch.cat(read(cache, (ids[:, None] * spec.page_size + token).flatten()), 1)
        # Not every torch can index FP8.
        keys = cache.storage.flatten(1).view(torch.uint8).index_select(0, ids).view(spec.dtype).float()
        if spec.layout != "plain":
            rows = [layouts.offset(part, token[:, None], column[: part.width]) for part in spec.segments if part.width]
            keys = keys[:, torch.cat(rows, 1)]
        return keys.view(-1, spec.width)


def worst_error(out: torch.Tensor, answer: torch.Tensor) -> float:
    """The largest relative error along the answer's first axis."""
    want = answer.flatten(1)
    return ((out.reshape(want.shape) - want).norm(dim=1) / want.norm(dim=1)).max().item()


@functools.lru_cache(maxsize=1)
def _pool(spec: CacheSpec, tokens: int, device: torch.device) -> torch.Tensor:
    """Normal values, which are valid pages of any size and layout. Drawn in parts, since FP8 needs a wider copy."""
    pool = torch.empty(tokens, spec.stored_width, dtype=spec.dtype, device=device)
    generator = torch.Generator(device).manual_seed(0)
    for part in pool.split(1 << 17):
        real = torch.randn(len(part), spec.width, generator=generator, device=device)
        part.copy_(encode(spec, real).view(spec.dtype) if spec.is_packed else real)
    return pool
