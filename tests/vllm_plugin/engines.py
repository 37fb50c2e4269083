"""The engines under test and what is done with each. A start is slow, so each turns on several features."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.models import agreement
from tests.vllm_plugin import drafts, models


@dataclass(frozen=True)
class Engine:
    """`extras` names what `run` does besides the usual. `poses_as` is the capability of an older GPU."""

    checkpoint: str
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    extras: tuple = ()
    poses_as: int | None = None


def compilation(**options):
    return {"compilation_config": vllm_engine.OPTIONS.get("compilation_config", {}) | options}


OUR_PREFILL = {"attention_config": {"mla_prefill_backend": "MLA_CORE"}}
# On a CPU, the references leave prefill to vLLM anyway.
THEIR_PREFILL = {"attention_config": {"mla_prefill_backend": "FLASH_ATTN"}} if ON_GPU else {}
# The cache is mapped lazily only if vLLM sizes it.
LAZY_CACHE = {"kv_cache_memory_bytes": None} if ON_GPU else {}
# A GPU engine compiles the model by default. A CPU can at least trace it and cut it into pieces.
TRACING = compilation(mode="VLLM_COMPILE", backend="eager", compile_sizes=[], cudagraph_mode="NONE")
COMPILED = {} if ON_GPU else {"enforce_eager": False} | TRACING
RAGGED = {"speculative_config": models.MTP | {"enable_adaptive_verification": True}}
DSPARK = {"method": "dspark", "num_speculative_tokens": 4, "attention_backend": "MLA_CORE"}
LONG = {"max_model_len": 4096, "max_num_seqs": 16}
MICRO_BATCHES = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 2}
TWO_RANKS = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
if torch.cuda.device_count() == 1:
    TWO_RANKS |= {"worker_cls": "ci.engines.vllm.worker.SharingWorker", "enforce_eager": True}
IN_PROCESS = {"distributed_executor_backend": "uni"}
TWO_SHARDS = TWO_RANKS | {"decode_context_parallel_size": 2}

# The interpreter takes minutes, so on a CPU only one engine for each layout runs the kernels.
REFERENCE = {} if ON_GPU else {"MLA_KERNELS": "torch", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
FP8_QUERY = REFERENCE | {"MLA_FP8_QUERY": "ON"}
INVARIANT = REFERENCE | {"VLLM_BATCH_INVARIANT": "1"}
BREAKABLE = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}  # What vLLM puts in place of torch.compile for some invariant models.
NARROW = {"quantization": "narrow"}
CROWDS = ("crowds",) * ON_GPU

ENGINES = {
    "context-parallel-fp8": Engine("mtp-scales", TWO_SHARDS | OUR_PREFILL, FP8_QUERY),
    "context-parallel": Engine("mtp", TWO_SHARDS | {"cp_kv_cache_interleave_size": 8}, REFERENCE, ("short chunks",)),
    "micro-batches": Engine("12-heads", TWO_RANKS | MICRO_BATCHES, REFERENCE, ("micro-batches",)),
    "plain": Engine("deepseek", LAZY_CACHE, extras=("draft block", *(CROWDS or ["sharers"]))),
    "sharing": Engine("long", LONG, extras=("sharers",)),
    "segmented-mtp": Engine("mtp", COMPILED, {"MLA_CACHE_LAYOUT": " Segmented ", "MLA_PAGE_SIZE": "16"}),
    "ragged-mtp": Engine("mtp", OUR_PREFILL | RAGGED),
    "shuffled-fp8": Engine("scales", {"block_size": 32}, {"MLA_CACHE_LAYOUT": "shuffled"}),
    "fp8-query": Engine("scales", THEIR_PREFILL if ON_GPU else OUR_PREFILL, FP8_QUERY),
    "huge-pages-unfused": Engine(
        "12-heads", {"block_size": 10000} | compilation(pass_config={"fuse_attn_quant": True}), REFERENCE
    ),
    "invariant": Engine("12-heads", LONG, INVARIANT, CROWDS),
    "invariant-fp8-mtp": Engine(
        "mtp-scales",
        LONG | {"max_model_len": 1024},
        INVARIANT | BREAKABLE | {"MLA_CACHE_LAYOUT": "segmented"},
        CROWDS,
    ),
    "dspark": Engine("deepseek", extras=("dspark", "audit")),
    "dspark-fp8": Engine("fp8-cache", {"enforce_eager": True}, extras=("dspark", "kimi query")),
    "fp8-mtp": Engine("mtp-scales"),
    "narrow-weights": Engine("narrow", NARROW | THEIR_PREFILL, REFERENCE),
    "narrow-weights-extend": Engine("narrow", NARROW | OUR_PREFILL, REFERENCE),
    "fp8-linear": Engine("fp8-weights", THEIR_PREFILL),
    "fp8-linear-extend": Engine("fp8-weights"),
    "block-fp8": Engine("fp8-blocks", THEIR_PREFILL),
    "block-fp8-extend": Engine("fp8-blocks"),
    "kimi": Engine("kimi-linear", OUR_PREFILL),
    "kimi-k3": Engine("kimi-linear", {"language_model_only": True}, extras=("k3",)),
    "connector": Engine("experts", {"enable_prefix_caching": False}, REFERENCE, ("connector",)),
    "offload": Engine("12-heads", {"kv_offloading_size": 1 / 32, "num_gpu_blocks_override": 16}, extras=("offload",)),
    "data-parallel": Engine("fp8-blocks", IN_PROCESS, REFERENCE, ("data-parallel",)),
}


def stock(checkpoint):
    """vLLM without the flag. The CPU has no default backend that could run here."""
    options = {"attention_backend": None, "enforce_eager": True}
    if not ON_GPU:
        return Engine(checkpoint, {"attention_backend": "TRITON_MLA", "dtype": "float16"})
    return (
        Engine(checkpoint, options | LONG, extras=("sharers",)) if checkpoint == "long" else Engine(checkpoint, options)
    )


@dataclass
class Outcome:
    facts: dict = field(default_factory=dict)
    completions: list = field(default_factory=list)
    sharers: list = field(default_factory=list)
    early_kernels: dict = field(default_factory=dict)
    late_kernels: dict = field(default_factory=dict)
    trace: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)
    accepted_drafts: list = field(default_factory=list)
    replayed_lengths: list = field(default_factory=list)
    draft_errors: list = field(default_factory=list)
    query_error: float | None = None
    alone: list = field(default_factory=list)
    crowds: list = field(default_factory=list)
    launched: dict = field(default_factory=dict)
    model: Path | None = None  # The checkpoint that was started.
    log: Path | None = None


def run(engine, model, folder):
    outcome = Outcome()
    if engine.checkpoint == "fp8-blocks":
        model = models.as_block_fp8(model, folder / "fp8")
        if not ON_GPU:
            allow_float32_beside_fp8()
    with contextlib.ExitStack() as cleanup:
        if "data-parallel" in engine.extras:
            start_second_rank(model)
        exercise(engine, model, folder, outcome, cleanup)
    print(outcome, flush=True)  # Into the log, for whoever has to explain a failure.
    return outcome


def exercise(engine, model, folder, outcome, cleanup):
    options, extras = models.OPTIONS.get(engine.checkpoint, {}) | engine.options, engine.extras
    ours = "attention_backend" not in options
    if "connector" in extras:
        options["kv_transfer_config"] = {
            "kv_connector": "ExampleConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"shared_storage_path": str(folder / "pages")},
        }
    if "dspark" in extras:
        vllm_engine.load_classes("K3DSparkModel")
        options["speculative_config"] = DSPARK | {"model": str(models.dspark_drafter(model, folder / "drafter"))}
    if "audit" in extras:
        draft_errors = audit_draft_blocks()
    if options.get("quantization") == "narrow":
        importlib.import_module("ci.engines.vllm.narrow_weights")
    if engine.checkpoint == "kimi-linear":
        vllm_engine.load_classes("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration")
    if "k3" in extras:
        model = models.as_kimi_k3(model, folder / "k3")
    if "kv_cache_memory_bytes" in options:
        overlook_other_engines()
    if ours and not ON_GPU:
        from ci import interpreter
        from mla_core.testing.variants import record_variants

        interpreter.enlarge_tiles()
        variants = cleanup.enter_context(record_variants())

    probe = (
        "ci.engines.vllm.scaled_probe.Probe" if engine.checkpoint in models.UNSCALED else "ci.engines.vllm.probe.Probe"
    )
    llm = vllm_engine.start(model, worker_extension_cls=probe, **options)
    cleanup.callback(llm.llm_engine.engine_core.shutdown)
    for rank in multiprocessing.active_children():  # vLLM would wait ten seconds for each to end.
        cleanup.callback(rank.kill)

    def ask(method):
        return llm.collective_rpc(method)[0]

    def kernels():
        return ask("compiled_kernels") if ON_GPU or not ours else Counter(name for name, _ in variants)

    outcome.facts, outcome.model, outcome.log = ask("describe"), model, folder / "log"
    if not ours and not ON_GPU:  # Its kernels do not run here.
        return
    outcome.early_kernels = kernels()
    ask("watch_steps")
    if options.get("speculative_config") == RAGGED["speculative_config"]:
        outcome.replayed_lengths = ask("ration_drafts")
    if "audit" in extras:
        draft_errors.zero_()

    first, second = agreement.batches(llm.model_config.get_vocab_size())
    if "connector" in extras:  # It stores only prompts that one step computes, and finds only whole prompts.
        first = second = [first[3]]
    outcome.completions = vllm_engine.generate(llm, first)
    if "offload" in extras:  # These take every page on the GPU, several times over.
        vllm_engine.generate(llm, [[token] * 400 for token in range(2, 8)])
    elif "data-parallel" not in extras:  # What an idle data-parallel rank runs. The cached prefixes must survive it.
        ask("execute_dummy_batch")
    if ours:
        ask("watch_objects")
    outcome.completions += vllm_engine.generate(llm, second)
    if engine.checkpoint == "kimi-linear":
        outcome.completions += over_whole_pages(llm, *outcome.facts["page_sizes"])
    if "short chunks" in extras:  # They fill a step, and all are absorbed.
        ask("watch_memory")
        vllm_engine.generate(llm, [[token] * (agreement.STEP_TOKENS // 4) for token in range(2, 6)])
    if "sharers" in extras:
        for batch in agreement.sharers(llm.model_config.get_vocab_size()):
            outcome.sharers = vllm_engine.generate(llm, batch)
    if "kimi query" in extras:
        outcome.query_error = ask("kimi_query_error")
    outcome.steps = ask("steps")

    if "audit" in extras:
        outcome.draft_errors = draft_errors.tolist()
    if options.get("disable_log_stats") is False:
        outcome.accepted_drafts = drafts.accepted_shares(llm)
    if "crowds" in extras:
        outcome.alone, outcome.crowds = alone_and_in_crowds(llm)
    outcome.late_kernels = kernels() - outcome.early_kernels
    if "draft block" in extras:
        outcome.draft_errors = ask("attend_as_a_draft_block")
    if ON_GPU and ours and not options.get("enforce_eager"):
        ask("start_trace")
        vllm_engine.generate(llm, [[2, 3, 4]])
        outcome.trace = ask("stop_trace")


def over_whole_pages(llm, page_size):
    """A prompt, and then two that share a page with it. A hybrid model's page is as large as its recurrent state."""
    draw = functools.partial(random.Random(2).choices, range(2, llm.model_config.get_vocab_size()))
    page = draw(k=page_size)
    completions = vllm_engine.generate(llm, [page + draw(k=20)])
    return completions + vllm_engine.generate(llm, [page + draw(k=3), page + draw(k=150)])


