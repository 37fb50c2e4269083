"""Decode tokens per second and time to first token in SGLang: mla_core beside stock backends, on one GPU.

The model and the batches are those of the vLLM comparison, under decode graphs and the overlap scheduler. All
engines start side by side; then each has the GPU to itself in turn.
"""

import functools
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

from ci.engines import throughput
from ci.engines.sglang import engine as sglang_engine
from ci.engines.throughput import DECODE_STEPS, STEP_TOKENS, TRAFFIC, Engine, Timing, Timings, Turn

OURS = "mla_core"


def time_batch(llm: Any, prompts: list[list[int]], steps: int = DECODE_STEPS) -> Timing:
    """SGLang finishes a batch's prefills before it decodes, so decode is timed from the last first token to the end."""
    sampling = {"temperature": 0, "max_new_tokens": steps + 1, "ignore_eos": True}
    tokens: dict[int, int] = {}
    began = time.perf_counter()
    answers = llm.generate(input_ids=prompts, sampling_params=sampling, stream=True)
    while len(tokens) < len(prompts):
        answer = next(answers)
        tokens[answer["index"]] = answer["meta_info"]["completion_tokens"]
    decoding, remaining = time.perf_counter(), len(prompts) * (steps + 1) - sum(tokens.values())
    *_, last = answers
    rate = remaining / (time.perf_counter() - decoding)
    if last["meta_info"]["completion_tokens"] != steps + 1:
        raise RuntimeError(f"a request ended early: {last['meta_info']}")
    return Timing(decoding - began, rate)


def start(engine: Engine, folder: Path) -> Any:
    return sglang_engine.start(
        folder,
        attention_backend=engine.backend,
        load_format="dummy",
        kv_cache_dtype="fp8_e4m3" if engine.cache == "fp8" else "auto",
        context_length=max(length for _, length in TRAFFIC.values()) + 2 * DECODE_STEPS,
        max_total_tokens=max(requests * (length + 3 * DECODE_STEPS) for requests, length in TRAFFIC.values()),
        mem_fraction_static=0.95,
        max_running_requests=64,
        chunked_prefill_size=STEP_TOKENS,
        disable_radix_cache=True,
        disable_prefill_cuda_graph=True,  # It would hold a stock backend to the absorbed path.
        cuda_graph_bs_decode=[1, 64],
        stream_interval=DECODE_STEPS,  # The first token and the last.
        sleep_on_idle=True,
    )


def measure(engine: Engine, folder: Path, turn: Turn) -> dict[str, Timing]:
    """An engine holds its scratch only during its own turn."""
    llm, long_prompt = start(engine, folder), throughput.prompts(1, STEP_TOKENS + 256)
    for prompts in (long_prompt, throughput.prompts(64, 32)):  # Compiles what start-up has left.
        time_batch(llm, prompts, steps=2)
    llm.flush_cache()
    with turn.take():
        time_batch(llm, long_prompt, steps=2)  # Takes the scratch again.
        timings = throughput.time_traffic(functools.partial(time_batch, llm))
        print(engine, timings, flush=True)
        llm.flush_cache()
    return timings


def compare(engines: list[Engine], root: Path) -> Timings:
    folders = {engine: throughput.write_config(engine.heads, root / "-".join(map(str, engine))) for engine in engines}

    def run(engine: Engine, turn: Turn) -> dict[str, Timing]:
        return sglang_engine.run(measure, engine, folders[engine], turn, log=folders[engine] / "log")

    return throughput.take_turns(engines, run)


def main() -> int:
    parser = throughput.parser(__doc__)
    parser.add_argument("--stock", type=str.lower, nargs="+", default=["triton"], help="the backends to compare with")
    options = parser.parse_args()
    if not sglang_engine.ON_GPU:
        parser.error("this needs a GPU, and there is none")
    if OURS in options.stock:
        parser.error(f"--stock names the backends to compare {OURS} with")
    backends = OURS, *options.stock
    engines = [Engine(*parts) for parts in dict.fromkeys(itertools.product(options.heads, options.cache, backends))]
    with tempfile.TemporaryDirectory() as root:
        timings = compare(engines, Path(root))
    throughput.report(timings, OURS, options.json)
    return int(len(timings) < len(engines))


if __name__ == "__main__":
    raise SystemExit(main())
