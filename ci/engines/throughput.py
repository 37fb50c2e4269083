"""The whole-model benchmark, for either engine: starts one for each backend, compares their answers, and times them."""

import argparse
import json
import math
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from ci.engines import answers, processes, traffic
from ci.engines.traffic import CASES, Case, Figures, Scale, Server
from ci.models import seeded

DEFAULT = "default"  # In place of a backend's name: the engine chooses.
SHORTEST_CONTEXT = 512
SHARE_OF_CONTROL = 0.5  # What no prompt's gap may exceed.


class Setup(NamedTuple):
    """What every backend's engine is started with."""

    model: str
    config: dict[str, Any] | None  # Of a model with seeded weights. A user's model has the GPU to itself.
    scale: Scale
    cases: dict[str, Case]
    options: dict[str, Any]  # The user's, for the engine.

    @property
    def context(self) -> int:
        return max(SHORTEST_CONTEXT, *(case.context(self.scale) for case in self.cases.values()))

    @property
    def cache_tokens(self) -> int:
        return max(2 * self.context + 4 * traffic.K, *(case.cache_tokens(self.scale) for case in self.cases.values()))


class Engine(NamedTuple):
    ours: str
    runner: processes.Runner
    start: Callable[[Setup, str | None], Server]  # Takes the backend, or None for the engine's choice.


@dataclass
class Measured:
    backend: str  # As the engine names it.
    gaps: dict[str, float] = field(default_factory=dict)  # From the first stock backend's answers, by prompt.
    rounds: dict[str, list[Figures]] = field(default_factory=dict)

    def median(self, case: str, figure: str) -> float:
        return statistics.median(figures[figure] for figures in self.rounds[case])


class Failure(Exception):
    pass


