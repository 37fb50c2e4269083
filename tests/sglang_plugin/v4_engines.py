"""The engines for DeepSeek-V4, what is done with each, and what its worker reports."""

import functools
import os
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from ci.engines import launches
from ci.models import deepseek_v4, pooled_keys
from tests.sglang_plugin import serving
from tests.sglang_plugin.engines import MTP as NEXTN

OPTIONS = {
    "context_length": 6144,
    "chunked_prefill_size": pooled_keys.STEP_TOKENS,
    "max_total_tokens": 16384,
    "swa_full_tokens_ratio": 1.0,  # A prefix is found only while the window before its end is kept.
    "cuda_graph_bs_prefill": None,
}
MTP = NEXTN | {"speculative_algorithm": "EAGLE"}  # Without the flag, SGLang takes only this name for V4.
DSPARK = {"speculative_algorithm": "DSPARK"}
PREFILL_GRAPHS = {"cuda_graph_backend_prefill": "breakable", "cuda_graph_bs_prefill": [64, pooled_keys.STEP_TOKENS]}


class Engine(NamedTuple):
    heads: int
    top_k: int
    options: dict
    is_v41: bool = False  # transformers has no V4.1.
    audits: bool = False
    unpacks: bool = True  # Else SGLang gives a prefill to the kernel that decodes.

    def checkpoint(self, path):
        if self.is_v41:
            return deepseek_v4.v41(path, heads=self.heads, dspark_reads=(4,))
        drafter = {"mtp": self.options == MTP, "dspark": self.options == DSPARK}
        return deepseek_v4.v4(path, heads=self.heads, top_k=self.top_k, **drafter)

    def sides(self):
        """Itself and its yardsticks. DSpark's drafts are never accepted, so only an audit shows their attention."""
        sides = {"ours": self, "stock": self._replace(options=self.options | {"attention_backend": None})}
        if self.options == DSPARK:
            sides["audit"] = self._replace(audits=True)
        if self.is_v41:
            sides["stock-in-place"] = sides["stock"]._replace(unpacks=False)
        return sides


# Flash and Pro as one of eight ranks has them, and whole, as under --enable-dp-attention.
ENGINES = {
    "flash-mtp": Engine(8, 512, MTP),
    "pro": Engine(16, 1024, {}),
    "flash-dspark": Engine(32, 512, DSPARK),
    "flash-whole": Engine(64, 512, PREFILL_GRAPHS),
    "pro-whole-mtp": Engine(128, 1024, MTP),
    "v4.1-dspark": Engine(8, 512, DSPARK, is_v41=True),
    "canary": Engine(8, 512, {"kv_canary": "raise"}),
    "lmcache": Engine(8, 512, {"enable_lmcache": True, "page_size": 256}),
    "disaggregated": Engine(8, 512, {"disaggregation_mode": "decode"}),
}


@dataclass(frozen=True)
class Outcome(serving.Outcome):
    events: Counter
    launches: Counter  # Of each kernel, after start-up.


def run(engine, model, folder):
    from sglang.srt.entrypoints.engine import Engine as SglangEngine

    os.environ["SGLANG_OPT_FLASHMLA_SPARSE_PREFILL"] = str(engine.unpacks)
    worker = functools.partial(run_scheduler, folder, engine.audits)
    SglangEngine.run_scheduler_process_func = staticmethod(worker)
    return serving.serve(functools.partial(drive, engine), model, None, OPTIONS | engine.options, folder)


def drive(engine, client, folder):
    first, second = pooled_keys.batches(engine.top_k)
    client.llm.start_profile(output_dir=str(folder), activities=["GPU"], with_stack=False)
    client.generate(first)
    client.push_to_the_host(4000)
    client.generate(second)
    client.llm.stop_profile()
    (trace,) = folder.glob("*.trace.json.gz")
    events = Counter((folder / "events").read_text().splitlines())
    return client.outcome(Outcome, events, sum(launches.count(trace), Counter()))


def run_scheduler(folder, audits, server_args, *args, **options):
    """Lists the calls of the core, the replays and the compilations that follow start-up."""
    from sglang.srt.distributed.device_communicators import mooncake_transfer_engine
    from sglang.srt.managers import scheduler
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
    from sglang.srt.models.deepseek_v4 import MqaAttentionBase

    import mla_core
    from ci.engines.sglang.wire import LoopbackWire

    mooncake_transfer_engine.MooncakeTransferEngine = LoopbackWire
    file = (folder / ("prefill" if server_args.disaggregation_mode == "prefill" else "") / "events").open("a", 1)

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
        for error in errors.values():  # Start-up's batches hold junk.
            error.zero_()
        return "up"

    for name in ("_kernel_num_heads", "_local_attn_sink"):
        setattr(MqaAttentionBase, name, _as_one_of_several_ranks(getattr(MqaAttentionBase, name)))
    errors = _audit() if audits else {}
    if audits:
        watch(scheduler.Scheduler, "run_batch", lambda *_, **__: f"errors {[float(one) for one in errors.values()]}")
    watch(scheduler.Scheduler, "run_event_loop", torch.inference_mode()(once_up))
    scheduler.run_scheduler_process(server_args, *args, **options)


def _audit():
    """FlashMLA repeats each call. For each layer's sinks, a tensor keeps a token's largest error, in graphs too."""
    from mla_sglang.compressed.backend import FLASHMLA

    worst = {}

    def attend_twice(hook, original, *, q, attn_sink, **options):
        answer, heads = hook(original, q=q, attn_sink=attn_sink, **options), len(attn_sink)
        padded = original(q=torch.cat([q] * (64 // heads), -2), attn_sink=attn_sink.repeat(64 // heads), **options)
        got, want = (out[..., :heads, :].flatten(1).float() for out in (answer[0], padded[0]))
        errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-6)
        error = worst.setdefault(attn_sink.data_ptr(), errors.new_zeros(1))
        error.copy_(torch.cat([errors, error]).max())
        return answer

    FLASHMLA.update({name: functools.partial(attend_twice, hook) for name, hook in FLASHMLA.items()})
    return worst


def _as_one_of_several_ranks(method):
    """Only then does SGLang pad the heads to 64, and FlashMLA takes no fewer. NCCL allows one rank on a GPU."""

    def padding(layer, *args):
        layer.attn_tp_size = 2
        try:
            return method(layer, *args)
        finally:
            layer.attn_tp_size = 1

    return padding
