"""The real engine against transformers: in float32 on a CPU; in bfloat16 and under graphs on a GPU."""

import functools
import importlib.util
import math
import os

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines import processes
from ci.engines.sglang import engine as sglang_engine
from ci.engines.sglang.engine import ON_GPU
from ci.engines.sglang.stand_ins import ONE_GPU
from ci.models import agreement
from tests.sglang_plugin import engines, families, models, serving
from tests.sglang_plugin.engines import ENGINES
from tests.vllm_plugin import info
from tests.vllm_plugin.test_engines import with_fp8_keys

pytestmark = pytest.mark.slow

# Whatever it is told, SGLang runs the first two in bfloat16, and the last one's output layer.
IN_BFLOAT16 = ("mistral-small-4", "mistral-large-3", "bailing-v3")
UNAVAILABLE = dict(serving.UNAVAILABLE)
if not ON_GPU:
    UNAVAILABLE["sharing"] = "here a shorter prefix repays sharing, and the plain engine has that"
    UNAVAILABLE["host-cache"] = "SGLang's transfers to the host need CUDA"
    UNAVAILABLE["fp8-weights"] = "SGLang's FP8 matrix products and its offloading need CUDA"
    UNAVAILABLE["kimi-no-overlap"] = "a CPU never overlaps, so this is the engine called kimi"
if ONE_GPU:
    UNAVAILABLE["two-stages"] = "Gloo, which joins ranks that share a GPU, sends no tensor from one"
if importlib.util.find_spec("timm") is None:
    UNAVAILABLE["deepseek-vl2"] = "SGLang builds its vision tower with timm"


def each(*names):
    marks = {name: [pytest.mark.skip(UNAVAILABLE[name])] if name in UNAVAILABLE else [] for name in names}
    for name in marks.keys() & engines.MORE_ENGINES.keys():
        marks[name].append(pytest.mark.skipif("not config.getoption('all_engines')", reason="needs --all-engines"))
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in names])


def unscaled(name):
    """The checkpoint of the same model that transformers can run."""
    own = ENGINES[name].reference or ENGINES[name].checkpoint
    return "deepseek" if own in ("scales", *models.BYTES) else own.removesuffix("-k3").removesuffix("-k25")


def yardstick(name):
    """The checkpoint on which the stock backend shows what rounding costs. SGLang cannot load these two references."""
    return "small" if name.startswith(("mistral", "longcat")) else unscaled(name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: tmp_path_factory.mktemp(f"engine-{name}-"))


@pytest.fixture(scope="module")
def outcome(request, checkpoint, folder):
    """A GPU runs the engines of all selected tests side by side. "stock-CHECKPOINT" is SGLang's triton backend."""

    @functools.cache
    def job(name):
        engine = ENGINES.get(name) or engines.stock(name.removeprefix("stock-"))
        run = functools.partial(
            engines.run, engines.with_paths(engine, checkpoint), checkpoint(engine.checkpoint), folder(name)
        )
        return threads.submit(sglang_engine.run, run, log=folder(name) / "log", variables=engine.variables)

    with processes.side_by_side(len(os.sched_getaffinity(0)) if ON_GPU else 1) as threads:
        for name in serving.selected(request):
            wanted = name not in engines.MORE_ENGINES or request.config.getoption("all_engines")
            if ON_GPU and name in ENGINES and name not in UNAVAILABLE and wanted:
                job(name), job(f"stock-{yardstick(name)}")
        yield lambda name: job(name).result()


@each(*ENGINES)
def test_answers_agree_with_transformers(name, outcome, checkpoint):
    """The bound is 1.5 times what rounding alone costs: in the stock backend, and in transformers with 8 bits."""
    completions, options = outcome(name).completions, ENGINES[name].options
    load = functools.partial(agreement.load_reference, checkpoint(unscaled(name)))
    weight_dtype = models.BYTES.get(ENGINES[name].checkpoint)
    reference = models.with_rounding(load(), weight_dtype) if weight_dtype else load()
    ours = agreement.compare(reference, completions)
    print(f"{name}: {ours}")
    rounding = []
    if ON_GPU:
        stock = yardstick(name)
        rounding.append(
            agreement.compare(agreement.load_reference(checkpoint(stock)), outcome(f"stock-{stock}").completions)
        )
    if (
        weight_dtype
    ):  # SGLang's kernels round these matrices' inputs too. On a CPU, the 16-bit model is all that rounds.
        rounded = models.with_rounding(load(), weight_dtype, inputs=ON_GPU)
        rounded = rounded if ON_GPU else rounded.bfloat16()
        rounding.append(agreement.compare(reference, agreement.replay(rounded, completions)))
    if name in IN_BFLOAT16 and not ON_GPU:
        rounding.append(agreement.compare(reference, agreement.replay(families.in_bfloat16(load()), completions)))
    if "kv_cache_dtype" in options:
        rounding.append(agreement.compare(reference, agreement.replay(with_fp8_keys(load()), completions)))
    if rounding:
        print(f"{name}, rounding alone: {'; '.join(map(str, rounding))}")
        allowed = 1.5 * math.hypot(*(part.gap for part in rounding))
        assert allowed < 0.2, "that is no yardstick for this checkpoint"
        assert ours.gap <= allowed
    else:
        assert ours.equal_tokens == ours.tokens
        assert ours.worst_gap < 1e-4


