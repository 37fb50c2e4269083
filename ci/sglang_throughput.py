"""Decode tokens per second and time to first token in SGLang: mla_core beside a stock backend, on one GPU.

The model and the batches are those of the vLLM comparison, under decode graphs and the overlap scheduler. All
engines start side by side; then each has the GPU to itself in turn.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ci import sglang_engine
from ci.vllm_throughput import DECODE_STEPS, STEP_TOKENS, TRAFFIC, VOCABULARY, Engine, Timing, write_config

OURS = "mla_core"
CACHES = {"bf16": "auto", "fp8": "fp8_e4m3"}


def time_batch(llm: Any, requests: int, length: int, steps: int) -> Timing:
    """SGLang finishes a batch's prefills first, so decode is timed from the last first token to the end."""
    draw = random.Random(0).choices
    prompts = [draw(range(VOCABULARY), k=length) for _ in range(requests)]
    sampling = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
    tokens: dict[int, int] = {}
    start, decoding = time.perf_counter(), None
    for answer in llm.generate(input_ids=prompts, sampling_params=sampling, stream=True):
        tokens[answer["index"]] = answer["meta_info"]["completion_tokens"]
        if decoding is None and len(tokens) == requests:
            decoding = time.perf_counter(), sum(tokens.values())
    assert decoding
    return Timing(decoding[0] - start, (requests * steps - decoding[1]) / (time.perf_counter() - decoding[0]))


def measure(engine: Engine, folder: Path, all_started: Any, turn: Any) -> dict[str, Timing]:
    steps = 2 * DECODE_STEPS
    llm = sglang_engine.start(
        folder,
        attention_backend=engine.backend,
        load_format="dummy",
        kv_cache_dtype=CACHES[engine.cache],
        context_length=max(length for _, length in TRAFFIC.values()) + 2 * steps,
        max_total_tokens=max(requests * (length + 4 * steps) for requests, length in TRAFFIC.values()),
        mem_fraction_static=0.95,
        max_running_requests=64,
        chunked_prefill_size=STEP_TOKENS,
        disable_radix_cache=True,
        stream_interval=16,
        cuda_graph_bs_decode=[1, 64],
    )
    for requests, length in ((1, 2 * STEP_TOKENS), (4, STEP_TOKENS // 2)):  # Compiles what start-up has left.
        time_batch(llm, requests, length, steps=20)
    all_started.wait()
    with turn:
        timings = {name: time_batch(llm, *batch, steps) for name, batch in TRAFFIC.items()}
        print(engine, timings, flush=True)
    all_started.wait()  # Shutting down would disturb the next one's turn.
    return timings


def report(timings: dict[Engine, dict[str, Timing]], stock: str, console: Console) -> None:
    table = Table("Heads", "Cache", "Batch", "Tokens/s", stock, "Ratio", "First token", stock, "Ratio")
    speedups = []
    for engine, batch in itertools.product([engine for engine in timings if engine.backend == OURS], TRAFFIC):
        (first, rate), (stock_first, stock_rate) = (
            timings[engine][batch],
            timings[engine._replace(backend=stock)][batch],
        )
        speedups.append(rate / stock_rate)
        decode = f"{rate:.0f}", f"{stock_rate:.0f}", f"{speedups[-1]:.2f}"
        prefill = f"{first:.3f} s", f"{stock_first:.3f} s", f"{first / stock_first:.2f}"
        table.add_row(str(engine.heads), engine.cache, batch, *decode, *prefill)
    console.print(table)
    console.print(f"Decode, geometric mean: {statistics.geometric_mean(speedups):.2f} times {stock}")


def compare(engines: list[Engine], root: Path) -> dict[Engine, dict[str, Timing]]:
    os.environ.update(sglang_engine.VARIABLES)
    with multiprocessing.get_context("spawn").Manager() as manager, ThreadPoolExecutor(len(engines)) as threads:
        barrier, turn = manager.Barrier(len(engines)), manager.Lock()

        def run(engine: Engine, folder: Path) -> dict[str, Timing]:
            try:
                return sglang_engine.in_process(functools.partial(measure, engine, folder, barrier, turn), folder, {})
            except Exception:
                barrier.abort()
                raise

        folders = [write_config(engine.heads, root / "-".join(map(str, engine))) for engine in engines]
        jobs = [threads.submit(run, *job) for job in zip(engines, folders, strict=True)]
        # The engines that only lost their turn come last.
        for error in sorted(filter(None, (job.exception() for job in jobs)), key=lambda e: "BrokenBarrier" in repr(e)):
            raise error
    return {engine: job.result() for engine, job in zip(engines, jobs, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--cache", type=str.lower, nargs="+", choices=CACHES, default=list(CACHES))
    parser.add_argument("--stock", type=str.lower, default="triton", help="the backend to compare with")
    options = parser.parse_args()
    if not sglang_engine.ON_GPU:
        parser.error("this needs a GPU, and there is none")
    engines = [Engine(*parts) for parts in itertools.product(options.heads, options.cache, (OURS, options.stock))]
    with tempfile.TemporaryDirectory() as root:
        report(compare(engines, Path(root)), options.stock, Console(width=120, highlight=False))


if __name__ == "__main__":
    main()
