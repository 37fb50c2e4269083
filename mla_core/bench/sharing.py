"""The suites for `share_prefixes`: what it gains on traffic that shares, and what it costs."""

from collections.abc import Iterator
from dataclasses import replace

from mla_core.bench import decode
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.decoders import ours
from mla_core.bench.workloads import GRID_TRAFFIC, SHARED_TRAFFIC, Case


def gain(options: Options) -> Iterator[Cell]:
    def prepare(case: Case) -> list[Contestant]:
        batch = Batch(case, options.device, options.pool_tokens)
        standard = batch if case == case.standard else Batch(case.standard, options.device, options.pool_tokens)
        return [*decode.all_peers(standard, options), ours(batch, share_prefixes=True)]

    for case in decode.cases(options, "8x1 16x1 16x2", " ".join(SHARED_TRAFFIC), "bf16 fp8"):
        yield decode.cell(case, prepare)._replace(bytes=0, flops=0)  # The rates would count shared keys again.


def cost(options: Options) -> Iterator[Cell]:
    """A request of more than 32 heads cannot share, and gets the same kernels either way."""

    def prepare(case: Case) -> list[Contestant]:
        batch = Batch(case, options.device, options.pool_tokens)
        return [ours(batch, "off")._replace(role="peer"), ours(batch, "on", share_prefixes=True)]

    for kind, shapes, traffic in (
        ("traffic that shares", "8x1 16x1 16x2 16x4 32x4", SHARED_TRAFFIC),
        ("nothing shared", "12x1 16x1 16x2 16x4 32x1", GRID_TRAFFIC),
    ):
        for case in decode.cases(options, shapes, " ".join(traffic), "bf16 fp8"):
            if bool(case.traffic.forks) == (traffic is SHARED_TRAFFIC):
                cell = decode.cell(case, prepare)
                yield cell._replace(table=f"{cell.table}, {kind}", bytes=0, flops=0)


def build(options: Options) -> Iterator[Cell]:
    """All of each request is shared, so every entry of the table is hashed and compared."""

    def prepare(case: Case) -> list[Contestant]:
        traffic = case.traffic if case.traffic.forks else case.traffic.on_one_prefix()
        batch = Batch(replace(case, traffic=traffic), options.device, options.pool_tokens)
        return [decode.planning(batch, "off")._replace(role="peer"), decode.planning(batch, "on", share_prefixes=True)]

    for case in decode.cases(options, "16x1", "8x2k 256x128k-even", "bf16"):
        yield decode.cell(case, prepare)._replace(unit="us per call", bytes=0, flops=0)