@each("plain")
def test_mixed_batches_choose_the_tokens_of_transformers(name, outcome, checkpoint):
    reference = agreement.load_reference(checkpoint("deepseek"))
    result = agreement.compare(reference, agreement.replay(reference, outcome(name).mixed))
    assert result.tokens == 4 * agreement.NEW_TOKENS
    assert result.equal_tokens >= result.tokens * (0.9 if ON_GPU else 1)  # bfloat16 turns some near-ties.


@each("sharing" if ON_GPU else "plain")
def test_by_default_a_shared_prefix_is_expanded_once_and_read_once(name, outcome, checkpoint):
    """On a CPU the references decode, which make no plan."""
    reference = agreement.load_reference(checkpoint(ENGINES[name].checkpoint))
    ours = agreement.compare(reference, outcome(name).sharers[1:5])
    print(f"{name}: {ours}")
    assert {"shared extend", *["shared decode"] * ON_GPU} <= outcome(name).events
    if ON_GPU:
        assert ours.gap <= 1.5 * agreement.compare(reference, outcome("stock-long").sharers[1:5]).gap
    else:
        assert ours.worst_gap < 1e-4


ALL_PATHS = {"absorbed decode", "absorbed extend", "expanded prefill", "expanded extend"}
TREE_PATHS = {"shared trunk", "tree mask", *ALL_PATHS}
SHARD_PATHS = {"shard", *ALL_PATHS - {"expanded extend"}}
EVENTS = {
    "plain": {"plain pages of 64", "mode MIXED", *ALL_PATHS},
    "sharing": ALL_PATHS,
    "segmented-mtp": {
        "segmented pages of 16",
        "rows refused",
        "plan TARGET_VERIFY",
        "plan DRAFT_EXTEND_V2",
        *ALL_PATHS,
    },
    "plain-tree": {"plain pages of 1", *TREE_PATHS},
    "shuffled-tree": {"shuffled pages of 16", "moved keys", *TREE_PATHS},
    "idle-rank-tree": {"segmented pages of 2", "moved keys", "mode IDLE", *TREE_PATHS},
    "deterministic": {"invariant plan", "absorbed decode", "absorbed prefill", "absorbed extend"},
    "disaggregated": {"sent pages", *ALL_PATHS},
    "shuffled-fp8": {"shuffled pages of 32", "scaled FP8 cache", "16-bit query", *["offloaded"] * ON_GPU, *ALL_PATHS},
    "fp8-weights": {"kv_b_proj in torch.float8_e4m3fn", "offloaded", *ALL_PATHS},
    "int8-weights": {"kv_b_proj in torch.int8", *ALL_PATHS},
    "fp8-query": {"plain pages of 1", "FP8 cache", "FP8 query", *ALL_PATHS},
    "other-prefill": {"absorbed decode"},
    **dict.fromkeys(("host-cache", "lmcache"), ALL_PATHS),
    "kimi": {"segmented pages of 64", "6 heads", "rows refused", *ALL_PATHS},
    "kimi-no-overlap": {"plain pages of 64", *ALL_PATHS},
    "kimi-no-buffer": {"plain pages of 1", *ALL_PATHS},
    "kimi-k3": {"plain pages of 64", "6 heads", *ALL_PATHS},
    "kimi-k25": {"shuffled pages of 64", "16 heads", *ALL_PATHS},
    "two-ranks": {f"segmented pages of {engines.SMALL_PAGE}", "6 heads", "padded expansion", *ALL_PATHS},
    "idle-rank-mtp": {"16 heads", "mode IDLE", "plan TARGET_VERIFY", *ALL_PATHS},
    "two-stages": {"shuffled pages of 64", "20 heads", *ALL_PATHS},
    **{name: {"scaled queries", *ALL_PATHS} for name in ("mistral-small-4", "mistral-large-3")},
    **dict.fromkeys(("longcat", "kimi-vl", "deepseek-vl2", "bailing", "bailing-v3"), ALL_PATHS),
    **{name: {"absorbed prefill", "absorbed extend", "absorbed decode"} for name in ("minicpm3", "sarvam")},
    "eagle3": {"segmented pages of 64", "plan TARGET_VERIFY", "plan DRAFT_EXTEND_V2", *ALL_PATHS},
    "eagle3-llama": {"segmented pages of 64", "tree mask"},
    "glm-mtp": {"shuffled pages of 64", "plan DRAFT_EXTEND_V2", *ALL_PATHS},
    "draft-layers": {"plan TARGET_VERIFY", "plan DRAFT_EXTEND_V2", *ALL_PATHS},
    "adaptive": {"verify 4", "verify 1", *ALL_PATHS},
    "lora": {"expanded prefill with adapters", "absorbed extend with adapters", *ALL_PATHS},
    "dcp": {"segmented pages of 16", *SHARD_PATHS},
    "dcp-mtp": {"plain pages of 1", "plan TARGET_VERIFY", "plan DRAFT_EXTEND_V2", *SHARD_PATHS},
    "dcp-fp8": {"scaled FP8 cache", *SHARD_PATHS},
    "two-batches": {"split EXTEND", "split DECODE", *ALL_PATHS},
    "compiled": {"compiled decode", *ALL_PATHS},
}
DRAFTING = {"Decode", "EAGLEDraft", "EAGLEDraftExtend"}
REPLAYS = {
    "plain": {"Prefill", "Decode"},
    "deterministic": {"Prefill", "Decode"},
    "segmented-mtp": {"Prefill", *DRAFTING},
    "fp8-weights": {"Prefill", "Decode"},
    **dict.fromkeys(("plain-tree", "shuffled-tree", "adaptive", "eagle3-llama"), DRAFTING),
    **{name: {"Prefill", *DRAFTING} for name in ("eagle3", "glm-mtp")},
    **{name: {"Decode"} for name in ("shuffled-fp8", "fp8-query", "other-prefill", "host-cache", "kimi", "longcat")},
    **{name: {"Prefill", "Decode"} for name in ("mistral-small-4", "mistral-large-3", "minicpm3", "sarvam", "lora")},
    **{name: {"Prefill", "Decode"} for name in ("kimi-vl", "deepseek-vl2", "compiled", "lmcache")},
}


