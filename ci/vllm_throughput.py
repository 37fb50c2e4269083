"""Decode tokens per second and time to first token in vLLM: MLA_CORE beside the stock backends, on one GPU.

Eight layers with DeepSeek-V3's attention, a small MLP and dummy weights, under vLLM's default compilation, graphs
and scheduling. All engines start side by side; then each has the GPU to itself in turn.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from rich.console import Console
from rich.table import Table

from ci import vllm_engine

OURS = "MLA_CORE"
BACKENDS = {"bf16": [OURS, "FLASH_ATTN_MLA", "FLASHMLA"], "fp8": [OURS, "FLASHMLA"]}
TRAFFIC = {"1x32k": (1, 32768), "64x4k": (64, 4096)}
LAYERS, VOCABULARY, STEP_TOKENS, DECODE_STEPS = 8, 1024, 8192, 128
START_SECONDS = 1800


class Engine(NamedTuple):
    heads: int
    cache: str
    backend: str


class Timing(NamedTuple):
    first_token_seconds: float  # Until every request of the batch has one.
    tokens_per_second: float


def write_config(heads: int, folder: Path) -> Path:
    transformers.DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        vocab_size=VOCABULARY,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        max_position_embeddings=40960,
    ).save_pretrained(folder)
    return folder


def time_batch(llm: Any, requests: int, length: int) -> Timing:
    """Decode is timed only while every request is decoding, as the median over windows of 16 steps."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine, draw = llm.llm_engine, random.Random(0).choices
    prompts = [draw(range(VOCABULARY), k=length) for _ in range(requests)]
    sampling = SamplingParams(
        temperature=0,
        max_tokens=2 * DECODE_STEPS,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
    began = time.perf_counter()
    for prompt in prompts:
        engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, sampling)
    answered: set[str] = set()
    while len(answered) < requests:
        answered.update(output.request_id for output in engine.step())
    first_token = time.perf_counter() - began

    rates = []
    for _ in range(DECODE_STEPS // 16):
        began, tokens = time.perf_counter(), 0
        while tokens < 16 * requests:
            tokens += sum(len(output.outputs[0].token_ids) for output in engine.step())
        rates.append(tokens / (time.perf_counter() - began))
    engine.abort_request(list(answered))
    return Timing(first_token, statistics.median(rates))


def best_of_rounds(llm: Any, requests: int, length: int) -> Timing:
    """A short batch is noisy, so it is repeated for half a second."""
    rounds, end = [], time.perf_counter() + 0.5
    while time.perf_counter() < end:
        rounds.append(time_batch(llm, requests, length))
    return Timing(min(first for first, _ in rounds), max(rate for _, rate in rounds))


def start(engine: Engine, folder: Path) -> Any:
    vllm_engine.enter(folder / "log", {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    tokens = max(requests * (length + 2 * DECODE_STEPS + 128) for requests, length in TRAFFIC.values())
    return vllm_engine.start(
        write_config(engine.heads, folder),
        attention_backend=engine.backend,
        load_format="dummy",
        kv_cache_dtype="fp8" if engine.cache == "fp8" else "auto",
        kv_cache_memory_bytes=tokens * LAYERS * 576 * (1 if engine.cache == "fp8" else 2),
        max_model_len=max(length for _, length in TRAFFIC.values()) + 2 * DECODE_STEPS,
        max_num_seqs=64,
        max_num_batched_tokens=STEP_TOKENS,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": [1, 64]},
        worker_cls="ci.vllm_worker.FrugalWorker",
    )


def measure(engine: Engine, folder: Path, order: list[Engine], everyone: Any) -> dict[str, Timing]:
    """An engine neither starts nor stops during another's turn, and if one fails, all stop."""
    with contextlib.ExitStack() as cleanup:
        cleanup.push(lambda kind, error, trace: everyone.abort() if error else None)
        llm = start(engine, folder)
        cleanup.callback(llm.llm_engine.engine_core.shutdown)
        for turn in order:
            everyone.wait(START_SECONDS)
            if turn == engine:
                time_batch(llm, 1, STEP_TOKENS + 256)  # Compiles what vLLM leaves to the first request.
                timings = {name: best_of_rounds(llm, *batch) for name, batch in TRAFFIC.items()}
                llm.collective_rpc("release_memory")
                print(engine, timings, flush=True)
        everyone.wait(START_SECONDS)
    return timings


def report(timings: dict[Engine, dict[str, Timing]], console: Console) -> None:
    table = Table("Heads", "Cache", "Batch", "Tokens/s", "Best stock", "Ratio", "First token", "Best stock", "Ratio")
    speedups = []
    for ours, traffic in itertools.product([engine for engine in timings if engine.backend == OURS], TRAFFIC):
        first, rate = timings[ours][traffic]
        stock = {name: timings[ours._replace(backend=name)][traffic] for name in BACKENDS[ours.cache] if name != OURS}
        fastest = max(stock, key=lambda name: stock[name].tokens_per_second)
        best_rate, best_first = stock[fastest].tokens_per_second, min(stock.values()).first_token_seconds
        speedups.append(rate / best_rate)
        decode = f"{rate:.0f}", f"{best_rate:.0f} {fastest}", f"{speedups[-1]:.2f}"
        prefill = f"{first:.3f} s", f"{best_first:.3f} s", f"{first / best_first:.2f}"
        table.add_row(str(ours.heads), ours.cache, traffic, *decode, *prefill)
    console.print(table)
    console.print(f"Decode, geometric mean: {statistics.geometric_mean(speedups):.3f} times the best stock backend")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--cache", type=str.lower, nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--json", type=argparse.FileType("w"), help="also write every engine's timings here")
    options = parser.parse_args()
    if not vllm_engine.ON_GPU:
        parser.error("this needs a Hopper GPU, and there is no GPU")

    engines = [
        Engine(heads, cache, name) for heads in options.heads for cache in options.cache for name in BACKENDS[cache]
    ]
    console = Console(width=120, highlight=False)
    with (
        tempfile.TemporaryDirectory() as root,
        multiprocessing.get_context("spawn").Manager() as manager,
        vllm_engine.processes(len(engines)) as pool,
    ):
        everyone = manager.Barrier(len(engines))
        folders = {engine: Path(tempfile.mkdtemp(dir=root)) for engine in engines}
        jobs = {engine: pool.submit(measure, engine, folders[engine], engines, everyone) for engine in engines}
        with console.status(f"Starting and timing {len(engines)} engines"):
            errors = {engine: error for engine, job in jobs.items() if (error := job.exception())}
        for engine, error in errors.items():
            if not isinstance(error, threading.BrokenBarrierError):
                console.out(
                    folders[engine].joinpath("log").read_text(), f"{engine} failed: {error.__cause__}", sep="\n"
                )
    if errors:
        return 1
    timings = {engine: job.result() for engine, job in jobs.items()}
    report(timings, console)
    if options.json:
        rows = [e._asdict() | {"batch": name} | t._asdict() for e in timings for name, t in timings[e].items()]
        json.dump(rows, options.json, indent=1)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
