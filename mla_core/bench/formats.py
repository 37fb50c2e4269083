"""The suites that race one cache format against another, on our own kernels."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from mla_core import CacheSpec
from mla_core.bench import decoders, sparse
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.workloads import Case, Shape, Traffic, parse_shape, parse_traffic, stored_as
from mla_core.runtime.checks import FP8

BYTES_656, BYTES_352 = (CacheSpec(dtype=FP8, format=name) for name in ("fp8_ds_mla", "nvfp4_ds_mla"))


def portable(options: Options) -> Iterator[Cell]:
    """With a bfloat16 query, as below SM89."""

    def over(spec: CacheSpec, shape: Shape, traffic: Traffic) -> Contestant:
        batch = Batch(Case(shape, traffic, spec, torch.bfloat16), options.device, options.pool_tokens)
        return decoders.ours_under(decoders.portable_kernels, batch, stored_as(spec))

    def prepare(shape: Shape, traffic: Traffic) -> list[Contestant]:
        baseline, *narrow = (over(spec, shape, traffic) for spec in (CacheSpec(), CacheSpec(dtype=FP8), BYTES_656))
        return [baseline._replace(role="peer"), *narrow]

    shapes, traffics = options.shapes or map(parse_shape, ("16", "64")), options.traffic
    for shape, traffic in itertools.product(shapes, traffics or map(parse_traffic, ("1x32k", "64x4k"))):
        yield Cell("dense decode", {"shape": str(shape), "traffic": traffic.name}, partial(prepare, shape, traffic))


def four_bit(options: Options) -> Iterator[Cell]:
    def over(spec: CacheSpec, shape: Shape, traffic: Traffic) -> Contestant:
        batch = sparse.SparseBatch(Case(shape, traffic, spec, torch.bfloat16), options.device, options.pool_tokens)
        return sparse.ours(batch)._replace(name=stored_as(spec))

    def prepare(shape: Shape, traffic: Traffic) -> list[Contestant]:
        return [over(BYTES_656, shape, traffic)._replace(role="peer"), over(BYTES_352, shape, traffic)]

    for shape, traffic in sparse.workloads(options):
        labels = {"shape": str(shape), "traffic": traffic.name}
        yield Cell(sparse.by_heads(shape), labels, partial(prepare, shape, traffic))