@each(*ENGINES)
def test_settings_take_effect_and_every_path_is_met(name, outcome):
    assert EVENTS[name] - outcome(name).events == set()
    assert "misaligned keys" not in outcome(name).events


@each(*ENGINES)
def test_info_foretells_what_the_engine_does(name, outcome, checkpoint, folder):
    outcome(name)
    engine = ENGINES[name]
    options = engine.options | ({"dtype": "bfloat16"} if name.startswith("mistral") else {})
    info.assert_agrees("SGLang", checkpoint(engine.checkpoint), options, engine.variables, folder(name) / "log")


PROJECTED = ("plain", "segmented-mtp", "plain-tree", "shuffled-fp8", "fp8-query", "kimi", "mistral-small-4")
DEQUANTISED = ("fp8-weights",)  # SGLang holds the halves of a block-scaled kv_b_proj in bfloat16.
LEFT_TO_SGLANG = ("deterministic", "lora", "dcp", "minicpm3")


@each(*PROJECTED, *DEQUANTISED, *LEFT_TO_SGLANG)
def test_the_core_takes_only_plain_up_projections(name, outcome):
    is_measured = not ON_GPU or torch.cuda.get_device_capability() == (9, 0)
    assert ("projected" in outcome(name).events) == (name not in LEFT_TO_SGLANG and is_measured)


@pytest.mark.gpu
@each(*REPLAYS)
def test_every_phase_replays_a_graph_under_the_overlap_scheduler(name, outcome):
    expected = {f"replay {phase}CudaGraphRunner" for phase in REPLAYS[name]}
    assert (expected | {"overlap scheduler"}) - outcome(name).events == set()


@pytest.mark.gpu
@each("bailing", "bailing-v3", "draft-layers")
def test_a_hybrid_without_the_overlap_scheduler_replays_its_decodes(name, outcome):
    drafts = ["replay of all draft layers"] * (name == "draft-layers")
    assert {"replay DecodeCudaGraphRunner", *drafts} - outcome(name).events == set()


@each("plain", "segmented-mtp", "shuffled-fp8", "fp8-query", "host-cache", "two-ranks", "idle-rank-mtp", "two-stages")
def test_shared_prefixes_come_from_the_cache(name, outcome):
    assert [completion.cached_tokens >= 96 for completion in outcome(name).completions] == [False] * 4 + [True] * 2


