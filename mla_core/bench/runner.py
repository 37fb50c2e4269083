"""Checks and times cells."""

import datetime
import platform
from collections.abc import Callable, Sequence

import torch
import triton
from rich.console import Console
from rich.progress import track

import mla_core as mla
from mla_core.bench import timer
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.results import Results, Row, Timing
from mla_core.runtime import devices


class WrongResult(Exception):
    """A contestant's output was outside its bound, so its time would mean nothing."""


def versions() -> dict[str, str]:
    found = {
        "mla-core": mla.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    return {name: version for name, version in found.items() if version}


def run(
    cells: Sequence[tuple[str, Cell]], options: Options, save: Callable[[Results], object] = lambda _: None
) -> Results:
    """Measures each (suite, cell). `save` sees the results after each, so that a run cut short keeps what it had."""
    device = devices.describe(options.device)._asdict()
    results = Results(device, versions(), datetime.date.today().isoformat(), notes=options.peers.notes)
    for suite, cell in track(cells, "Checking and timing", console=Console(stderr=True)):
        results.rows.append(measure(cell, options.device, suite))
        results.versions |= options.peers.versions
        results.complete = len(results.rows) == len(cells)
        save(results)
    return results


def measure(cell: Cell, device: torch.device, suite: str = "") -> Row:
    contestants = cell.prepare()
    errors = [_check(contestant, cell) for contestant in contestants]
    on_host = cell.clock == "host" or device.type == "cpu"
    times = timer.on_host(contestants, device) if on_host else timer.on_device(contestants)
    timings = [
        Timing(contestant.name, contestant.role, time / contestant.work, error, contestant.detail)
        for contestant, time, error in zip(contestants, times, errors, strict=True)
    ]
    return Row(suite, cell.table, cell.labels, cell.unit, timings, cell.bytes, cell.flops)


def _check(contestant: Contestant, cell: Cell) -> float | None:
    """Also compiles the contestant's kernels, which cannot happen during capture."""
    out = contestant.launch(0)
    if contestant.error is None:
        return None
    error = contestant.error(out)
    if not error <= contestant.bound:  # So that NaN fails too.
        raise WrongResult(
            f"{contestant.name} is wrong on {' '.join(cell.labels.values())}, {cell.table}: "
            f"its relative error is {error:.3g}, and at most {contestant.bound} is allowed"
        )
    return error
