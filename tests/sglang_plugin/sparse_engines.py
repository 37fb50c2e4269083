"""The sparse engines under test and what is done with each."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

from ci.engines import launches
from ci.models import checkpoints, sparse_weights
from tests.sglang_plugin import families, models, serving
from tests.sglang_plugin.engines import EAGER_PREFILL, FP8, MTP, SPLIT, TWO_ATTENTION_RANKS, TWO_RANKS, Engine

TOP_K = 2048  # Some of SGLang's kernels select no other number.
LONG = {
    "context_length": 4096,
    "max_total_tokens": 8192,
    "chunked_prefill_size": 512,
    "cuda_graph_bs_prefill": [64, 512],
}


def checkpoint(path, experts=True, **kind):
    """With a draft layer, whose fused norm needs more than 256 columns."""
    sizes = mock.patch.dict(checkpoints.SIZES, hidden_size=512, moe_layer_freq=1)
    with sizes, mock.patch.dict(checkpoints.YARN, original_max_position_embeddings=1024):
        checkpoints.sparse(path, mtp=True, experts=experts, **kind)
    return models.edit(path, index_topk=TOP_K, max_position_embeddings=4096)


def sharing_drafts(path, heads=8):
    """As in GLM-5.2, the drafter's later steps take the first one's keys too."""
    return models.edit(checkpoint(path, glm=True, heads=heads), index_share_for_mtp_iteration=True)


CHECKPOINTS = {
    "v3.2": checkpoint,
    "v3.2-no-experts": functools.partial(checkpoint, experts=False),
    "glm-5": functools.partial(checkpoint, glm=True, heads=8),
    "glm-5.2": sharing_drafts,
    "glm-5.2-whole": functools.partial(sharing_drafts, heads=64),  # As a rank has it under DP attention.
    "adapter": functools.partial(families.adapter, heads=16),
    "step-counts": families.step_counts,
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
    "lora": Engine("v3.2", adapter="adapter"),
    "adaptive": Engine("glm-5.2", MTP | {"speculative_adaptive": True}),
    "lmcache": Engine("v3.2", FP8 | {"enable_lmcache": True}),
    "two-batches": Engine("v3.2-no-experts", SPLIT | {"chunked_prefill_size": 1024}),
    "disaggregated": Engine("v3.2", FP8 | {"disaggregation_mode": "decode"}),
}


def stock(engine):
    """The same command without the flag. SGLang alone would expand a cached prefix without its adapter."""
    variables = engine.variables | ({"SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0"} if engine.adapter else {})
    return replace(engine, options=engine.options | {"attention_backend": None}, variables=variables)


@dataclass(frozen=True)
class Outcome(serving.Outcome):
    events: set
    replayed: Counter  # The launches of each kernel in graphs,
    eager: Counter  # and outside them.


def run(engine, model, folder):
    return serving.serve(functools.partial(drive, engine), model, folder / "events", LONG | engine.options, folder)


def drive(engine, client, folder):
    first, second = sparse_weights.batches(512, TOP_K)
    generate = functools.partial(client.generate, lora_path=engine.adapter)
    client.llm.start_profile(output_dir=str(folder), activities=["CPU", "GPU"], with_stack=False)
    generate(first)
    client.llm.stop_profile()
    client.push_to_the_host(4000)
    for prompt in second:  # One at a time, since a batch takes one path.
        generate([prompt])
    noted = {event for event in client.events.read_text().splitlines() if not event.startswith("module mla_core.")}
    trace = min(folder.glob("*.trace.json.gz"), key=lambda trace: "TP-0" not in trace.name)
    outcome = client.outcome(Outcome, noted, *launches.count(trace))
    print(outcome.events, outcome.replayed, outcome.eager, flush=True)  # For whoever has to explain a failure.
    return outcome
