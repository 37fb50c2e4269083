"""The real engine against transformers: in float32 on a CPU; in bfloat16, compiled and under graphs on a GPU."""

import re

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.models import agreement, checkpoints
from tests.vllm_plugin import drafts, engines, info, models
from tests.vllm_plugin.engines import ENGINES

pytestmark = pytest.mark.slow

if ON_GPU:
    UNAVAILABLE = {"data-parallel": "its second rank is a fork, which CUDA does not survive"}
    if torch.cuda.get_device_capability() != (9, 0):
        by_default = ["sharing", "fp8-linear-extend", "block-fp8-extend"]
        UNAVAILABLE |= dict.fromkeys(by_default, "only on Hopper does the core prefill by default")
else:
    UNAVAILABLE = {
        "ragged-mtp": "vLLM trims drafts only under CUDA graphs",
        "invariant-fp8-mtp": "vLLM's own ops are batch-invariant only on a GPU",
        "sharing": "here a shorter prefix repays sharing, and the plain engine has that",
        "offload": "vLLM offloads only from a GPU",
        "fp8-mtp": "only on Hopper could a default choose the FP8 query",
    }
    UNAVAILABLE |= dict.fromkeys(["kimi", "kimi-k3", "dspark", "dspark-fp8"], "vLLM's Kimi layers need CUDA")
    UNAVAILABLE |= dict.fromkeys(["fp8-linear", "fp8-linear-extend"], "vLLM's FP8 linear layers need CUDA")
    UNAVAILABLE |= dict.fromkeys(["block-fp8", "block-fp8-extend"], "here the data-parallel engine has these weights")


def each(*names):
    skips = {name: pytest.mark.skip(reason) for name, reason in UNAVAILABLE.items()}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=skips.get(name, ())) for name in names])


@pytest.fixture(scope="module")
def outcome(selected, start, checkpoint):
    """Starts the engines of all selected tests side by side. A name that is a checkpoint's means vLLM's own backend."""

    def submit(name):
        engine = ENGINES.get(name) or engines.stock(name)
        return start(name, vllm_engine.run, engines.run, engine, checkpoint(engine.checkpoint))

    names = [name for name in selected if name not in UNAVAILABLE]
    for name in names + [ENGINES[name].checkpoint for name in names if ON_GPU and name in ENGINES]:
        submit(name)
    return lambda name: submit(name)()


@each(*ENGINES)
def test_answers_agree_with_transformers(name, outcome, checkpoint):
    engine, completions = ENGINES[name], outcome(name).completions
    reference = agreement.load_reference(checkpoint(engine.checkpoint))
    ours = agreement.compare(reference, completions)
    print(f"{name}: {ours}")
    if ON_GPU:
        stock = agreement.compare(reference, outcome(engine.checkpoint).completions)
        print(f"{name}, stock {outcome(engine.checkpoint).facts['backends']}: {stock}")
        assert "MLA_CORE" not in outcome(engine.checkpoint).facts["backends"]
        assert stock.gap < 0.3, "the stock backend is no yardstick for this checkpoint"
        assert ours.gap <= 1.5 * stock.gap
    elif engine.checkpoint in models.UNSCALED:
        rounded = with_fp8_keys(agreement.load_reference(checkpoint(models.UNSCALED[engine.checkpoint])))
        assert ours.gap <= 1.5 * agreement.compare(reference, agreement.replay(rounded, completions)).gap
    else:
        assert ours.equal_tokens == ours.tokens
        assert ours.worst_gap < 1e-4


def with_fp8_keys(model):
    def round_output(module, inputs, output):
        return output.to(torch.float8_e4m3fn).float()

    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(round_output)
    return model


