"""The sparse engines under test and what is done with each."""

import contextlib
import functools

from ci.engines.vllm import audit, disguise
from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.engines.vllm.probe import Probe
from ci.models import checkpoints, sparse_weights
from tests.vllm_plugin import drafts, models
from tests.vllm_plugin.engines import (
    CROWDS,
    INVARIANT,
    LAZY_CACHE,
    LONG,
    OUR_PREFILL,
    REFERENCE,
    TWO_RANKS,
    Engine,
    Outcome,
    alone_and_in_crowds,
    overlook_other_engines,
)
from tests.vllm_plugin.models import MTP

CHECKPOINTS = {
    "v3.2": checkpoints.sparse,
    "v3.2-mtp": lambda path: checkpoints.sparse(path, mtp=True),
    "glm-5": lambda path: checkpoints.sparse(path, glm=True, heads=8),
    "v3.2-12-heads": lambda path: checkpoints.sparse(path, heads=12),
    "v3.2-experts": functools.partial(checkpoints.sparse, mtp=True, experts=True),
    "glm-5-experts": functools.partial(checkpoints.sparse, glm=True, heads=8, mtp=True, experts=True),
    "v3.2-fp8-blocks": lambda path: models.rounded_to_blocks(CHECKPOINTS["v3.2-experts"], path),
}

# The layers' pages take turns in memory, the indexers' too, so a layer's rows are far from its slots.
PADDED = {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}
DRAFTS = {"speculative_config": MTP, "disable_log_stats": False}
# Only on a GPU can vLLM's own prefill, which takes the prompts within the top-k, read padded pages.
if not ON_GPU:
    DRAFTS |= {"attention_config": {"sparse_mla_force_mqa": True}}
RAGGED_AND_SHARED = MTP | {"enable_adaptive_verification": True, "index_share_for_mtp_iteration": True}
SHARED_PREFILLS = {"tensor_parallel_size": 2, "attention_config": {"sparse_mla_shard_q_min_tokens": 64}}
SPARSE_NAME = {"attention_backend": "MLA_CORE_SPARSE"}  # The others are given MLA_CORE.
FP8 = {"kv_cache_dtype": "fp8"}
AS_SERVED = LAZY_CACHE | {"kernel_config": {}}  # vLLM measures memory, and compiles its own kernels beforehand.
RANKS_ON_ONE_GPU = TWO_RANKS | {"worker_cls": "ci.engines.vllm.worker.FrugalSharingWorker", "enforce_eager": True}
AUDITS = ("our indexer", *CROWDS)

ENGINES = {
    "padded-mtp": Engine("v3.2-mtp", DRAFTS, REFERENCE | PADDED),
    "glm-packed": Engine("glm-5", {"kv_cache_dtype": "fp8_ds_mla"}, PADDED),
    "two-ranks": Engine("glm-5", SHARED_PREFILLS | SPARSE_NAME, REFERENCE),
    "dense-drafter": Engine("v3.2-mtp", DRAFTS, REFERENCE | {"MLA_PAGE_SIZE": "128"}, ("dense drafter",)),
    "ragged-mtp": Engine("v3.2-mtp", DRAFTS | {"speculative_config": RAGGED_AND_SHARED}),
    "12-heads": Engine("v3.2-12-heads", LAZY_CACHE | OUR_PREFILL, {"MLA_PAGE_SIZE": "128"}),
    "our-indexer": Engine("glm-5-experts", DRAFTS, (INVARIANT if ON_GPU else REFERENCE) | PADDED, AUDITS),
    "our-indexer-fp8": Engine("v3.2", FP8, INVARIANT, AUDITS),
    "fp8": Engine("v3.2", FP8 | SPARSE_NAME),
    "fp8_e4m3": Engine("v3.2", {"kv_cache_dtype": "fp8_e4m3"}),
    "fp8-query": Engine("v3.2", {"kv_cache_dtype": "fp8_e4m3"}, {"MLA_FP8_QUERY": "on"}),
}
OLDER_GPUS = {
    "sm80-glm": Engine("glm-5-experts", DRAFTS | AS_SERVED, PADDED, ("libraries",), poses_as=80),
    "sm80-fp8-blocks": Engine("v3.2-fp8-blocks", DRAFTS | FP8, poses_as=80),
    "sm86-v3.2": Engine("v3.2-experts", {"kv_cache_dtype": "fp8_e4m3"} | SPARSE_NAME, poses_as=86),
    "sm86-invariant": Engine("glm-5-experts", LONG, INVARIANT, CROWDS, poses_as=86),
    "sm89-glm": Engine("glm-5-experts", DRAFTS | FP8 | {"speculative_config": RAGGED_AND_SHARED}, poses_as=89),
    "sm89-fp8-blocks": Engine("v3.2-fp8-blocks", DRAFTS, poses_as=89),
}
ENGINES |= OLDER_GPUS | {"sm80-two-ranks": Engine("glm-5-experts", RANKS_ON_ONE_GPU, poses_as=80)}


def stock(engine):
    """The same checkpoint and --kv-cache-dtype, without the flag. FlashMLA has only one FP8 format."""
    cache_dtype = engine.options.get("kv_cache_dtype", "auto").removesuffix("_e4m3")
    options = {"attention_backend": None, "enforce_eager": True, "kv_cache_dtype": cache_dtype}
    return Engine(engine.checkpoint, options, {"VLLM_USE_DEEP_GEMM": "0"})  # For weights: each shape would compile.


