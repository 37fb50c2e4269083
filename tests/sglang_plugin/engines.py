"""The engines under test and what is done with each. A start is slow, so each turns on several features."""

import functools
from dataclasses import dataclass, field, replace

from ci.engines.sglang import engine as sglang_engine
from ci.engines.sglang.engine import ON_GPU
from ci.engines.sglang.stand_ins import ONE_GPU
from ci.models import agreement
from tests.sglang_plugin import serving

MTP = {
    "speculative_algorithm": "NEXTN",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
TREE = MTP | {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 10}
EAGLE3 = MTP | {"speculative_algorithm": "EAGLE3"}
SMALL_TREE = EAGLE3 | {"speculative_eagle_topk": 2, "speculative_num_steps": 2, "speculative_draft_window_size": 64}
DRAFT_LAYERS = MTP | {"speculative_algorithm": "EAGLE", "enable_multi_layer_eagle": True, "max_mamba_cache_size": 64}
DRAFT_LAYERS |= {"disable_decode_cuda_graph": not ON_GPU}  # This drafter would capture on any device.
# Ranks that share one GPU exchange through the host, which no graph can hold.
TWO_RANKS = {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True} if ONE_GPU else {}
DCP = TWO_RANKS | {"tp_size": 2, "dcp_size": 2, "dcp_comm_backend": "a2a"}  # A GPU's default exchange.
TWO_ATTENTION_RANKS = TWO_RANKS | {"tp_size": 2, "attn_dp_size": 2, "chunked_prefill_size": 384}
SMALL_PAGE = 4 if ON_GPU else 3  # SGLang's allocator on a GPU takes only powers of two.
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
EAGER_PREFILL = {"disable_prefill_cuda_graph": True}
TEXT_ONLY = {"enable_multimodal": False}
HOST_CACHE = {"enable_hierarchical_cache": True, "hicache_ratio": 8.0, "max_total_tokens": 1024}
OFFLOAD = {"cpu_offload_gb": 1}  # More than the model has.
KIMI = {"trust_remote_code": True, "max_mamba_cache_size": 64}
LONG = {"context_length": 4096, "max_total_tokens": 8192, "max_running_requests": 16, "cuda_graph_bs_decode": [4, 16]}
NO_OVERLAP = {"disable_overlap_schedule": True}
NO_STATES = NO_OVERLAP | {"mamba_radix_cache_strategy": "no_buffer", "page_size": 1}
SPLIT = TWO_ATTENTION_RANKS | {"enable_two_batch_overlap": True, "moe_dense_tp_size": 1}
# The interpreter would take minutes over these prompts. On a CPU, only the server's test runs the kernels.
REFERENCE = {} if ON_GPU else {"MLA_KERNELS": "torch"}
SEGMENTED, SHUFFLED = REFERENCE | {"MLA_CACHE_LAYOUT": " Segmented "}, REFERENCE | {"MLA_CACHE_LAYOUT": "shuffled"}


@dataclass(frozen=True)
class Engine:
    checkpoint: str
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    brief: bool = False  # Whether SGLang's own kernels would take minutes in the interpreter.
    reference: str | None = None  # The same model for transformers, if that cannot load `checkpoint`.
    drafter: str | None = None
    adapter: str | None = None


ENGINES = {
    "plain": Engine("deepseek", {"enable_mixed_chunk": True}, REFERENCE),
    "sharing": Engine("long", LONG),
    "segmented-mtp": Engine("mtp", MTP, SEGMENTED | {"MLA_PAGE_SIZE": "16"}),
    "plain-tree": Engine("mtp", TREE | EAGER_PREFILL | {"page_size": 1}, REFERENCE),
    "shuffled-tree": Engine("mtp", TREE | EAGER_PREFILL | {"page_size": 16}, SHUFFLED),
    "deterministic": Engine("mtp", {"enable_deterministic_inference": True}, REFERENCE),
    "disaggregated": Engine("deepseek", EAGER_PREFILL | {"disaggregation_mode": "decode"}, REFERENCE),
    "shuffled-fp8": Engine("scales", FP8 | EAGER_PREFILL | OFFLOAD | {"page_size": 32, "dtype": "bfloat16"}, SHUFFLED),
    "fp8-query": Engine("deepseek", FP8 | EAGER_PREFILL | {"page_size": 1}, REFERENCE | {"MLA_FP8_QUERY": "ON"}),
    "fp8-weights": Engine("fp8-weights", OFFLOAD),
    "int8-weights": Engine("int8-weights", EAGER_PREFILL | {"dtype": "bfloat16"}, REFERENCE),
    "other-prefill": Engine("deepseek", EAGER_PREFILL | {"prefill_attention_backend": "triton"}, REFERENCE, brief=True),
    "host-cache": Engine("deepseek", EAGER_PREFILL | HOST_CACHE),
    "kimi": Engine("kimi", KIMI, SEGMENTED),
    "kimi-no-overlap": Engine("kimi", KIMI | NO_OVERLAP),
    "kimi-no-buffer": Engine("kimi", KIMI | NO_OVERLAP | {"mamba_radix_cache_strategy": "no_buffer"}, REFERENCE),
    "kimi-k3": Engine("kimi-k3", EAGER_PREFILL | KIMI | NO_OVERLAP | {"language_model_only": True}, REFERENCE),
    "kimi-k25": Engine("deepseek-k25", TEXT_ONLY, SHUFFLED),
    "two-ranks": Engine(
        "12-heads", TWO_RANKS | {"tp_size": 2, "moe_dense_tp_size": 1, "page_size": SMALL_PAGE}, SEGMENTED
    ),
    "idle-rank-mtp": Engine("mtp", MTP | TWO_ATTENTION_RANKS, REFERENCE),
    "idle-rank-tree": Engine("mtp", TREE | TWO_ATTENTION_RANKS | {"page_size": 2}, SEGMENTED),
    "two-stages": Engine("glm", TWO_RANKS | {"pp_size": 2}, SHUFFLED),
    "mistral-small-4": Engine("pixtral", TEXT_ONLY, REFERENCE, reference="mistral-small"),
    "minicpm3": Engine("minicpm", {}, REFERENCE),
    "eagle3": Engine("drafted-k25", EAGLE3 | TEXT_ONLY, SEGMENTED, drafter="eagle3-mla"),
    "lora": Engine("two-heads", {}, REFERENCE, adapter="adapter"),
    "dcp": Engine("small", DCP | {"page_size": 16}, SEGMENTED),
}
# These start only under --all-engines.
MORE_ENGINES = {
    "mistral-large-3": Engine("mistral-large-3", {}, REFERENCE, reference="mistral-large"),
    "longcat": Engine("longcat-flash", {}, REFERENCE, reference="longcat"),
    "kimi-vl": Engine("kimi-vl", TEXT_ONLY, REFERENCE, reference="small-no-query-lora"),
    "deepseek-vl2": Engine("deepseek-vl2", TEXT_ONLY, REFERENCE, reference="small-no-query-lora"),
    "bailing": Engine("bailing", NO_STATES, REFERENCE, reference="small"),
    "bailing-v3": Engine("bailing-v3", NO_STATES, REFERENCE, reference="small"),
    "sarvam": Engine("sarvam", {}, REFERENCE, reference="small"),
    "glm-mtp": Engine("glm-drafted", MTP, SHUFFLED),
    "eagle3-llama": Engine("drafted-k25", SMALL_TREE | TEXT_ONLY, SEGMENTED, brief=True, drafter="eagle3-llama"),
    "draft-layers": Engine("gigachat", DRAFT_LAYERS, REFERENCE, reference="small-drafted"),
    "adaptive": Engine("small-mtp", MTP | {"speculative_adaptive": True}, REFERENCE),
    "lmcache": Engine("small", {"enable_lmcache": True, "max_total_tokens": 1024}, REFERENCE),
    "dcp-mtp": Engine("small-mtp", DCP | MTP | {"page_size": 1}, REFERENCE),
    "dcp-fp8": Engine("scales", DCP | FP8 | {"dtype": "bfloat16", "dcp_comm_backend": "ag_rs"}, REFERENCE),
    "two-batches": Engine("small", SPLIT, REFERENCE),
    "compiled": Engine("small", {"enable_torch_compile": True}, REFERENCE),
}
ENGINES |= MORE_ENGINES


def stock(checkpoint):
    options = EAGER_PREFILL | {"attention_backend": "triton"} | {"kimi": KIMI, "long": LONG}.get(checkpoint, {})
    return Engine(checkpoint, options, brief=True)


@dataclass(frozen=True)
class Outcome(serving.Outcome):
    events: set
    mixed: list  # Completions without log-probabilities: SGLang mixes no batch that asks for them.
    alone: list  # The first batch again, one request at a time.
    adapted: list  # With the adapter.
    sharers: list  # Of one long prefix.


def with_paths(engine, checkpoint):
    """The engine, with options that name its other files."""
    paths = {"speculative_draft_model_path": str(checkpoint(engine.drafter))} if engine.drafter else {}
    paths |= {"lora_paths": [f"adapter={checkpoint(engine.adapter)}"]} if engine.adapter else {}
    if engine.options.get("speculative_adaptive"):
        paths["speculative_adaptive_config"] = str(checkpoint("step-counts"))
    return replace(engine, options=engine.options | paths)


def run(engine, model, folder):
    return serving.serve(functools.partial(drive, engine), model, folder / "events", engine.options, folder)


def drive(engine, client, folder):
    llm, generate, completions = client.llm, client.generate, client.completions
    first, second = agreement.batches(512)
    if engine.brief and not ON_GPU:
        generate([first[0], first[1][:9]], new_tokens=4)
    else:
        generate(first)
        client.push_to_the_host(400)
        if "max_mamba_cache_size" in engine.options:  # A recurrent state is sure to be saved only near a turn's end.
            turns = [completions[1], completions[3]]
            second = [c.prompt + c.tokens + more for c, more in zip(turns, (first[0], second[1][140:]), strict=True)]
        for prompt in second:  # One at a time, since a batch takes one path.
            generate([prompt])

    adapted = []
    if engine.adapter:  # A prefill beside a request without the adapter, and then many tokens over its prefix.
        generate([first[0], first[1][:150]], new_tokens=3, into=adapted, lora_path=[None, "adapter"])
        generate([second[1]], new_tokens=3, into=adapted, lora_path=["adapter"])
        completions.append(adapted.pop(0))

    alone = []
    if "enable_deterministic_inference" in engine.options and ON_GPU:
        llm.flush_cache()
        for prompt in first:
            generate([prompt], into=alone)

    mixed, sharers = [], []
    if engine.checkpoint == "long" or ("enable_mixed_chunk" in engine.options and not ON_GPU):
        for batch in agreement.sharers(512):
            generate(batch, into=sharers)
    if "enable_mixed_chunk" in engine.options:
        prompts = [prompt[::-1] for prompt in first]
        answers = llm.generate(input_ids=prompts, sampling_params=sglang_engine.request(prompts)["sampling_params"])
        mixed = [agreement.Completion(p, a["output_ids"], [], 0) for p, a in zip(prompts, answers, strict=True)]

    outcome = client.outcome(Outcome, set(client.events.read_text().splitlines()), mixed, alone, adapted, sharers)
    print(sorted(outcome.events), flush=True)  # Into the log, for whoever has to explain a failure.
    return outcome
