"""Sparse models in the real engine against transformers. On a CPU, our CPU platform lends the indexer its kernels."""

import functools
import itertools

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines.vllm import audit
from ci.engines.vllm.engine import ON_GPU
from ci.models import agreement, sparse_weights
from tests.conftest import is_hopper
from tests.vllm_plugin import drafts, info, sparse_engines
from tests.vllm_plugin.sparse_engines import CHECKPOINTS, ENGINES, OLDER_GPUS

pytestmark = pytest.mark.slow

ON_CPU = {"our-indexer", "padded-mtp", "two-ranks", "dense-drafter"}
UNAVAILABLE = {} if ON_GPU else dict.fromkeys(ENGINES.keys() - ON_CPU, "needs a GPU")
if not is_hopper():
    UNAVAILABLE |= {name: "needs an SM90 GPU, to pose as an older one" for name in ENGINES if ENGINES[name].poses_as}
if torch.cuda.device_count() == 1:
    UNAVAILABLE["two-ranks"] = "needs two GPUs, or none"


def each(*names):
    skips = {name: pytest.mark.skip(reason) for name, reason in UNAVAILABLE.items()}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=skips.get(name, ())) for name in names])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: CHECKPOINTS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def outcome(selected, start, models):
    """Starts the engines of all selected tests side by side, and on a GPU their yardsticks."""

    def submit(name, stock):
        engine = sparse_engines.stock(ENGINES[name]) if stock else ENGINES[name]
        run = sparse_engines.runner(engine).run
        return start(name + "-stock" * stock, run, sparse_engines.run, engine, models(engine.checkpoint))

    for stock, name in itertools.product({False, ON_GPU}, selected):
        if name not in UNAVAILABLE:
            submit(name, stock)
    return lambda name, stock=False: submit(name, stock)()


@each(*ENGINES)
def test_answers_agree_with_transformers(name, outcome, models):
    path, completions = models(ENGINES[name].checkpoint), outcome(name).completions
    reference = agreement.load_reference(path)
    ours = agreement.compare(reference, completions)
    print(f"{name}: {ours}")
    if ON_GPU:
        stock = agreement.compare(reference, outcome(name, stock=True).completions)
        print(f"{name}, stock {outcome(name, stock=True).facts['backends']}: {stock}")
        assert stock.gap < 0.15, "the stock backend is no yardstick for this checkpoint"
        assert ours.gap <= 1.5 * stock.gap
    else:
        assert ours.equal_tokens == ours.tokens
        assert ours.worst_gap < 1e-4


BF16_EXPERTS, FP8_EXPERTS, MARLIN_EXPERTS = (
    [dtype] * 2 for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.int32)
)
FACTS = {
    "padded-mtp": {"padded": {True}, "indexers": 3},
    "glm-packed": {"padded": {True}, "indexers": 1, "token_bytes": {656}, "heads": {8}},
    "two-ranks": {"heads": {4}, "indexers": 1, "heads_met": {4, 8}},
    "dense-drafter": {
        "indexers": 2,
        "block_size": 128,
        "backends": {"MLA_CORE", "MLA_CORE_SPARSE"},
        "layers": {"FusedAttention", "DeepseekV32Attention" if ON_GPU else "MLAAttention"},
    },
    "ragged-mtp": {"padded": {False}, "indexers": 3},
    "12-heads": {"heads": {12}, "block_size": 128, "lazy_cache": True, "prefill_backends": {"MLA_CORE"}},
    "our-indexer": {"layers": {"DeepseekV32Attention"}, "padded": {True}, "indexers": 2, "prefill_backends": set()},
    "our-indexer-fp8": {"token_bytes": {656}, "prefill_backends": set()},
    "fp8": {"token_bytes": {656}, "fp8_query": {False}},
    "fp8_e4m3": {"token_bytes": {576}, "fp8_query": {False}},
    "fp8-query": {"token_bytes": {576}, "fp8_query": {True}},
    "sm80-glm": {"capability": 80, "indexers": 2, "padded": {True}, "lazy_cache": True, "experts": BF16_EXPERTS},
    "sm80-fp8-blocks": {"capability": 80, "token_bytes": {656}, "experts": MARLIN_EXPERTS},
    "sm86-v3.2": {"capability": 86, "token_bytes": {576}, "experts": BF16_EXPERTS},
    "sm86-invariant": {"capability": 86, "indexers": 1, "experts": BF16_EXPERTS},
    "sm89-glm": {"capability": 89, "indexers": 2, "token_bytes": {656}, "experts": BF16_EXPERTS},
    "sm89-fp8-blocks": {"capability": 89, "token_bytes": {1152}, "experts": FP8_EXPERTS},
    "sm80-two-ranks": {"capability": 80, "heads_met": {4}, "graphs": "NONE", "prefill_backends": set()},
}


