"""Decode tokens per second and time to first token in vLLM: MLA_CORE beside the stock backends, on one GPU.

vLLM keeps its default compilation, graphs and scheduling. All engines start side by side; then each has the GPU to
itself in turn.
"""

import functools
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ci.engines import throughput
from ci.engines.throughput import DECODE_STEPS, LAYERS, STEP_TOKENS, TRAFFIC, Engine, Timing, Turn
from ci.engines.vllm import engine as vllm_engine

OURS = "MLA_CORE"
BACKENDS = {"bf16": [OURS, "FLASH_ATTN_MLA", "FLASHMLA"], "fp8": [OURS, "FLASHMLA"]}

GraphTimes = dict[str, float]  # Milliseconds on the GPU for one decode step, by the name of the batch.
Measured = tuple[dict[str, Timing], GraphTimes]


def time_batch(llm: Any, prompts: list[list[int]], by_requests: dict[int, float]) -> Timing:
    """Decode is timed only while every request is decoding, as the median over windows of 16 steps."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine, requests = llm.llm_engine, len(prompts)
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
    by_requests[requests] = llm.collective_rpc("time_last_graph", args=(requests,))[0]
    return Timing(first_token, statistics.median(rates))


def start(engine: Engine, folder: Path) -> Any:
    tokens = max(requests * (length + 2 * DECODE_STEPS + 128) for requests, length in TRAFFIC.values())
    return vllm_engine.start(
        throughput.write_config(engine.heads, folder),
        attention_backend=engine.backend,
        load_format="dummy",
        kv_cache_dtype="fp8" if engine.cache == "fp8" else "auto",
        kv_cache_memory_bytes=tokens * LAYERS * 576 * (1 if engine.cache == "fp8" else 2),
        max_model_len=max(length for _, length in TRAFFIC.values()) + 2 * DECODE_STEPS,
        max_num_seqs=64,
        max_num_batched_tokens=STEP_TOKENS,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": [1, 64]},
        worker_cls="ci.engines.vllm.worker.FrugalWorker",
    )


def measure(engine: Engine, folder: Path, turn: Turn) -> Measured:
    llm = start(engine, folder)
    try:
        with turn.take():
            by_requests: dict[int, float] = {}
            # The first request compiles what vLLM leaves to it.
            time_batch(llm, throughput.prompts(1, STEP_TOKENS + 256), by_requests)
            timings = throughput.time_traffic(functools.partial(time_batch, llm, by_requests=by_requests))
            graph_times = {name: by_requests[requests] for name, (requests, _) in TRAFFIC.items()}
            llm.collective_rpc("release_memory")
            print(engine, timings, graph_times, flush=True)
    finally:
        llm.llm_engine.engine_core.shutdown()
    return timings, graph_times


def compare(engines: list[Engine], root: Path) -> dict[Engine, Measured]:
    def run(engine: Engine, turn: Turn) -> Measured:
        log, variables = Path(tempfile.mkdtemp(dir=root), "log"), {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        try:
            return vllm_engine.run(measure, engine, log.parent, turn, log=log, variables=variables)
        except Exception as error:
            raise RuntimeError(f"{error}\n{log.read_text(errors='replace')}") from error

    return throughput.take_turns(engines, run)


def report_graphs(times: dict[Engine, GraphTimes], console: Console) -> None:
    """Where a step takes longer than its graph, vLLM's work on the host sets the pace, whatever the backend."""
    table, speedups = Table("Heads", "Cache", "Batch", "Graph alone, ms", "Best stock", "Ratio"), []
    for labels, ours, stock in throughput.pairings(times, OURS):
        best = min(stock.values())
        speedups.append(best / ours)
        table.add_row(*labels, *(f"{figure:.2f}" for figure in (ours, best, speedups[-1])))
    if speedups:
        mean = statistics.geometric_mean(speedups)
        console.print(table, f"The graph alone, geometric mean: {mean:.3f} times as fast")


def main() -> int:
    parser = throughput.parser(__doc__)
    options = parser.parse_args()
    if not vllm_engine.ON_GPU:
        parser.error("this needs a Hopper GPU, and there is no GPU")

    engines = [
        Engine(heads, cache, name) for heads in options.heads for cache in options.cache for name in BACKENDS[cache]
    ]
    console = Console(width=120, highlight=False)
    with tempfile.TemporaryDirectory() as root, console.status(f"Starting and timing {len(engines)} engines"):
        results = compare(engines, Path(root))
    throughput.report({engine: timings for engine, (timings, _) in results.items()}, OURS, options.json)
    report_graphs({engine: graph_times for engine, (_, graph_times) in results.items()}, console)
    return int(len(results) < len(engines))


if __name__ == "__main__":
    raise SystemExit(main())
