"""The sparse engines under test and what is done with each."""

import functools
import gzip
import json
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from ci.engines.sglang import engine as sglang_engine
from ci.models import agreement, checkpoints, sparse_weights
from tests.sglang_plugin import models
from tests.sglang_plugin.engines import EAGER_PREFILL, FP8, MTP, TWO_ATTENTION_RANKS, TWO_RANKS, Engine

TOP_K = 2048  # Some of SGLang's kernels select no other number.
LONG = {
    "context_length": 4096,
    "max_total_tokens": 8192,
    "chunked_prefill_size": 512,
    "cuda_graph_bs_prefill": [64, 512],
}


def checkpoint(path, **kind):
    """With experts and a draft layer, whose fused norm needs more than 256 columns."""
    sizes = mock.patch.dict(checkpoints.SIZES, hidden_size=512, moe_layer_freq=1)
    with sizes, mock.patch.dict(checkpoints.YARN, original_max_position_embeddings=1024):
        checkpoints.sparse(path, mtp=True, experts=True, **kind)
    return models.edit(path, index_topk=TOP_K, max_position_embeddings=4096)


def sharing_drafts(path, heads=8):
    """As in GLM-5.2, the drafter's later steps take the first one's keys too."""
    return models.edit(checkpoint(path, glm=True, heads=heads), index_share_for_mtp_iteration=True)


CHECKPOINTS = {
    "v3.2": checkpoint,
    "glm-5": functools.partial(checkpoint, glm=True, heads=8),
    "glm-5.2": sharing_drafts,
    "glm-5.2-whole": functools.partial(sharing_drafts, heads=64),  # As a rank has it under DP attention.
}
PLAN_STREAM = {"SGLANG_ENABLE_OVERLAP_PLAN_STREAM": "1"}
HOST_CACHE = {"enable_hierarchical_cache": True, "hicache_ratio": 4.0}
# Several requests are padded to so many tokens that SGLang keeps its own product with W_UK.
WIDE_GRAPHS = {"max_running_requests": 64, "cuda_graph_bs_decode": [1, 64]}
ENGINES = {
    "v3.2": Engine("v3.2"),
    "v3.2-fp8-mtp": Engine("v3.2", FP8 | MTP | EAGER_PREFILL | WIDE_GRAPHS),
    "glm-mtp": Engine("glm-5", MTP | EAGER_PREFILL, PLAN_STREAM),
    "glm-fp8-mtp": Engine("glm-5.2", FP8 | MTP),
    "glm-whole-mtp": Engine("glm-5.2-whole", MTP),
    "host-cache": Engine("v3.2", FP8 | HOST_CACHE),
    "idle-rank-mtp": Engine("glm-5.2", MTP | EAGER_PREFILL | TWO_ATTENTION_RANKS | {"chunked_prefill_size": 1024}),
    "two-ranks": Engine("v3.2", FP8 | EAGER_PREFILL | TWO_RANKS | {"tp_size": 2, "moe_dense_tp_size": 1}),
}


def stock(engine):
    """The same command without the flag."""
    return Engine(engine.checkpoint, engine.options | {"attention_backend": None}, engine.variables)


@dataclass(frozen=True)
class Outcome:
    completions: list
    events: set
    tokens_per_draft: float | None
    tokens_from_host: int
    replayed: Counter  # The launches of each kernel in graphs,
    eager: Counter  # and outside them.


def count_launches(trace):
    """Each kernel's launches in a profiler's trace: those of replayed graphs, and the others."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    graphs = {event["args"]["correlation"] for event in events if event.get("name", "").startswith("cudaGraphLaunch")}
    kernels = [(event["name"], event["args"]["correlation"]) for event in events if event.get("cat") == "kernel"]
    return [Counter(name for name, call in kernels if (call in graphs) == replayed) for replayed in (True, False)]


def run(engine, model, folder):
    llm, completions, infos = sglang_engine.start(model, folder / "events", **LONG | engine.options), [], []
    route = {"routed_dp_rank": 0} if "attn_dp_size" in engine.options else {}

    def generate(prompts):
        answers = llm.generate(**sglang_engine.request(prompts), **route)
        completions.extend(map(sglang_engine.completion, prompts, answers))
        infos.extend(answer["meta_info"] for answer in answers)

    first, second = sparse_weights.batches(512, TOP_K)
    llm.start_profile(output_dir=str(folder), activities=["CPU", "GPU"], with_stack=False)
    generate(first)
    llm.stop_profile()
    if "enable_hierarchical_cache" in engine.options:  # Pushes the first batch out of the device's cache.
        for token in range(2, 5):
            llm.generate(**sglang_engine.request([[token] * 4000], 1))
    for prompt in second:  # One at a time, since a batch takes one path.
        generate([prompt])
    drafts = sum(info.get("spec_verify_ct", 0) for info in infos)
    outcome = Outcome(
        completions,
        {event for event in (folder / "events").read_text().splitlines() if not event.startswith("module mla_core.")},
        len(infos) * (agreement.NEW_TOKENS - 1) / drafts if drafts else None,
        sum((info.get("cached_tokens_details") or {}).get("host", 0) for info in infos),
        *count_launches(min(folder.glob("*.trace.json.gz"), key=lambda trace: "TP-0" not in trace.name)),
    )
    print(outcome.events, outcome.replayed, outcome.eager, flush=True)  # For whoever has to explain a failure.
    return outcome