def alone_and_in_crowds(llm):
    """The completions of four prompts alone, and in each of three crowds, which move the cuts of their prefills.

    In the last crowd, they come from the prefix cache.
    """
    rng, longest = random.Random(1), llm.model_config.max_model_len - 2 * agreement.NEW_TOKENS

    def prompt(length):
        return rng.choices(range(2, llm.model_config.get_vocab_size()), k=length)

    prompts = [prompt(length) for length in (longest, longest // 2, 60, 5)]
    alone, crowds = [vllm_engine.generate(llm, [tokens])[0] for tokens in prompts], []
    for others, cached in ((3, False), (24, False), (12, True)):
        if not cached:
            llm.reset_prefix_cache()
        crowd = prompts + [prompt(rng.randint(1, 300)) for _ in range(others)]
        rng.shuffle(crowd)
        completions = vllm_engine.generate(llm, crowd)
        crowds.append([completions[crowd.index(tokens)] for tokens in prompts])
    return alone, crowds


def audit_draft_blocks():
    """The tensor keeps the largest `draft_block_errors` of a drafter's layers. Graphs hold the audit too."""
    from ci.engines.vllm.probe import draft_block_errors
    from mla_vllm.backend.attention import Impl

    attend, worst = Impl.forward_mqa, torch.zeros(2, device="cuda" if ON_GPU else "cpu")

    def attend_and_audit(impl, q, kv_cache, metadata, layer):
        out, lse = attend(impl, q, kv_cache, metadata, layer)
        if layer.non_causal_multi_token_decode:
            worst.copy_(worst.maximum(draft_block_errors(out, q, layer, metadata)))
        return out, lse

    Impl.forward_mqa = attend_and_audit
    return worst


def start_second_rank(model):
    """It has more to do than the first, which then runs dummy batches until both are done."""
    from vllm.utils.network_utils import get_open_port

    def serve():
        os.environ.update(VLLM_DP_RANK="1", VLLM_DP_RANK_LOCAL="1")
        llm = vllm_engine.start(model, **IN_PROCESS)
        for requests in (5, 1):
            vllm_engine.generate(llm, [[2, 3, 4]] * requests)

    os.environ.update(VLLM_DP_SIZE="2", VLLM_DP_RANK="0", VLLM_DP_RANK_LOCAL="0")
    os.environ.update(VLLM_DP_MASTER_IP="127.0.0.1", VLLM_DP_MASTER_PORT=str(get_open_port()))
    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()


def allow_float32_beside_fp8():
    """The products that stand in on a CPU take it, and the answers can then be held to transformers' exactly."""
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    Fp8Config.get_supported_act_dtypes = classmethod(lambda cls: [torch.float32])


def overlook_other_engines():
    """vLLM sizes a cache from the GPU's free memory, which the engines beside it keep changing."""
    total = torch.cuda.mem_get_info()[1]
    torch.accelerator.get_memory_info = lambda device=None: (total - torch.cuda.memory_reserved(), total)
