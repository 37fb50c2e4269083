"""What the comparisons in both engines share: the model, the batches, the options, the turns and the report.

The model is eight layers with DeepSeek-V3's attention, a small MLP and dummy weights.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import NamedTuple, TextIO, TypeVar

import transformers
from rich.console import Console
from rich.table import Table

from ci.engines import processes

CACHES = ("bf16", "fp8")
TRAFFIC = {"1x32k": (1, 32768), "64x4k": (64, 4096)}  # Requests, and the length of each one's prompt.
LAYERS, VOCABULARY, STEP_TOKENS, DECODE_STEPS = 8, 1024, 8192, 128


class Engine(NamedTuple):
    heads: int
    cache: str
    backend: str


class Timing(NamedTuple):
    first_token_seconds: float  # Until every request of the batch has one.
    tokens_per_second: float


Timings = dict[Engine, dict[str, Timing]]
Result = TypeVar("Result")


class Turn(NamedTuple):
    ready: Event
    go: Event
    done: Event
    all_done: Event

    @contextmanager
    def take(self) -> Iterator[None]:
        """For an engine that has started. While the body runs, no other engine starts, works or stops."""
        self.ready.set()
        self.go.wait()
        yield
        self.done.set()
        self.all_done.wait()


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--heads", type=int, nargs="+", default=[16, 128])
    options.add_argument("--cache", type=str.lower, nargs="+", choices=CACHES, default=list(CACHES))
    options.add_argument("--json", type=argparse.FileType("w"), help="also write every engine's timings here")
    return options


def write_config(heads: int, folder: Path) -> Path:
    transformers.DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        vocab_size=VOCABULARY,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS + 1,  # SGLang looks one layer ahead.
        num_attention_heads=heads,
        num_key_value_heads=heads,
        max_position_embeddings=40960,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 10.0,
            "original_max_position_embeddings": 4096,
        },
    ).save_pretrained(folder)
    return folder


def prompts(requests: int, length: int) -> list[list[int]]:
    draw = random.Random(0).choices
    return [draw(range(VOCABULARY), k=length) for _ in range(requests)]


def time_traffic(time_batch: Callable[[list[list[int]]], Timing]) -> dict[str, Timing]:
    """A short batch is noisy, so each is repeated for half a second and its best round counts."""
    timings = {}
    for name, shape in TRAFFIC.items():
        batch, rounds, end = prompts(*shape), list[Timing](), time.perf_counter() + 0.5
        while not rounds or time.perf_counter() < end:
            rounds.append(time_batch(batch))
        timings[name] = Timing(min(first for first, _ in rounds), max(rate for _, rate in rounds))
    return timings


def take_turns(engines: list[Engine], run: Callable[[Engine, Turn], Result]) -> dict[Engine, Result]:
    """Calls `run` for all engines at once. It hands the turn to a process; one that fails is reported and left out."""
    results = {}

    def attempt(engine: Engine, turn: Turn) -> None:
        try:
            results[engine] = run(engine, turn)
        except Exception as error:
            print(f"{engine} failed: {error}", file=sys.stderr, flush=True)
        finally:
            turn.done.set()
            turn.ready.set()

    processes.exit_on_signals()
    with processes.side_by_side(len(engines)) as threads, multiprocessing.get_context("spawn").Manager() as manager:
        all_done = manager.Event()
        turns = [Turn(manager.Event(), manager.Event(), manager.Event(), all_done) for _ in engines]
        threads.map(attempt, engines, turns)
        for turn in turns:
            turn.ready.wait()
        announce_timing(sum(not turn.done.is_set() for turn in turns), len(engines))
        for turn in turns:
            turn.go.set()
            turn.done.wait()
        all_done.set()
        threads.shutdown()
    return {engine: results[engine] for engine in engines if engine in results}


def announce_timing(started: int, engines: int) -> None:
    """Every engine has failed or waits for its turn, and none is timed before this returns."""
    print(f"{started} of {engines} engines have started; timing each in turn", flush=True)


def pairings(
    results: dict[Engine, dict[str, Result]], ours: str
) -> Iterator[tuple[tuple[str, str, str], Result, dict[str, Result]]]:
    """A row's labels, the result of the backend `ours`, and those of the others with the same heads and cache."""
    for engine, batch in itertools.product([engine for engine in results if engine.backend == ours], TRAFFIC):
        stock = {other.backend: results[other][batch] for other in results if other._replace(backend=ours) == engine}
        own = stock.pop(ours)
        if stock:
            yield (str(engine.heads), engine.cache, batch), own, stock


def report(timings: Timings, ours: str, json_file: TextIO | None = None) -> None:
    table = Table("Heads", "Cache", "Batch", "Tokens/s", "Best stock", "Ratio", "First token", "Best stock", "Ratio")
    speedups = []
    for labels, (first, rate), stock in pairings(timings, ours):
        fastest = max(stock, key=lambda name: stock[name].tokens_per_second)
        best_rate, best_first = stock[fastest].tokens_per_second, min(stock.values()).first_token_seconds
        speedups.append(rate / best_rate)
        decode = f"{rate:.0f}", f"{best_rate:.0f} {fastest}", f"{speedups[-1]:.2f}"
        prefill = f"{first:.3f} s", f"{best_first:.3f} s", f"{first / best_first:.2f}"
        table.add_row(*labels, *decode, *prefill)
    if speedups:
        mean = f"Decode, geometric mean: {statistics.geometric_mean(speedups):.3f} times the best stock backend"
        Console(width=120, highlight=False).print(table, mean)
    if json_file:
        rows = [e._asdict() | {"batch": name} | t._asdict() for e in timings for name, t in timings[e].items()]
        json.dump(rows, json_file, indent=1)