@each(*ENGINES)
def test_settings_take_effect(name, outcome):
    facts, expected = outcome(name).facts, {"backends": {"MLA_CORE_SPARSE"}} | FACTS[name]
    if ON_GPU:
        expected = {"graphs": "FULL_AND_PIECEWISE", "layers": {"DeepseekV32Attention"}} | expected
    assert {key: facts[key] for key in expected} == expected
    assert [completion.cached_tokens > 0 for completion in outcome(name).completions][:5] == [False] * 4 + [True]


@each(*ENGINES)
def test_info_foretells_what_the_engine_does(name, outcome):
    engine, got = ENGINES[name], outcome(name)
    token_bytes = got.facts["token_bytes"]
    info.assert_agrees("vLLM", got.model, engine.options, engine.variables, got.log, token_bytes, engine.poses_as)


@each("fp8")
def test_the_flag_leaves_the_format_of_the_cache_as_it_is(name, outcome):
    assert outcome(name).facts["token_bytes"] == outcome(name, stock=True).facts["token_bytes"]


@each("padded-mtp", "dense-drafter", "our-indexer", "sm80-glm", "sm80-fp8-blocks", "sm89-fp8-blocks")
def test_drafts_are_accepted_at_every_depth(name, outcome):
    drafts.assert_accepted_at_every_depth(name, outcome(name).accepted_drafts)


@each("our-indexer", "our-indexer-fp8")
def test_the_index_query_is_that_of_vllms_kernel(name, outcome):
    """The two round to FP8 apart, which gives 0.06. The other pairing of the rope gives over 0.5."""
    assert outcome(name).query_error < 0.1


@pytest.mark.gpu
@each("our-indexer", "our-indexer-fp8", "sm86-invariant")
def test_a_crowd_does_not_change_the_bits(name, outcome):
    alone, crowds = outcome(name).alone, outcome(name).crowds
    assert [[one.logprobs for one in crowd] for crowd in crowds] == [[one.logprobs for one in alone]] * 3


@each("ragged-mtp", "sm89-glm")
def test_full_graphs_replay_ragged_batches(name, outcome):
    drafts.assert_some_replay_is_ragged(outcome(name).replayed_lengths)


@pytest.mark.gpu
@each(*ENGINES)
def test_no_kernel_is_compiled_after_start_up(name, outcome):
    assert {"hopper_decode", "portable_decode"} & outcome(name).early_kernels.keys()
    assert outcome(name).late_kernels == {}


@pytest.mark.hopper
@each(*(name for name in ENGINES if "enforce_eager" not in ENGINES[name].options))
def test_graphs_replay_the_cores_kernel(name, outcome):
    launches = {kernel: count for kernel, (count, _) in outcome(name).trace.items()}
    print(f"{name}: { ({kernel[:48]: count for kernel, count in launches.items()}) }")
    decode = "portable_decode" if name in OLDER_GPUS else "hopper_decode"
    assert launches[decode] >= launches["cudaGraphLaunch"] / 2 > 0
    assert not [kernel for kernel in launches if "flash" in kernel.lower()]


@each(*OLDER_GPUS)
def test_the_older_gpu_could_run_every_kernel(name, outcome):
    launched, capability = outcome(name).launched, ENGINES[name].poses_as
    print(f"{name}: {len(launched)} kernels")
    assert launched["portable_decode"].triton_target == capability
    assert audit.objections(launched, capability) == {}


@each("sm80-glm")
def test_the_audit_objects_to_what_vllm_runs_on_hopper(name, outcome):
    found = audit.objections(outcome(name, stock=True).launched, 80)
    for part in ("deep_gemm::", "flash::", "_fused_norm_rope_kernel"):
        assert {reason for kernel, reason in found.items() if part in kernel} == {"no code for sm80"}


@pytest.mark.parametrize("model", ["v3.2", "glm-5"])
def test_the_choice_of_keys_matters_and_the_cut_does_not(model, models):
    reference = agreement.load_reference(models(model))
    completions = [agreement.Completion(sparse_weights.batches(512)[0][1], list(range(2, 18)), [], 0)]
    answers = agreement.replay(reference, completions)

    def gap(top_k):
        for indexer in filter(None, (layer.self_attn.indexer for layer in reference.model.layers)):
            indexer.index_topk = top_k
        return agreement.compare(reference, answers).gap

    assert gap(sparse_weights.TOP_K - 32) < 1e-6
    assert gap(512) > 0.2
