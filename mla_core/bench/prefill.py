"""The prefill and extend suites, with DeepSeek's head sizes."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch

import mla_core as mla
from mla_core.bench import decoders
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.workloads import SCALE, Case, Shape, Traffic, parse_shape, parse_traffic
from mla_core.reference import prefill as reference
from mla_core.testing.measures import relative_error

NOPE, ROPE, VALUE = 128, 64, 128
TIMED_FLOPS = 2e12  # A graph gets enough layers to run for a few milliseconds,
MAX_LAYERS = 8  # but each has its own tensors.
CHECKED_ROWS = 32  # At each of three places in a prompt: the whole answer would not fit in memory.
PROJECTED_BOUND = 0.01  # An extend rounds a projection before attention, or before and after it.


def prefill(options: Options, split_keys: bool = False) -> Iterator[Cell]:
    """Of `shapes`, only the head counts are used."""
    all_heads = dict.fromkeys(shape.heads for shape in options.shapes) or (16, 128)
    all_traffic = options.traffic or [parse_traffic(name) for name in ("8x1k-even", "1x8k", "1x32k")]

    def prepare(heads: int, traffic: Traffic, flops: int) -> list[Contestant]:
        prompts = Prompts(heads, traffic.lengths, options.device, _layers(flops))
        return [*prompts.fa3(options), prompts.ours(split_keys)]

    for heads, traffic in itertools.product(all_heads, all_traffic):
        flops = heads * (NOPE + ROPE + VALUE) * sum(length * (length + 1) for length in traffic.lengths)
        labels = {"prompts": traffic.name, "heads": str(heads)}
        yield Cell("causal prefill", labels, partial(prepare, heads, traffic, flops), flops=flops)


def extend(options: Options) -> Iterator[Cell]:
    """The path that `decode_is_cheaper` chooses, against the peer on both paths. Projections are timed."""

    def prepare(batch: Extends) -> list[Contestant]:
        return [*batch.fa3(options), batch.chosen()]

    return _extend_cells(options, "extend", "16x16 16x64 16x256", prepare)


def extend_paths(options: Options) -> Iterator[Cell]:
    """Both paths as peers of the chosen one: a ratio well under 1 means that the rule is wrong on this GPU."""

    def prepare(batch: Extends) -> list[Contestant]:
        return [batch.absorbed()._replace(role="peer"), batch.expanded()._replace(role="peer"), batch.chosen()]

    shapes = "16x128 16x192 16x256 16x320 128x128 128x192 128x256 128x320"
    return _extend_cells(options, "both paths of an extend", shapes, prepare)


def _extend_cells(
    options: Options, table: str, shapes: str, prepare: Callable[["Extends"], list[Contestant]]
) -> Iterator[Cell]:
    def prepare_case(shape: Shape, traffic: Traffic) -> list[Contestant]:
        case = Case(shape, traffic, mla.CacheSpec(), torch.bfloat16)
        return prepare(Extends(case, options.device))

    all_shapes = options.shapes or [parse_shape(name) for name in shapes.split()]
    for shape, traffic in itertools.product(all_shapes, options.traffic or [parse_traffic("4x32k-even")]):
        Case(shape, traffic, mla.CacheSpec(), torch.bfloat16)  # Refuses a context shorter than its extend.
        yield Cell(table, {"shape": str(shape), "traffic": traffic.name}, partial(prepare_case, shape, traffic))


def _layers(flops: float) -> int:
    return max(1, min(MAX_LAYERS, round(TIMED_FLOPS / flops)))


def _fa3_ragged(ops: Any, **fixed: Any) -> Callable[..., Any]:
    return decoders.bind(
        ops.fwd, **fixed, softmax_scale=SCALE, window_size_left=-1, window_size_right=-1, softcap=0.0,
        is_rotary_interleaved=True, num_splits=0, sm_margin=0, cp_world_size=1, cp_rank=0,
    )  # fmt: skip


class Prompts:
    """Expanded queries, keys and values as vLLM passes them: the values are a slice of the up-projection.

    With `query_len`, only so many of a prompt's last tokens have a query.
    """

    def __init__(
        self, heads: int, lengths: tuple[int, ...], device: torch.device, layers: int, query_len: int | None = None
    ) -> None:
        generator, queries = torch.Generator(device).manual_seed(0), [query_len or length for length in lengths]

        def normal(tokens: int, width: int) -> torch.Tensor:
            return torch.randn(layers, tokens, heads, width, generator=generator, dtype=torch.bfloat16, device=device)

        self.q, self.k = normal(sum(queries), NOPE + ROPE), normal(sum(lengths), NOPE + ROPE)
        self.v = normal(sum(lengths), NOPE + VALUE)[..., NOPE:]
        self.query_starts, self.key_starts = (
            torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
            for counts in (queries, lengths)
        )
        self.most_queries, self.most_keys = max(queries), max(lengths)

    def ours(self, split_keys: bool = False) -> Contestant:
        def launch(layer: int) -> torch.Tensor:
            starts = self.query_starts, self.key_starts
            return mla.prefill(self.q[layer], self.k[layer], self.v[layer], *starts, scale=SCALE, split_keys=split_keys)

        return Contestant("mla-core", "ours", launch, len(self.q), self.error)

    def fa3(self, options: Options) -> list[Contestant]:
        if not (ops := options.peers.ops("fa3")):
            return []
        attend = _fa3_ragged(
            ops, cu_seqlens_q=self.query_starts, cu_seqlens_k=self.key_starts, max_seqlen_q=self.most_queries,
            max_seqlen_k=self.most_keys, is_causal=True,
        )  # fmt: skip

        def launch(layer: int) -> torch.Tensor:
            return attend(q=self.q[layer], k=self.k[layer], v=self.v[layer])[0]

        return [Contestant("fa3", "peer", launch, len(self.q), self.error, decoders.PEER_BOUND)]

    def error(self, out: torch.Tensor) -> float:
        return torch.tensor([relative_error(out[rows], want) for rows, want in self._answers]).max().item()

    @cached_property
    def _answers(self) -> list[tuple[slice, torch.Tensor]]:
        """The first, middle and last rows of each prompt."""
        answers = []
        ranges = (itertools.pairwise(starts.tolist()) for starts in (self.query_starts, self.key_starts))
        for (start, end), (first_key, end_key) in zip(*ranges, strict=True):
            for stop in {min(start + CHECKED_ROWS, end), (start + end + 1) // 2, end}:
                rows, keys = slice(max(stop - CHECKED_ROWS, start), stop), slice(first_key, end_key - end + stop)
                starts = (torch.tensor([0, part.stop - part.start]) for part in (rows, keys))
                want, _ = reference.prefill(self.q[0, rows], self.k[0, keys], self.v[0, keys], *starts, scale=SCALE)
                answers.append((rows, want))
        return answers


class Extends:
    """From queries of `NOPE + ROPE` columns to outputs of `VALUE`, over a cache that has the new tokens already."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.batch = batch = Batch(case, device, _layers(case.flops) * (case.tokens + 64 * len(case.traffic.lengths)))
        (heads, query_len), spec = case.shape, case.spec
        generator = torch.Generator(device).manual_seed(2)
        normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
        self.q = normal(len(batch.q), heads, NOPE + ROPE)
        self.kv_b = normal(heads, NOPE + VALUE, spec.latent_dim) * spec.latent_dim**-0.5
        self.prefix_lens = [length - query_len for length in case.traffic.lengths]
        self._absorb()
        self.plan = mla.ExtendPlan(
            spec, batch.page_table, [query_len] * len(self.prefix_lens), self.prefix_lens, heads=heads
        )
        self.latent, self.k_rope = batch.cache(0).read(batch.new_tokens()[1])

    def chosen(self) -> Contestant:
        spec, (heads, query_len) = self.batch.case.spec, self.batch.case.shape
        absorb = mla.decode_is_cheaper(spec, query_len, max(self.prefix_lens), heads=heads)
        contestant = self.absorbed() if absorb else self.expanded()
        return contestant._replace(name="mla-core", detail=contestant.name)

    def absorbed(self) -> Contestant:
        return self._projected(decoders.ours(self.batch, "absorbed"))

    def expanded(self) -> Contestant:
        def launch(layer: int) -> torch.Tensor:
            cache = self.batch.cache(layer)
            return mla.extend(self.q, self.latent, self.k_rope, cache, self.plan, self._up_project, scale=SCALE)

        return Contestant("expanded", "ours", launch, len(self.batch.caches), self._error, PROJECTED_BOUND)

    def fa3(self, options: Options) -> list[Contestant]:
        if not (ops := options.peers.ops("fa3")):
            return []
        return [self._projected(decoders.fa3(self.batch, ops, "fa3-absorbed", 0)), self._fa3_expanded(ops)]

    def _fa3_expanded(self, ops: Any) -> Contestant:
        """The whole context at once, so that it has nothing to merge; the gather is ours."""
        batch, spec = self.batch, self.batch.case.spec
        offsets = torch.arange(spec.page_size, device=batch.device)
        rows = (batch.page_table[..., None].long() * spec.page_size + offsets).flatten(1)
        slots = torch.cat([row[:length] for row, length in zip(rows, batch.case.traffic.lengths, strict=True)])
        attend = _fa3_ragged(
            ops, q=self.q, cu_seqlens_q=batch.query_starts, is_causal=True, max_seqlen_q=batch.case.shape.query_len,
            cu_seqlens_k=torch.nn.functional.pad(batch.kv_lens.cumsum(0), (1, 0)).int(),
            max_seqlen_k=max(batch.case.traffic.lengths),
        )  # fmt: skip

        def launch(layer: int) -> torch.Tensor:
            latent, k_rope = batch.cache(layer).read(slots)
            k_nope, v = self._up_project(latent)
            return attend(k=torch.cat([k_nope, k_rope[:, None].expand(-1, v.shape[1], -1)], -1), v=v)[0]

        return Contestant("fa3-expanded", "peer", launch, len(batch.caches), self._error, PROJECTED_BOUND)

    def _up_project(self, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        projected = (latent @ self.kv_b.flatten(0, 1).T).unflatten(1, self.kv_b.shape[:2])
        return projected[..., :NOPE], projected[..., NOPE:]

    def _absorb(self) -> None:
        """Writes the absorbed query where the decode contestants read it."""
        q_latent, q_rope = self.batch.q.split([self.batch.case.spec.latent_dim, ROPE], -1)
        torch.bmm(self.q[..., :NOPE].transpose(0, 1), self.kv_b[:, :NOPE], out=q_latent.transpose(0, 1))
        q_rope.copy_(self.q[..., NOPE:])

    def _projected(self, decoder: Contestant) -> Contestant:
        def launch(layer: int) -> torch.Tensor:
            self._absorb()
            return torch.bmm(decoder.launch(layer).transpose(0, 1), self.kv_b[:, NOPE:].mT).transpose(0, 1)

        return decoder._replace(launch=launch, error=self._error, bound=PROJECTED_BOUND)

    def _error(self, out: torch.Tensor) -> float:
        w_uv = self.kv_b[:, NOPE:].float()
        return relative_error(out, torch.einsum("thr,hvr->thv", self.batch.answer.flatten(0, 1), w_uv))