BLOCK_FP8 = {"up_projections": {torch.float8_e4m3fn}, "experts": [torch.float8_e4m3fn] * 2}
FACTS = {
    "plain": {"page_sizes": {64}, "layers": {"FusedAttention"}},
    "sharing": {"graphs": "FULL_AND_PIECEWISE", "prefix_caching": True},
    "segmented-mtp": {"page_sizes": {16}, "layers": {"FusedAttention"}, "compilation": "VLLM_COMPILE"},
    "ragged-mtp": {"graphs": "FULL_AND_PIECEWISE", "prefill_backends": {"MLA_CORE"}},
    "shuffled-fp8": {"page_sizes": {32}, "fp8_query": {False}},
    "fp8-query": {"fp8_query": {True}, "prefill_backends": {"FLASH_ATTN" if ON_GPU else "MLA_CORE"}},
    "huge-pages-unfused": {"page_sizes": {10000}, "layers": {"MLAAttention"}, "heads": {12}},
    "connector": {"layers": {"FusedAttention"}, "experts": [torch.bfloat16 if ON_GPU else torch.float32] * 2},
    "offload": {"layers": {"FusedAttention"}},
    "micro-batches": {"heads": {6}},
    "data-parallel": BLOCK_FP8 | {"heads": {12}},
    "context-parallel": {"heads": {8}, "layers": {"FusedAttention"}},
    "context-parallel-fp8": {"heads": {8}, "fp8_query": {True}, "prefill_backends": {"MLA_CORE"}},
    "invariant": {"layers": {"FusedAttention"}},
    "invariant-fp8-mtp": {"graphs": "FULL_AND_PIECEWISE", "fp8_query": {False}},
    "dspark": {"graphs": "FULL_AND_PIECEWISE", "layers": {"FusedAttention", "K3DSparkAttention"}},
    "dspark-fp8": {"layers": {"FusedAttention", "K3DSparkAttention"}, "fp8_query": {False}},
    "fp8-mtp": {"fp8_query": {False}},
    "narrow-weights": {"up_projections": {torch.int8, torch.float8_e4m3fn}},
    "narrow-weights-extend": {"up_projections": {torch.int8, torch.float8_e4m3fn}, "prefill_backends": {"MLA_CORE"}},
    "fp8-linear": {"up_projections": {torch.float8_e4m3fn}, "prefill_backends": {"FLASH_ATTN"}},
    "fp8-linear-extend": {"up_projections": {torch.float8_e4m3fn}},
    "block-fp8": BLOCK_FP8 | {"prefill_backends": {"FLASH_ATTN"}},
    "block-fp8-extend": BLOCK_FP8,
    "kimi-k3": {"layers": {"MultiHeadLatentAttention"}, "output_gates": {True}},
    "kimi": {"layers": {"MultiHeadLatentAttention"}, "heads": {6}, "prefill_backends": {"MLA_CORE"}},
}


@each(*ENGINES)
def test_settings_take_effect(name, outcome):
    facts, expected = outcome(name).facts, FACTS[name] | {"backends": {"MLA_CORE"}}
    if ON_GPU and name == "plain":
        expected |= {"graphs": "FULL_AND_PIECEWISE", "compilation": "VLLM_COMPILE"}
        expected |= {"async_scheduling": True, "lazy_cache": True}
    assert {key: facts[key] for key in expected} == expected
    if ENGINES[name].checkpoint in models.UNSCALED:
        assert list(facts["key_scales"]) == [pytest.approx(0.03 * checkpoints.KEY_SIZE, rel=0.01)]
        assert list(facts["q_scales"]) == [pytest.approx(0.05 / checkpoints.KEY_SIZE, rel=0.01)]


@each(*ENGINES)
def test_info_foretells_what_the_engine_does(name, outcome):
    engine, got = ENGINES[name], outcome(name)
    drafter = {"speculative_config": engines.DSPARK} if "dspark" in engine.extras else {}
    options = models.OPTIONS.get(engine.checkpoint, {}) | engine.options | drafter
    info.assert_agrees("vLLM", got.model, options, engine.variables, got.log, got.facts["token_bytes"])


@each(
    "plain", "segmented-mtp", "shuffled-fp8", "fp8-query", "context-parallel", "data-parallel", "invariant", "offload"
)
def test_shared_prefixes_come_from_the_cache(name, outcome):
    """Under offload other prompts have filled the GPU's cache in between, so they come from the host."""
    assert [completion.cached_tokens >= 96 for completion in outcome(name).completions] == [False] * 4 + [True] * 2


@each(
    *(name + end for name in ("narrow-weights", "fp8-linear", "block-fp8") for end in ("", "-extend")), "data-parallel"
)
def test_quantised_weights_expand_a_cached_prefix(name, outcome):
    """The last prompt adds too many tokens to be absorbed."""
    last = outcome(name).completions[-1]
    assert last.cached_tokens >= 96
    assert len(last.prompt) - last.cached_tokens > 128
    assert outcome(name).steps["prefill over a prefix"] > 0
    assert (outcome(name).steps["our prefill"] > 0) == name.endswith("-extend")


@each("sharing" if ON_GPU else "plain")
def test_by_default_a_shared_prefix_is_expanded_once_and_read_once(name, outcome, checkpoint):
    steps, reference = outcome(name).steps, agreement.load_reference(checkpoint(ENGINES[name].checkpoint))
    ours = agreement.compare(reference, outcome(name).sharers[:4])
    print(f"{name}: {ours}, in {steps}")
    assert steps["our prefill"] == steps["with prefill"]
    assert steps["shared extend"] > 0
    assert steps["shared decode"] >= agreement.NEW_TOKENS / 2
    if ON_GPU:
        assert ours.gap <= 1.5 * agreement.compare(reference, outcome("long").sharers[:4]).gap
    else:
        assert ours.worst_gap < 1e-4


