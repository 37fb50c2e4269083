"""The engines for DeepSeek-V4, what is done with each, and what its worker reports."""

import functools
import gzip
import json
from collections import Counter
from typing import NamedTuple

import triton

from ci.engines.sglang import engine as sglang_engine
from ci.models import agreement, deepseek_v4, pooled_keys

OPTIONS = {
    "context_length": 6144,
    "chunked_prefill_size": pooled_keys.STEP_TOKENS,
    "max_total_tokens": 16384,
    "swa_full_tokens_ratio": 1.0,  # A prefix is found only while the window before its end is kept.
    "cuda_graph_bs_prefill": None,
}
MTP = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
PREFILL_GRAPHS = {"cuda_graph_backend_prefill": "breakable", "cuda_graph_bs_prefill": [64, pooled_keys.STEP_TOKENS]}


class Engine(NamedTuple):
    heads: int
    top_k: int
    options: dict

    @property
    def drafts(self):
        return "speculative_algorithm" in self.options

    def checkpoint(self, path):
        return deepseek_v4.v4(path, heads=self.heads, top_k=self.top_k, mtp=self.drafts)

    def stock(self):
        return self._replace(options=self.options | {"attention_backend": None})


# Flash and Pro as one of eight ranks has them, and whole, as under --enable-dp-attention.
ENGINES = {
    "flash-mtp": Engine(8, 512, MTP),
    "pro": Engine(16, 1024, {}),
    "flash-whole": Engine(64, 512, PREFILL_GRAPHS),
    "pro-whole-mtp": Engine(128, 1024, MTP),
}


class Result(NamedTuple):
    completions: list
    agreement: agreement.Agreement
    tokens_a_step: float
    events: Counter
    launches: Counter  # Of kernels and of graphs, after start-up.


def run(engine, model, folder):
    from sglang.srt.entrypoints.engine import Engine as SglangEngine

    SglangEngine.run_scheduler_process_func = staticmethod(functools.partial(run_scheduler, folder / "events"))
    llm, completions, steps = sglang_engine.start(model, **OPTIONS | engine.options), [], 0
    llm.start_profile(output_dir=str(folder), activities=["GPU"], with_stack=False)
    for batch in pooled_keys.batches(engine.top_k):
        answers = llm.generate(**sglang_engine.request(batch))
        completions += map(sglang_engine.completion, batch, answers)
        steps += sum(answer["meta_info"].get("spec_verify_ct") or agreement.NEW_TOKENS - 1 for answer in answers)
    llm.stop_profile()
    (trace,) = folder.glob("*.trace.json.gz")
    launches = Counter(event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])
    events = Counter((folder / "events").read_text().splitlines())
    gaps = agreement.compare(deepseek_v4.load_reference(model, "cuda"), completions)
    return Result(completions, gaps, len(completions) * (agreement.NEW_TOKENS - 1) / steps, events, launches)


def run_scheduler(events, server_args, *args, **options):
    """Lists the calls of the core, the replays and the compilations that follow start-up."""
    from sglang.srt.managers import scheduler
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
    from sglang.srt.models.deepseek_v4 import MqaAttentionBase

    import mla_core

    file = events.open("a", buffering=1)

    def watch(owner, name, describe):
        original = getattr(owner, name)

        def watched(*args, **options):
            print(describe(*args, **options), file=file)
            return original(*args, **options)

        setattr(owner, name, watched)

    def once_up(worker):
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: print(f"compiled {fn.module}.{fn.name}", file=file)
        watch(mla_core, "sparse_attention", lambda q, *_, **__: f"call with {q.shape[1]} heads")
        for graphs in (PrefillCudaGraphRunner, DecodeCudaGraphRunner, *DecodeCudaGraphRunner.__subclasses__()):
            watch(graphs, "execute", lambda runner, *_, **__: f"replay {type(runner).__name__}")
        return "up"

    for name in ("_kernel_num_heads", "_local_attn_sink"):
        setattr(MqaAttentionBase, name, _as_one_of_several_ranks(getattr(MqaAttentionBase, name)))
    watch(scheduler.Scheduler, "run_event_loop", once_up)
    scheduler.run_scheduler_process(server_args, *args, **options)


def _as_one_of_several_ranks(method):
    """Only then does SGLang pad the heads to 64, and FlashMLA takes no fewer. NCCL allows one rank on a GPU."""

    def padding(layer, *args):
        layer.attn_tp_size = 2
        try:
            return method(layer, *args)
        finally:
            layer.attn_tp_size = 1

    return padding
