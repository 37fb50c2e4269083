"""The real engine against transformers: in float32 on a CPU; in bfloat16 and under graphs on a GPU."""

import functools
import math
import os

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines import processes
from ci.engines.sglang import engine as sglang_engine
from ci.engines.sglang.engine import ON_GPU
from ci.models import agreement
from tests.sglang_plugin import engines, models
from tests.sglang_plugin.engines import ENGINES
from tests.vllm_plugin.test_engines import with_fp8_keys

pytestmark = pytest.mark.slow

UNAVAILABLE = {}
if not ON_GPU:
    UNAVAILABLE["host-cache"] = "SGLang's transfers to the host need CUDA"
    UNAVAILABLE["fp8-weights"] = "SGLang's FP8 matrix products and its offloading need CUDA"
    UNAVAILABLE["kimi-no-overlap"] = "a CPU never overlaps, so this is the engine called kimi"
if torch.cuda.device_count() == 1:
    UNAVAILABLE |= dict.fromkeys(
        ("two-ranks", "idle-rank-mtp", "idle-rank-tree", "two-stages"), "needs two GPUs, or none"
    )


def each(*names):
    marks = {name: [pytest.mark.skip(UNAVAILABLE[name])] if name in UNAVAILABLE else [] for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in names])


def unscaled(name):
    """The checkpoint of the same model that transformers and the stock backend can both run."""
    own = ENGINES[name].checkpoint
    return "deepseek" if own in ("scales", *models.BYTES) else own.removesuffix("-k3").removesuffix("-k25")


@pytest.fixture(scope="module")
def outcome(request, checkpoint, tmp_path_factory):
    """A GPU runs the engines of all selected tests side by side. A checkpoint's name means SGLang's triton backend."""

    @functools.cache
    def job(name):
        engine, folder = ENGINES.get(name) or engines.stock(name), tmp_path_factory.mktemp(f"engine-{name}-")
        run = functools.partial(engines.run, engine, checkpoint(engine.checkpoint), folder)
        return threads.submit(sglang_engine.run, run, log=folder / "log", variables=engine.variables)

    with processes.side_by_side(len(os.sched_getaffinity(0)) if ON_GPU else 1) as threads:
        for name in [item.callspec.params["name"] for item in request.session.items if item.path == request.path]:
            if ON_GPU and name in ENGINES and name not in UNAVAILABLE:
                job(name), job(unscaled(name))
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
        rounding.append(agreement.compare(load(), outcome(unscaled(name)).completions))
    if (
        weight_dtype
    ):  # SGLang's kernels round these matrices' inputs too. On a CPU, the 16-bit model is all that rounds.
        rounded = models.with_rounding(load(), weight_dtype, inputs=ON_GPU)
        rounded = rounded if ON_GPU else rounded.bfloat16()
        rounding.append(agreement.compare(reference, agreement.replay(rounded, completions)))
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


ALL_PATHS = {"absorbed decode", "absorbed extend", "expanded prefill", "expanded extend"}
TREE_PATHS = {"shared trunk", "tree mask", *ALL_PATHS}
EVENTS = {
    "plain": {"plain pages of 64", "mode MIXED", *ALL_PATHS},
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
    "host-cache": ALL_PATHS,
    "kimi": {"segmented pages of 64", "6 heads", "rows refused", *ALL_PATHS},
    "kimi-no-overlap": {"plain pages of 64", *ALL_PATHS},
    "kimi-no-buffer": {"plain pages of 1", *ALL_PATHS},
    "kimi-k3": {"plain pages of 64", "6 heads", *ALL_PATHS},
    "kimi-k25": {"shuffled pages of 64", "16 heads", *ALL_PATHS},
    "two-ranks": {"segmented pages of 3", "6 heads", "padded expansion", *ALL_PATHS},
    "idle-rank-mtp": {"16 heads", "mode IDLE", "plan TARGET_VERIFY", *ALL_PATHS},
    "two-stages": {"shuffled pages of 64", "20 heads", *ALL_PATHS},
}
DRAFTING = {"Decode", "EAGLEDraft", "EAGLEDraftExtend"}
REPLAYS = {
    "plain": {"Prefill", "Decode"},
    "deterministic": {"Prefill", "Decode"},
    "segmented-mtp": {"Prefill", *DRAFTING},
    "fp8-weights": {"Prefill", "Decode"},
    "plain-tree": DRAFTING,
    "shuffled-tree": DRAFTING,
} | {name: {"Decode"} for name in ("shuffled-fp8", "fp8-query", "other-prefill", "host-cache", "kimi")}


@each(*ENGINES)
def test_settings_take_effect_and_every_path_is_met(name, outcome):
    assert EVENTS[name] - outcome(name).events == set()
    assert "misaligned keys" not in outcome(name).events


@pytest.mark.gpu
@each(*REPLAYS)
def test_every_phase_replays_a_graph_under_the_overlap_scheduler(name, outcome):
    expected = {f"replay {phase}CudaGraphRunner" for phase in REPLAYS[name]}
    assert (expected | {"overlap scheduler"}) - outcome(name).events == set()


@each("plain", "segmented-mtp", "shuffled-fp8", "fp8-query", "host-cache", "two-ranks", "idle-rank-mtp", "two-stages")
def test_shared_prefixes_come_from_the_cache(name, outcome):
    assert [completion.cached_tokens >= 96 for completion in outcome(name).completions] == [False] * 4 + [True] * 2


@each(*models.BYTES)
def test_a_quantised_up_projection_expands_a_cached_prefix(name, outcome):
    """The last prompt adds 150 tokens to a cached prefix, so its answer is among those that agree with transformers."""
    assert outcome(name).completions[-1].cached_tokens >= 96
    assert "expanded extend" in outcome(name).events


@each("kimi", "kimi-no-overlap", "kimi-no-buffer", "kimi-k3")
def test_a_hybrid_model_takes_a_prefix_from_the_cache(name, outcome):
    assert [completion.cached_tokens >= 128 for completion in outcome(name).completions] == [False] * 4 + [True] * 2
    assert ("overlap scheduler" in outcome(name).events) == (ON_GPU and name == "kimi")


@each("host-cache")
def test_pages_make_the_round_trip_through_the_host(name, outcome):
    assert outcome(name).tokens_from_host >= 256


@each("segmented-mtp", "idle-rank-mtp")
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