@each("kimi", "kimi-k3")
def test_a_hybrid_model_finds_its_prefix_in_the_cache(name, outcome):
    (page_size,) = outcome(name).facts["page_sizes"]
    assert [completion.cached_tokens for completion in outcome(name).completions[-3:]] == [0, page_size, page_size]


@each("dspark-fp8")
def test_kimis_layer_keeps_a_16_bit_query_over_an_fp8_cache(name, outcome):
    assert outcome(name).query_error < 0.004


@each("context-parallel")
def test_the_gathered_queries_of_short_chunks_are_reserved(name, outcome):
    """While vLLM merges the ranks, the query, the result and a copy of the result exist at once."""
    steps = outcome(name).steps
    assert steps["query bytes"] >= agreement.STEP_TOKENS * 16 * 576 * 2
    assert steps["reserved bytes"] >= steps["query bytes"] + 2 * steps["result bytes"]


@each("plain", "shuffled-fp8", "fp8-query", "huge-pages-unfused", "kimi")
def test_a_layer_makes_its_cache_and_rotary_once(name, outcome):
    assert outcome(name).steps["objects"] == 0


@each("connector")
def test_pages_make_the_round_trip_through_a_connector(name, outcome):
    stored, loaded = outcome(name).completions
    assert (stored.cached_tokens, loaded.cached_tokens) == (0, 128)


@each("segmented-mtp", "context-parallel", "context-parallel-fp8", "invariant-fp8-mtp")
def test_drafts_are_accepted_at_every_depth(name, outcome):
    drafts.assert_accepted_at_every_depth(name, outcome(name).accepted_drafts)


@each("ragged-mtp")
def test_full_graphs_replay_ragged_batches(name, outcome):
    drafts.assert_some_replay_is_ragged(outcome(name).replayed_lengths)


@each("plain", "dspark")
def test_a_non_causal_draft_block_sees_all_its_keys(name, outcome):
    from_full, from_causal = outcome(name).draft_errors
    print(f"{name}: {from_full:.2g} from full attention, {from_causal:.2g} from causal")
    assert from_full < (0.01 if ON_GPU else 1e-5)
    assert from_causal > 0.1


@each("micro-batches")
def test_steps_are_split_into_micro_batches(name, outcome):
    assert outcome(name).steps["second micro-batch"] >= agreement.NEW_TOKENS


@each("data-parallel")
def test_an_idle_rank_keeps_step_with_a_busy_one(name, outcome):
    assert outcome(name).steps["dummy"] >= agreement.NEW_TOKENS / 2


@each("plain", "context-parallel", "invariant")
def test_long_prompts_are_decoded_only_under_batch_invariance(name, outcome):
    assert (outcome(name).steps["with prefill"] == 0) == (name == "invariant")


@pytest.mark.gpu
@each("invariant", "invariant-fp8-mtp", "plain")
def test_a_crowd_changes_the_bits_only_without_batch_invariance(name, outcome):
    alone, crowds = outcome(name).alone, outcome(name).crowds
    same = [[one.logprobs == other.logprobs for one, other in zip(alone, crowd, strict=True)] for crowd in crowds]
    print(f"{name}: {same}")
    assert all(map(all, same)) == name.startswith("invariant")
    assert [crowd[0].cached_tokens > 0 for crowd in crowds] == [False, False, True]


@each(*[name for name, engine in ENGINES.items() if "MLA_KERNELS" not in engine.variables])
def test_no_kernel_is_compiled_after_start_up(name, outcome):
    """The interpreter compiles nothing, but shows where a GPU would."""
    assert {"plan_balanced", "plan_sharing", "plan_invariant"} & outcome(name).early_kernels.keys()
    assert outcome(name).late_kernels == {}


@pytest.mark.hopper
@each("plain", "segmented-mtp", "fp8-query", "huge-pages-unfused", "invariant", "dspark", "kimi", "kimi-k3")
def test_graphs_replay_the_hopper_kernel(name, outcome):
    launches = {kernel: count for kernel, (count, _) in outcome(name).trace.items()}
    print(f"{name}: { ({kernel[:48]: count for kernel, count in launches.items()}) }")
    assert launches["hopper_decode"] >= launches["cudaGraphLaunch"] / 2 > 0
    assert not [kernel for kernel in launches if "flash" in kernel.lower() and not re.search("(?i)kda|dflash", kernel)]


@each("deepseek")
def test_without_the_flag_nothing_of_ours_is_loaded(name, outcome):
    facts = outcome(name).facts
    assert facts["modules"] == set()
    assert facts["layers"] == {"MLAAttention"}
