"""The indexer's suite: `score_keys` and `select_keys`, in decode and in prefill."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

import mla_core as mla
from mla_core.bench import indexer_peers
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import MAX_LAYERS, Shape, Traffic, parse_traffic
from mla_core.formats import index_keys
from mla_core.formats.index_keys import KEY_BYTES, WIDTH
from mla_core.indexer.batch import Batch
from mla_core.reference import indexer as reference
from mla_core.runtime.checks import FP8
from mla_core.testing.measures import relative_error

TOP_K, PAGE, PREFILL_TOKENS = 2048, 64, 4096
DECODES = ("1x128k", "8x32k-even", "64x16k-even", "64x64k-even", "256x8k-even")
PREFILLS = ("1x8k", "1x32k", "1x128k")
CHECKED_TOKENS = 16


class IndexBatch:
    """Gaussian keys and queries, and weights of both signs. Each layer has a cache of its own, in scattered pages."""

    def __init__(self, shape: Shape, traffic: Traffic, device: torch.device, pool_tokens: int) -> None:
        self.shape, self.lengths, self.device = shape, traffic.lengths, device
        generator, tokens = torch.Generator(device).manual_seed(0), len(self.lengths) * shape.query_len
        normal = functools.partial(torch.randn, generator=generator, device=device)
        integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        self.q, self.weights = normal(tokens, shape.heads, WIDTH).to(FP8), normal(tokens, shape.heads)
        self.kv_lens, self.query_starts = integers(self.lengths), integers(range(0, tokens + 1, shape.query_len))
        self.seen = self.kv_lens[:, None] + integers(range(1 - shape.query_len, 1))

        counts = [-(-length // PAGE) for length in self.lengths]
        pages = torch.randperm(sum(counts), generator=generator, device=device, dtype=torch.int32)
        self.table = torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), batch_first=True)
        cache = torch.empty(sum(counts), PAGE, KEY_BYTES, dtype=torch.uint8, device=device)
        for some in cache.flatten(1).split(4096):
            parts = index_keys.encode(normal(len(some), PAGE, WIDTH))
            some.copy_(torch.cat([part.view(torch.uint8).flatten(1) for part in parts], 1))
        # A key has a ninth of the bytes of attention's. A prompt's keys come from L2 however many layers there are.
        layers = 1 if _is_prompt(shape) else min(max(4 * pool_tokens // (len(cache) * PAGE), 1), MAX_LAYERS)
        self.caches = [cache, *(cache.clone() for _ in range(layers - 1))]

    def arguments(self, layer: int) -> Batch:
        requests = self.table, self.kv_lens, self.query_starts, self.shape.query_len
        return Batch(self.q, self.weights, self.caches[layer], *requests)

    @functools.cached_property
    def answers(self) -> dict[int, torch.Tensor]:
        """The float32 scores of tokens from all over the batch."""
        answers = {}
        for token in torch.linspace(0, len(self.q) - 1, CHECKED_TOKENS).long().unique().tolist():
            own, seen = slice(token, token + 1), self.seen.flatten()[token, None]
            request = self.table[token // self.shape.query_len, None], seen, seen.new_tensor([0, 1]), 1
            out = self.weights.new_empty(1, int(seen))
            answers[token] = reference.score_keys(self.q[own], self.weights[own], self.caches[0], *request, out=out)[0]
        return answers

    def score_error(self, chunks: Sequence[torch.Tensor]) -> float:
        """Of the worst token. The chunks hold consecutive rows."""
        rows = [row for chunk in chunks for row in chunk]
        errors = [relative_error(rows[token][: len(want)], want) for token, want in self.answers.items()]
        return torch.tensor(errors).max().item()  # Python's max would drop a NaN.

    def selection_error(self, positions: torch.Tensor) -> float:
        """How far a chosen key's score is at most below that of the key that should have its rank."""
        errors = []
        for token, want in self.answers.items():
            best, chosen = want.topk(min(TOP_K, len(want))).values, positions[token].unique()
            chosen = chosen[chosen >= 0]
            if len(chosen) != len(best) or chosen[-1] >= len(want):
                return torch.inf
            errors.append(float((best - want[chosen].sort(descending=True).values).max() / want.abs().max()))
        return max(errors)


def cells(options: Options) -> Iterator[Cell]:
    shapes = options.shapes or [Shape(heads, new) for new in (1, PREFILL_TOKENS) for heads in indexer_peers.HEADS]
    for selects, shape in itertools.product((False, True), shapes):
        for traffic in options.traffic or map(parse_traffic, PREFILLS if _is_prompt(shape) else DECODES):
            if min(traffic.lengths) < shape.query_len:
                raise ValueError(f"traffic {traffic.name} has a request with fewer tokens than {shape} makes new")
            yield _cell(shape, traffic, selects, options)


def ours(batch: IndexBatch, selects: bool) -> Contestant:
    layers = len(batch.caches)
    if selects:

        def select(layer: int) -> torch.Tensor:
            return mla.select_keys(*batch.arguments(layer), top_k=TOP_K)

        return Contestant("mla-core", "ours", select, layers, batch.selection_error)
    out = batch.weights.new_empty(len(batch.q), batch.table.shape[1] * PAGE)

    def score(layer: int) -> list[torch.Tensor]:
        return [mla.score_keys(*batch.arguments(layer), out=out)]

    return Contestant("mla-core", "ours", score, layers, batch.score_error)


def vllm_peers(batch: IndexBatch, selects: bool, peers: Peers) -> list[Contestant]:
    if batch.shape.heads not in indexer_peers.HEADS:
        peers.leave_out("DeepGEMM in some cells", "it takes 32 or 64 heads")
        return []
    if not (peers.ops("vllm") and (deep_gemm := indexer_peers.load_deep_gemm(peers, batch.device))):
        return []
    operands, layers = (deep_gemm, batch.q, batch.weights, batch.seen), len(batch.caches)
    peer: indexer_peers.Decode | indexer_peers.Prefill
    if _is_prompt(batch.shape):
        peer = indexer_peers.Prefill(*operands, batch.lengths)
        peer.gather(batch.caches[0], batch.table)
    else:
        peer = indexer_peers.Decode(*operands, PAGE)

    def score(layer: int) -> list[torch.Tensor]:
        return peer.score(batch.caches[layer], batch.table)

    def select(layer: int) -> torch.Tensor:
        return peer.select(batch.caches[layer], batch.table, TOP_K)

    if selects:
        return [Contestant("deepgemm+topk", "peer", select, layers, batch.selection_error)]
    return [Contestant("deepgemm", "peer", score, layers, batch.score_error)]


def _is_prompt(shape: Shape) -> bool:
    return shape.query_len > indexer_peers.PAGED_TOKENS


def _cell(shape: Shape, traffic: Traffic, selects: bool, options: Options) -> Cell:
    def prepare() -> list[Contestant]:
        batch = IndexBatch(shape, traffic, options.device, options.pool_tokens)
        return [*vllm_peers(batch, selects, options.peers), ours(batch, selects)]

    table = f"{'select_keys' if selects else 'score_keys'}, {'prefill' if _is_prompt(shape) else 'decode'}"
    pairs = sum(length - earlier for length in traffic.lengths for earlier in range(shape.query_len))
    work = {"bytes": sum(traffic.lengths) * KEY_BYTES, "flops": 2 * pairs * shape.heads * WIDTH}
    return Cell(table, {"shape": str(shape), "traffic": traffic.name}, prepare, "us per layer", "device", **work)