@each("mistral-small-4", "minicpm3", "eagle3", *(name for name in engines.MORE_ENGINES if not ENGINES[name].brief))
def test_other_families_and_features_keep_the_radix_cache(name, outcome):
    hits = [completion.cached_tokens >= 96 for completion in outcome(name).completions[:6]]
    assert not any(hits[:4])
    assert (any if name == "draft-layers" else all)(hits[4:])  # A hybrid's hit also needs a state that was saved.


@each("mistral-small-4", "mistral-large-3")
def test_a_model_without_the_query_scaling_would_not_pass(name, outcome, checkpoint):
    """The last prompt's first token comes from the expanded path, and the others from the absorbed one."""
    reference = agreement.load_reference(checkpoint(unscaled(name)))
    right = agreement.compare(reference, outcome(name).completions[-1:])
    reference.config.rope_parameters["llama_4_scaling_beta"] = 0.0
    wrong = agreement.compare(reference, outcome(name).completions[-1:])
    assert wrong.gap > 10 * right.gap
    assert wrong.first_gap > 10 * right.first_gap


@each("lora")
def test_an_adapter_on_the_up_projection_counts_on_both_paths(name, outcome, checkpoint):
    completions, base = outcome(name).adapted, agreement.load_reference(checkpoint(unscaled(name)))
    assert [completion.cached_tokens for completion in completions] == [0, 128]
    assert agreement.compare(base, completions).gap > 0.3
    result = agreement.compare(families.with_adapter(base, checkpoint("adapter")), completions)
    print(f"{name}, with the adapter: {result}")
    assert result.worst_gap < (0.2 if ON_GPU else 1e-4)


@each(*models.BYTES)
def test_a_quantised_up_projection_expands_a_cached_prefix(name, outcome):
    """The last prompt adds 150 tokens to a cached prefix, so its answer is among those that agree with transformers."""
    assert outcome(name).completions[-1].cached_tokens >= 96
    assert "expanded extend" in outcome(name).events


@each("kimi", "kimi-no-overlap", "kimi-no-buffer", "kimi-k3")
def test_a_hybrid_model_takes_a_prefix_from_the_cache(name, outcome):
    assert [completion.cached_tokens >= 128 for completion in outcome(name).completions] == [False] * 4 + [True] * 2
    assert ("overlap scheduler" in outcome(name).events) == (ON_GPU and name == "kimi")


@each("host-cache", "lmcache")
def test_pages_make_the_round_trip_through_the_host(name, outcome):
    assert outcome(name).tokens_from_host >= 256


@each("segmented-mtp", "idle-rank-mtp", "eagle3", "glm-mtp", "draft-layers", "dcp-mtp")
def test_drafts_are_accepted(name, outcome):
    """The output cannot show a fault in the drafter's attention, since wrong drafts are only rejected."""
    print(f"{name}: {outcome(name).tokens_per_draft:.2f} tokens a draft")
    assert 2.3 < outcome(name).tokens_per_draft < 3.75


@each("plain-tree", "shuffled-tree", "idle-rank-tree")
def test_a_tree_gains_on_a_chain_whatever_the_pages(name, outcome):
    ours, chain, unpaged = (outcome(engine).tokens_per_draft for engine in (name, "segmented-mtp", "plain-tree"))
    print(f"{name}: {ours:.2f} tokens a draft")
    assert ours > chain
    assert ours == pytest.approx(unpaged, rel=0.1 if ON_GPU else 0)


@pytest.mark.skipif(ON_GPU, reason="bfloat16 turns some near-ties")
@each("segmented-mtp", "plain-tree", "shuffled-tree", "idle-rank-tree")
def test_speculation_changes_no_token(name, outcome):
    with_drafts, without = ([c.tokens for c in outcome(engine).completions] for engine in (name, "deterministic"))
    assert with_drafts == without


@each("deterministic")
def test_a_deterministic_engine_takes_only_the_invariant_path(name, outcome):
    assert not outcome(name).events & {"balanced plan", "expanded prefill", "expanded extend"}


@pytest.mark.gpu
@each("deterministic")
def test_log_probabilities_are_the_same_alone_and_in_a_crowd(name, outcome):
    assert outcome(name).alone == outcome(name).completions[:4]


@each("deepseek")
def test_without_the_flag_nothing_of_ours_is_loaded_or_hooked(name, outcome):
    events = outcome(name).events
    assert "mode EXTEND" in events
    assert not [event for event in events if event.startswith(("module", "hook"))]
