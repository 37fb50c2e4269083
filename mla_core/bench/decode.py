"""The decode suites."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

import mla_core as mla
from mla_core.absorbed.plan import Step
from mla_core.bench import flashinfer_peers
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.decoders import fa3, hopper_peers, ours, ours_under, planner, portable_kernels, triton_mla
from mla_core.bench.floor import read_floor
from mla_core.bench.workloads import (
    DTYPE_NAMES,
    GRID_SHAPES,
    GRID_TRAFFIC,
    SCALE,
    Case,
    parse_dtype,
    parse_shape,
    parse_traffic,
)
from mla_core.runtime import checks

MODEL_LAYERS = 61  # DeepSeek-V3's.
TREE_TOKENS = 64  # The bits of a mask.
SMALL_SHARED_BYTES = 99 * 1024  # SM86, SM89 and SM120.
_SHAPES, _TRAFFIC = " ".join(map(str, GRID_SHAPES)), " ".join(GRID_TRAFFIC)


def all_peers(batch: Batch, options: Options) -> list[Contestant]:
    """`batch` must be of a standard case."""
    return [*hopper_peers(batch, options.peers), *flashinfer_peers.dense(batch, options.peers)]


def grid(options: Options, shapes: str = _SHAPES, traffic: str = _TRAFFIC, dtypes: str = "bf16 fp8") -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        batch = _batch(case, options)
        standard = batch if case == case.standard else _batch(case.standard, options)
        return [read_floor(standard), *all_peers(standard, options), ours(batch)]

    for case in cases(options, shapes, traffic, dtypes, options.layouts or ["plain"], options.page_sizes or [64]):
        yield cell(case, prepare)


def fp8_batch(options: Options) -> Iterator[Cell]:
    return grid(options, "16x4 32x2 64x1 32x4 128x1 64x2", "64x1k-even 64x8k-even 64x32k-even", "fp8")


def layouts(options: Options) -> Iterator[Cell]:
    others = [(layout, 64) for layout in options.layouts or ["segmented", "shuffled"]]
    others += [("plain", page_size) for page_size in options.page_sizes or [16, 128]]
    others = [other for other in dict.fromkeys(others) if other != ("plain", 64)]
    if not others:
        raise ValueError(
            "plain pages of 64 are the baseline, so there is nothing to compare; name another layout or size"
        )

    def on(case: Case, layout: str, page_size: int) -> Contestant:
        spec = replace(case.spec, layout=layout, page_size=page_size)
        return ours(_batch(replace(case, spec=spec), options), f"{layout}/{page_size}")

    def prepare(case: Case) -> list[Contestant]:
        return [on(case, "plain", 64)._replace(role="peer"), *(on(case, *other) for other in others)]

    for case in cases(options, "16x1 64x1 128x1", "8x2k 64x4k 128x8k", "bf16 fp8"):
        yield cell(case, prepare)


def wide_query(options: Options) -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        baseline = ours(_batch(case, options), "fp8 query")._replace(role="peer")
        return [baseline, ours(_batch(replace(case, query_dtype=torch.bfloat16), options), "bf16 query")]

    for case in cases(options, "16x1 32x1 16x4 64x1 128x1", _TRAFFIC, "fp8"):
        yield cell(case, prepare)


def invariant(options: Options) -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        batch = _batch(case, options)
        peers = [ours(batch, "default")._replace(role="peer")]
        if not case.spec.is_fp8 and (ops := options.peers.ops("fa3")):
            peers.append(fa3(batch, ops, "fa3-one-split", 1))
        return [*peers, ours(batch, "invariant", batch_invariant=True)]

    for case in cases(options, _SHAPES, _TRAFFIC, "bf16 fp8"):
        yield cell(case, prepare)


def tree(options: Options) -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        chain = ours(_batch(case, options), "chain")._replace(role="peer")
        return [chain, ours(Batch(case, options.device, options.pool_tokens, tree=True), "tree")]

    for case in cases(options, "16x4 16x16 16x64 128x8", "8x2k 64x4k", "bf16 fp8"):
        checks.integer(f"the query length of {case.shape}, as a tree,", case.shape.query_len, 1, TREE_TOKENS)
        yield cell(case, prepare)


def portable(options: Options) -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        batch = _batch(case, options)
        return [
            read_floor(batch),
            *triton_mla(batch, options.peers),
            ours_under(portable_kernels, batch, "portable"),
            ours_under(partial(portable_kernels, SMALL_SHARED_BYTES), batch, "portable 99 KB"),
        ]

    for case in cases(options, "16x1 32x1 16x4 64x1 128x1", _TRAFFIC, "bf16"):
        yield cell(case, prepare)


def planning(batch: Batch, name: str, **modes: bool) -> Contestant:
    plan = planner(batch, **modes)

    def error(step: Step) -> float:
        return batch.error(mla.decode(batch.q, batch.cache(0), step, scale=SCALE))

    return Contestant(name, "ours", lambda _: plan(), 16, error)


def build(options: Options) -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        return [planning(_batch(case, options), "build")]

    for case in cases(options, "16x1 16x4 128x1", "8x2k 256x4k", "bf16"):
        yield cell(case, prepare)._replace(unit="us per call", bytes=0, flops=0)


def step(options: Options) -> Iterator[Cell]:
    """Without FlashInfer, whose planning a graph cannot hold."""

    def with_planning(contestant: Contestant) -> Contestant:
        return contestant._replace(launch=lambda layer: contestant.launch(layer, layer == 0), layers=MODEL_LAYERS)

    def prepare(case: Case) -> list[Contestant]:
        batch = _batch(case, options)
        return [with_planning(contestant) for contestant in (*hopper_peers(batch, options.peers), ours(batch))]

    for case in cases(options, "16x1 128x1", "8x2k 256x4k", "bf16 fp8"):
        yield cell(case, prepare)


def host(options: Options) -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        return [ours(_batch(case, options))._replace(layers=MODEL_LAYERS)]

    for case in cases(options, "16x1 128x1", "8x2k", "bf16 fp8"):
        yield cell(case, prepare)._replace(unit="us of host time per call", clock="host", bytes=0, flops=0)


def large(options: Options, usual: str = "128x8k") -> Iterator[Cell]:
    def per_token(case: Case, name: str) -> Contestant:
        return ours(_batch(case, options), name)._replace(work=case.tokens / 1e6)

    def prepare(case: Case) -> list[Contestant]:
        baseline = per_token(replace(case, traffic=parse_traffic(usual)), usual)
        return [baseline._replace(role="peer"), per_token(case, "mla-core")]

    for case in cases(options, "16x1 128x1", "1x1m 1024x8k", "bf16 fp8"):
        yield cell(case, prepare)._replace(unit="us per million cached tokens", bytes=0, flops=0)


def cases(
    options: Options,
    shapes: str,
    traffic: str,
    dtypes: str,
    layouts: Sequence[str] = ("plain",),
    page_sizes: Sequence[int] = (64,),
) -> Iterator[Case]:
    """Every combination of what the user chose, or else of the suite's own values. Each pool is filled once."""
    for dtype, layout, page_size, shape, lengths in itertools.product(
        options.dtypes or map(parse_dtype, dtypes.split()),
        layouts,
        page_sizes,
        options.shapes or map(parse_shape, shapes.split()),
        options.traffic or map(parse_traffic, traffic.split()),
    ):
        spec = mla.CacheSpec(page_size=page_size, dtype=dtype, layout=layout)
        yield Case(shape, lengths, spec, options.query_dtype or dtype)


def _batch(case: Case, options: Options) -> Batch:
    return Batch(case, options.device, options.pool_tokens)


def cell(case: Case, prepare: Callable[[Case], list[Contestant]]) -> Cell:
    table = f"{DTYPE_NAMES[case.spec.dtype]} cache"
    if case.spec != case.standard.spec:
        table += f", {case.spec.layout}/{case.spec.page_size}"
    if case.query_dtype != case.spec.dtype:
        table += f", {DTYPE_NAMES[case.query_dtype]} query"
    labels = {"shape": str(case.shape), "traffic": case.traffic.name}
    return Cell(table, labels, partial(prepare, case), bytes=case.bytes, flops=case.flops)