def runner(engine):
    if engine.poses_as is None:
        return vllm_engine.RUNNER
    pose = functools.partial(disguise.pose_as, engine.poses_as, libraries="libraries" in engine.extras)
    return vllm_engine.RUNNER._replace(prepare=pose)


class SparseProbe(Probe):
    def note_heads(self):
        """From now on, the head count of each query that reaches the core outside a graph."""
        import mla_core

        attend, self.heads_met = mla_core.sparse_attention, set()

        def note_and_attend(*args, out, **options):
            self.heads_met.add(out.shape[1])
            return attend(*args, out=out, **options)

        mla_core.sparse_attention = note_and_attend

    def audit_index_query(self):
        """The planted weights hide the indexer's rope. So the next query is held to that of vLLM's own kernel."""
        from vllm.models.deepseek_v32 import attention

        import mla_core

        ours, select, expected = attention.fused_q, mla_core.select_keys, []

        def note(positions, q_pe, table, q, index_table, ql_nope, q_scale, weights, *scales, **options):
            last = positions[-2:], q_pe[-2:], table, q[-2:], index_table, ql_nope[-2:], q_scale, weights[-2:]
            expected.extend(ours.__wrapped__(*last, *scales, **options)[:2])
            return ours(positions, q_pe, table, q, index_table, ql_nope, q_scale, weights, *scales, **options)

        def compare(q, weights, *args, **options):
            got, want = (q.float()[-2:, 1:] * w[-2:, 1:, None] for q, w in ((q, weights), expected))
            self.query_error = float((got - want).norm() / want.norm())
            attention.fused_q, mla_core.select_keys = ours, select
            return select(q, weights, *args, **options)

        attention.fused_q, mla_core.select_keys = note, compare
        self.query_error = None

    def index_query_error(self):
        return self.query_error

    def describe(self):
        from vllm.platforms import current_platform

        layers, capability = self._layers(), current_platform.get_device_capability()
        return super().describe() | {
            "padded": {not layer.kv_cache.is_contiguous() for layer in layers},
            "indexers": sum(layer.indexer is not None for layer in layers),
            "block_size": self.vllm_config.cache_config.block_size,
            "heads_met": self.heads_met,
            "capability": capability and capability.to_int(),
        }


def start(model, **options):
    if not ON_GPU:
        from ci import interpreter  # Triton must be imported after the engine's variables are set.

        interpreter.enlarge_tiles()
    vllm_engine.load_classes("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel")
    return vllm_engine.start(model, **options)


def pose_as_an_a100():
    """Off CUDA, vLLM has other classes for these models. The CUDA ones' own kernels run in the interpreter."""
    from vllm import ModelRegistry
    from vllm.models.deepseek_v32.nvidia import model, mtp
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    type(current_platform).get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(8, 0))
    for name in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"):
        ModelRegistry.register_model(name, model.DeepseekV32ForCausalLM)
    ModelRegistry.register_model("DeepseekV32MTPModel", mtp.DeepseekV32MTP)


def run(engine, model, folder):
    is_ours = engine.options.get("attention_backend", "MLA_CORE") is not None
    with audit.recording() if engine.poses_as or not is_ours else contextlib.nullcontext({}) as launched:
        llm, outcome = exercise(engine, model, folder)
    outcome.launched = launched
    print(outcome, flush=True)  # Into the log, for whoever has to explain a failure.
    if ON_GPU and is_ours:
        llm.collective_rpc("start_trace")
        vllm_engine.generate(llm, [[8, 9, 10]])
        outcome.trace = llm.collective_rpc("stop_trace")[0]
    return outcome


def exercise(engine, model, folder):
    if "kv_cache_memory_bytes" in engine.options:
        overlook_other_engines()
    options = ({"worker_cls": "ci.engines.vllm.worker.FrugalWorker"} if engine.poses_as else {}) | engine.options
    if engine.checkpoint.endswith("fp8-blocks"):
        model = models.as_block_fp8(model, folder / "fp8")
    if "our indexer" in engine.extras and not ON_GPU:
        pose_as_an_a100()
    if "dense drafter" in engine.extras:
        vllm_engine.load_classes("EagleDeepSeekMTPModel")
        drafter = models.dense_drafter(model, folder / "drafter")
        options["speculative_config"] = MTP | {"method": "eagle", "model": str(drafter)}
    llm = start(model, worker_extension_cls=f"{__name__}.SparseProbe", **options)

    def ask(method):
        return llm.collective_rpc(method)[0]

    ask("note_heads")
    lengths = ask("ration_drafts") if engine.options.get("speculative_config") == RAGGED_AND_SHARED else []
    compiled = ask("compiled_kernels")
    batches = sparse_weights.batches(llm.model_config.get_vocab_size())
    completions = [completion for batch in batches for completion in vllm_engine.generate(llm, batch)]
    outcome = Outcome(ask("describe"), completions, early_kernels=compiled, replayed_lengths=lengths)
    outcome.model, outcome.log = model, folder / "log"
    if "our indexer" in engine.extras:
        ask("audit_index_query")
        llm.reset_prefix_cache()
        vllm_engine.generate(llm, [batches[0][2]])
        outcome.query_error = ask("index_query_error")
    if "speculative_config" in engine.options:
        outcome.accepted_drafts = drafts.accepted_shares(llm)
    if "crowds" in engine.extras:
        outcome.alone, outcome.crowds = alone_and_in_crowds(llm)
    outcome.late_kernels = ask("compiled_kernels") - compiled
    return llm, outcome