class Remote:
    """A `Server` in a process of its own."""

    def __init__(self, threads: ThreadPoolExecutor, engine: Engine, setup: Setup, name: str, folder: Path) -> None:
        self.name, self._log = name, Path(tempfile.mkdtemp(dir=folder), "log")
        self._pipe, theirs = multiprocessing.Pipe()
        start = partial(engine.start, setup, None if name == DEFAULT else name)
        variables = {} if torch.cuda.is_available() else {"MLA_KERNELS": "torch"}  # The interpreter takes minutes.
        run = partial(engine.runner.run, log=self._log, variables=variables, seconds=math.inf)
        self._job = threads.submit(run, _serve, start, theirs)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(server, *arguments)`."""
        self._pipe.send((function, arguments))
        while not self._pipe.poll(0.1):
            if self._job.done():
                log = self._log.read_text(errors="replace")[-6000:]
                raise Failure(f"{log}\nThe engine with the {self.name} backend failed: {self._job.exception()}")
        return self._pipe.recv()


def _serve(start: Callable[[], Server], pipe: Connection) -> None:
    server = start()
    while True:
        function, arguments = pipe.recv()
        pipe.send(function(server, *arguments))


class Comparison:
    """The first stock backend's answers are the yardstick, so that one starts first."""

    def __init__(self, engine: Engine, setup: Setup, stock: Sequence[str], most_gap: float | None, console: Console):
        self.engine, self.setup, self.stock, self.most_gap, self.console = engine, setup, stock, most_gap, console
        self.results: dict[str, Measured] = {}
        self.yardstick: answers.Answers = {}

    def run(self, folder: Path) -> None:
        """Two engines with seeded weights fit one GPU, and take turns round by round. Others run one after another."""
        names = [*self.stock, self.engine.ours]
        for group in [names] if self.setup.config and len(names) == 2 else [[name] for name in names]:
            with self._started(group, folder) as remotes:
                for remote in remotes:
                    self.compare_answers(remote)
                for name, case in self.setup.cases.items():
                    self._time(remotes, name, case)

    @contextmanager
    def _started(self, names: list[str], folder: Path) -> Iterator[list[Remote]]:
        self.console.print(f"Starting {' and '.join(names)}")
        with processes.side_by_side(len(names)) as threads:
            remotes = []
            for name in names:
                remotes.append(Remote(threads, self.engine, self.setup, name, folder))
                if not torch.cuda.is_available():  # A start keeps a core busy.
                    remotes[-1].call(attrgetter("backend"))
            self.results |= {remote.name: Measured(remote.call(attrgetter("backend"))) for remote in remotes}
            yield remotes

    def compare_answers(self, remote: Remote) -> None:
        result, collect = self.results[remote.name], partial(remote.call, answers.collect, self.setup.scale)
        if (remote.name == self.engine.ours) != (self.engine.ours in result.backend):
            raise Failure(f"The engine that was given the {remote.name} backend runs {result.backend}.")
        given = collect(self.setup.context)
        if not self.yardstick:
            self.yardstick = given
            control = answers.overall([*answers.gaps(given, collect(self.setup.context, True)).values()])
            self.most_gap = SHARE_OF_CONTROL * control if self.most_gap is None else self.most_gap
            self.console.print(
                f"{result.backend}: replacing the older half of each prompt makes a gap of {control:.3f}"
            )
            return
        result.gaps = answers.gaps(given, self.yardstick)
        gap, worst = answers.overall([*result.gaps.values()]), max(result.gaps.values())
        self.console.print(
            f"{result.backend}: a gap of {gap:.3f}, at worst {worst:.3f}; {self.most_gap:.3f} is allowed"
        )
        assert self.most_gap is not None
        if wrong := [f"{name} ({gap:.3f})" for name, gap in result.gaps.items() if not gap <= self.most_gap]:
            raise Failure(f"{result.backend} is not timed, since it disagrees on prompts of {', '.join(wrong)} tokens.")

    def _time(self, remotes: list[Remote], name: str, case: Case) -> None:
        self.console.print(f"Timing {name}")
        for remote in remotes:
            remote.call(case.warm_up, self.setup.scale)
        for number in range(self.setup.scale.rounds):
            for remote in remotes[:: -1 if number % 2 else 1]:  # Neither always meets a GPU that the other has heated.
                figures = remote.call(case.time, self.setup.scale, f"round {number}")
                self.results[remote.name].rounds.setdefault(name, []).append(figures)


def table(ours: Measured, stock: Sequence[Measured]) -> Table:
    """Medians of the rounds, and how many times as fast ours is as the best stock backend."""
    drawn = Table("Case", "Figure", *(result.backend for result in (ours, *stock)), "Speed")
    for case, rounds in ours.rounds.items():
        for figure in rounds[0]:
            own, *others = (result.median(case, figure) for result in (ours, *stock))
            speed = own / max(others) if figure == traffic.RATE else min(others) / own
            drawn.add_row(case, figure, *(f"{value:.4g}" for value in (own, *others)), f"{speed:.2f}x")
    return drawn


def parse(description: str, ours: str, arguments: Sequence[str] | None) -> argparse.Namespace:
    def word(text: str) -> str:
        return text.strip().lower()

    def backend(text: str) -> str:
        return text.strip().upper() if ours.isupper() and word(text) != DEFAULT else word(text)

    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--model", help="a checkpoint's folder or name (default: DeepSeek-V2-Lite's config with seeded weights)")
    choose("--sparse", action="store_true", help="a rank's share of four seeded layers of DeepSeek-V3.2")
    add("--stock", type=backend, nargs="+", default=[DEFAULT], help="the backends to compare with (default: default)")
    add("--cases", type=word, nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    add("--rounds", type=int, help=f"of each case (default, and at least: {traffic.FULL.rounds})")
    add("--options", type=json.loads, default={}, help="for every engine, as JSON, such as its tensor parallelism")
    add("--max-gap", type=float, help="in log-probability, for any prompt (default: half of the control's)")
    add("--json", type=argparse.FileType("w"), help="also write every round's figures here")
    add("--rehearse", action="store_true", help="a tiny model and little traffic, whose times mean nothing")
    options = parser.parse_args(arguments)
    options.scale = traffic.REHEARSAL if options.rehearse else traffic.FULL
    if options.rounds is not None:
        if options.rounds < options.scale.rounds:
            parser.error(f"--rounds is {options.rounds}; it must be at least {options.scale.rounds}")
        options.scale = options.scale._replace(rounds=options.rounds)
    if any(name.startswith(ours) for name in options.stock):
        parser.error(f"--stock names the backends to compare {ours} with")
    if not isinstance(options.options, dict):
        parser.error(f"--options is {json.dumps(options.options)}; it must be a JSON object")
    if options.sparse and not torch.cuda.is_available():
        parser.error("--sparse needs a GPU, even to rehearse: no stock backend runs such a model without one")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("this needs a GPU, and there is none; --rehearse runs without one")
    return options


def main(description: str, engine: Engine, arguments: Sequence[str] | None = None) -> int:
    options, console = parse(description, engine.ours, arguments), Console(width=120, highlight=False, markup=False)
    dense = seeded.TINY if options.rehearse else seeded.LITE
    config = None if options.model else seeded.SPARSE if options.sparse else dense
    cases = {name: case.scaled(options.scale) for name, case in CASES.items() if name in options.cases}
    with tempfile.TemporaryDirectory() as folder:
        model = str(seeded.write_config(config, Path(folder, "model"))) if config else options.model
        setup = Setup(model, config, options.scale, cases, options.options)
        comparison = Comparison(engine, setup, list(dict.fromkeys(options.stock)), options.max_gap, console)
        try:
            comparison.run(Path(folder))
        except Failure as failure:
            console.out(failure)
            return 1
        finally:  # A run that is cut short keeps what it had.
            if options.json:
                with options.json as file:
                    json.dump({name: asdict(result) for name, result in comparison.results.items()}, file, indent=1)
    *stock, ours = comparison.results.values()
    console.print(table(ours, stock), *["This was a rehearsal: its times mean nothing."] * options.rehearse)
    return 0
