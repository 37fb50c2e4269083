"""DeepSeek-V4's attention: one softmax over a window, entries of a compressed cache and a sink, on 584-byte tokens."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import mla_core as mla
from mla_core.absorbed.sparse import Lists
from mla_core.bench.batch import worst_error
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.decoders import PEER_BOUND
from mla_core.bench.peers import Peers
from mla_core.bench.sparse import PEER_HEADS, SHAPES, TIMED_TOKENS, by_heads
from mla_core.bench.workloads import MAX_LAYERS, POOL_TOKENS, Shape
from mla_core.reference import cache as reference
from mla_core.runtime.checks import FP8

WIDTH, WINDOW, WINDOW_PAGE, BLOCK = 512, 128, 64, 256  # vLLM's page of a compressed cache covers a block of tokens.
SCALE = WIDTH**-0.5
POOL_ENTRIES = 2 * POOL_TOKENS  # As many bytes as the other suites take.
UNINDEXED_RATIO = 128  # A layer with this one has no indexer, and attends to every entry.
UNPACKED = mla.CacheSpec(1, WIDTH, 0)
LIST_MULTIPLE = 128  # The engines pad a list to it.


class Layer(NamedTuple):
    """A kind of layer, and the context at which it is timed."""

    ratio: int
    top_k: int
    context: int

    def __str__(self) -> str:
        return f"{'all' if self.ratio == UNINDEXED_RATIO else f'top {self.top_k}'} at ratio {self.ratio}"


def layer_of(ratio: int, index_topk: int, context: int) -> Layer:
    every = -(-(context // ratio) // LIST_MULTIPLE) * LIST_MULTIPLE
    return Layer(ratio, every if ratio == UNINDEXED_RATIO else index_topk, context)


LAYERS = {"top 512 at ratio 4, 32k": Layer(4, 512, 1 << 15), "all at ratio 128, 128k": Layer(128, 1024, 1 << 17)}


class Batch:
    """The last tokens of `requests` contexts. Each timed layer has pages of its own, in a random order."""

    def __init__(self, layer: Layer, shape: Shape, requests: int, device: torch.device) -> None:
        self.shape, tokens = shape, requests * shape.query_len
        entries = layer.context // layer.ratio
        self.layers = max(1, min(MAX_LAYERS, TIMED_TOKENS // tokens, POOL_ENTRIES // (requests * entries)))
        self._random = torch.Generator(device).manual_seed(1)
        self.q = torch.randn(tokens, shape.heads, WIDTH, generator=self._random, device=device).bfloat16()
        self.sinks = torch.randn(shape.heads, generator=self._random, device=device)

        new = torch.arange(shape.query_len, device=device).repeat(requests)[:, None]
        entry = torch.arange(entries, device=device)
        seen = entry < (layer.context - shape.query_len + new + 1) // layer.ratio
        ranks = (1 + torch.rand(seen.shape, generator=self._random, device=device)) * seen
        picks = ranks.topk(min(layer.top_k, entries)).indices.sort().values
        picks = F.pad(picks.where(seen.gather(1, picks), -1), (0, layer.top_k - picks.shape[1]), value=-1)
        recent = new + torch.arange(WINDOW, device=device)
        self.windows = self._lists(recent, WINDOW + shape.query_len, WINDOW_PAGE, requests)
        self.compressed = self._lists(picks, entries, BLOCK // layer.ratio, requests)

    def _lists(self, positions: torch.Tensor, keys: int, page_size: int, requests: int) -> list[Lists]:
        """For each layer, in a cache that holds `keys` for each request. Positions of -1 come last."""
        device, pages = positions.device, self.layers * requests * -(-keys // page_size)
        cache = _filled(page_size, pages, device)
        tables = torch.randperm(pages, generator=self._random, device=device).view(self.layers, requests, -1)
        request = torch.arange(requests, device=device).repeat_interleave(self.shape.query_len)[:, None]
        slots = tables[:, request, positions // page_size] * page_size + positions % page_size
        lengths = (positions >= 0).sum(1, dtype=torch.int32)
        return [(cache, own, lengths) for own in slots.where(positions >= 0, -1).int()]

    def unpacked(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys that a layer lists, in float32, and both lists as places among those."""
        keys: list[torch.Tensor] = []
        lists = []
        for cache, slots, _ in (self.windows[layer], self.compressed[layer]):
            listed, places = slots.unique(return_inverse=True)
            lists.append((places + sum(map(len, keys))).where(slots >= 0, -1))
            keys.append(reference.read(cache, listed)[0])
        return torch.cat(keys), torch.cat(lists, 1).int()

    @functools.cached_property
    def in_bfloat16(self) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each layer's `unpacked` keys and lists, with an axis for the one head of keys, and the lists' lengths."""
        return [
            (keys.bfloat16()[:, None], lists[:, None], (lists >= 0).sum(1, dtype=torch.int32))
            for keys, lists in map(self.unpacked, range(self.layers))
        ]

    @functools.cached_property
    def answer(self) -> torch.Tensor:
        (keys, lists), answers = self.unpacked(0), []
        for q, places in zip(self.q.split(64), lists.split(64), strict=True):
            chosen = keys[places]
            scores = (q.float() * SCALE @ chosen.mT).masked_fill_(places[:, None] < 0, -torch.inf)
            answers.append(scores.softmax(-1) @ chosen * (scores.logsumexp(-1) - self.sinks).sigmoid()[..., None])
        return torch.cat(answers)

    def error(self, out: torch.Tensor) -> float:
        return worst_error(out, self.answer)


def cells(options: Options) -> Iterator[Cell]:
    for shape, name in itertools.product(options.shapes or SHAPES, LAYERS):
        for requests in (8, 64) if shape.query_len < WINDOW else (1,):
            labels = {"shape": str(shape), "requests": str(requests), "compressed entries": name}
            yield Cell(by_heads(shape), labels, functools.partial(_prepare, LAYERS[name], shape, requests, options))


def unpacked_cells(options: Options) -> Iterator[Cell]:
    """A prefill as SGLang runs it: the engine unpacks both caches for either kernel, which is not timed."""

    def prepare(layer: Layer, shape: Shape) -> list[Contestant]:
        batch = Batch(layer, shape, 1, options.device)
        return [*flashmla_peers(batch, options.peers), ours_unpacked(batch)]

    for shape, name in itertools.product(options.shapes or SHAPES, LAYERS):
        if shape.query_len >= WINDOW:
            labels = {"shape": str(shape), "compressed entries": name}
            yield Cell(by_heads(shape), labels, functools.partial(prepare, LAYERS[name], shape))


def ours(batch: Batch) -> Contestant:
    def launch(layer: int) -> torch.Tensor:
        (cache, slots, lengths), extra = batch.windows[layer], batch.compressed[layer]
        return mla.sparse_attention(batch.q, cache, slots, scale=SCALE, lengths=lengths, extra=extra, sinks=batch.sinks)

    return _ours(batch, batch.windows[0][0].spec, launch)


def ours_unpacked(batch: Batch) -> Contestant:
    layers = [(mla.KVCache(UNPACKED, keys), lists, lengths) for keys, lists, lengths in batch.in_bfloat16]

    def launch(layer: int) -> torch.Tensor:
        cache, lists, lengths = layers[layer]
        return mla.sparse_attention(batch.q, cache, lists[:, 0], scale=SCALE, lengths=lengths, sinks=batch.sinks)

    return _ours(batch, UNPACKED, launch)


def _ours(batch: Batch, spec: mla.CacheSpec, launch: Callable[[int], torch.Tensor]) -> Contestant:
    choice = mla.choose_decode(spec, batch.shape.heads, device=batch.q.device, sparse=True)
    return Contestant("mla-core", "ours", launch, batch.layers, batch.error, detail=choice.summary)


def flashmla_decode(
    ops: Any, q: torch.Tensor, sinks: torch.Tensor, window: Lists, extra: Lists, plan: list[Any]
) -> torch.Tensor:
    """The first call fills `plan`, which is two Nones, for the others."""
    own, more = ((c.storage.view(torch.uint8).unsqueeze(2), slots[:, None], n) for c, slots, n in (window, extra))
    out, _, *plan[:] = ops.sparse_decode_fwd(q[:, None], *own, sinks, *plan, *more, WIDTH, SCALE, None)
    return out[:, 0]


def flashmla_prefill(ops: Any, q: torch.Tensor, sinks: torch.Tensor, batch: Batch, layer: int) -> torch.Tensor:
    keys, lists, lengths = batch.in_bfloat16[layer]
    return ops.sparse_prefill_fwd(q, keys, lists, SCALE, WIDTH, sinks, lengths, None)[0]


def flashmla(batch: Batch, ops: Any) -> Contestant:
    """As vLLM calls it, with padded heads. For a prefill vLLM first unpacks both caches, which is not timed here."""
    heads, plan = batch.shape.heads, [None, None]
    q = F.pad(batch.q, (0, 0, 0, -heads % PEER_HEADS))
    sinks = F.pad(batch.sinks, (0, -heads % PEER_HEADS), value=-torch.inf)
    if batch.shape.query_len < WINDOW:

        def launch(layer: int) -> torch.Tensor:
            return flashmla_decode(ops, q, sinks, batch.windows[layer], batch.compressed[layer], plan)[:, :heads]
    else:

        def launch(layer: int) -> torch.Tensor:
            return flashmla_prefill(ops, q, sinks, batch, layer)[:, :heads]

    return Contestant("flashmla", "peer", launch, batch.layers, batch.error, PEER_BOUND)


def flashmla_peers(batch: Batch, peers: Peers) -> list[Contestant]:
    if batch.shape.heads > 2 * PEER_HEADS:
        peers.leave_out("FlashMLA in some cells", "its sparse kernels take no more than 128 heads")
        return []
    return [flashmla(batch, ops)] if (ops := peers.ops("flashmla")) else []


def _prepare(layer: Layer, shape: Shape, requests: int, options: Options) -> list[Contestant]:
    batch = Batch(layer, shape, requests, options.device)
    return [*flashmla_peers(batch, options.peers), ours(batch)]


def _filled(page_size: int, pages: int, device: torch.device) -> mla.KVCache:
    cache = mla.KVCache.allocate(mla.CacheSpec(page_size, WIDTH, 0, FP8, format="fp8_ds_mla_v4"), pages, device)
    generator = torch.Generator(device).manual_seed(0)
    for slots in torch.arange(cache.capacity, device=device).split(1 << 17):
        keys = torch.randn(len(slots), WIDTH, generator=generator, device=device, dtype=torch.bfloat16)
        cache.write(slots, keys, keys[:, :0])
    return cache
