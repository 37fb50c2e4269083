"""Sparse models in the real engine against transformers. On a CPU, our CPU platform lends the indexer its kernels."""

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.models import agreement, sparse_weights
from tests.vllm_plugin import drafts, sparse_engines
from tests.vllm_plugin.sparse_engines import CHECKPOINTS, ENGINES

pytestmark = pytest.mark.slow

ON_CPU = {"our-indexer", "padded-mtp", "two-ranks", "dense-drafter"}
UNAVAILABLE = {} if ON_GPU else dict.fromkeys(ENGINES.keys() - ON_CPU, "needs a GPU")
if torch.cuda.device_count() == 1:
    UNAVAILABLE["two-ranks"] = "needs two GPUs, or none"


def each(*names):
    skips = {name: pytest.mark.skip(reason) for name, reason in UNAVAILABLE.items()}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=skips.get(name, ())) for name in names])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: make(tmp_path_factory.mktemp(name)) for name, make in CHECKPOINTS.items()}


@pytest.fixture(scope="module")
def outcome(request, pool, models, tmp_path_factory):
    """Starts the engines of all selected tests side by side, and on a GPU their yardsticks."""
    jobs = {}

    def submit(name, stock):
        engine = sparse_engines.stock(ENGINES[name]) if stock else ENGINES[name]
        if repr(engine) not in jobs:
            folder = tmp_path_factory.mktemp(f"engine-{name}{'-stock' * stock}-")
            job, log = (sparse_engines.run, engine, models[engine.checkpoint], folder), folder / "log"
            jobs[repr(engine)] = pool.submit(vllm_engine.run, *job, log=log, variables=engine.variables), folder
        return jobs[repr(engine)]

    tests = [item for item in request.session.items if item.path == request.path and "name" in item.fixturenames]
    for name in {test.callspec.params["name"] for test in tests} - UNAVAILABLE.keys():
        for stock in {False, ON_GPU}:
            submit(name, stock)

    def outcome(name, stock=False):
        job, folder = submit(name, stock)
        if job.exception():
            print((folder / "log").read_text())
        return job.result()

    return outcome


@each(*ENGINES)
def test_answers_agree_with_transformers(name, outcome, models):
    path, completions = models[ENGINES[name].checkpoint], outcome(name).completions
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
}


@each(*ENGINES)
def test_settings_take_effect(name, outcome):
    facts, expected = outcome(name).facts, {"backends": {"MLA_CORE_SPARSE"}} | FACTS[name]
    if ON_GPU:
        expected = {"graphs": "FULL_AND_PIECEWISE", "layers": {"DeepseekV32Attention"}} | expected
    assert {key: facts[key] for key in expected} == expected
    assert [completion.cached_tokens > 0 for completion in outcome(name).completions][:5] == [False] * 4 + [True]


@each("fp8")
def test_the_flag_leaves_the_format_of_the_cache_as_it_is(name, outcome):
    assert outcome(name).facts["token_bytes"] == outcome(name, stock=True).facts["token_bytes"]


@each("padded-mtp", "dense-drafter", "our-indexer")
def test_drafts_are_accepted_at_every_depth(name, outcome):
    drafts.assert_accepted_at_every_depth(name, outcome(name).accepted_drafts)


@each("our-indexer", "our-indexer-fp8")
def test_the_index_query_is_that_of_vllms_kernel(name, outcome):
    """The two round to FP8 apart, which gives 0.06. The other pairing of the rope gives over 0.5."""
    assert outcome(name).query_error < 0.1


@pytest.mark.gpu
@each("our-indexer", "our-indexer-fp8")
def test_a_crowd_does_not_change_the_bits(name, outcome):
    alone, crowds = outcome(name).alone, outcome(name).crowds
    assert [[one.logprobs for one in crowd] for crowd in crowds] == [[one.logprobs for one in alone]] * 3


@each("ragged-mtp")
def test_full_graphs_replay_ragged_batches(name, outcome):
    drafts.assert_some_replay_is_ragged(outcome(name).replayed_lengths)


@pytest.mark.gpu
@each(*ENGINES)
def test_no_kernel_is_compiled_after_start_up(name, outcome):
    assert {"plan_balanced", "plan_whole"} & outcome(name).early_kernels.keys()
    assert outcome(name).late_kernels == {}


@pytest.mark.hopper
@each(*ENGINES)
def test_graphs_replay_the_hopper_kernel(name, outcome):
    launches = {kernel: count for kernel, (count, _) in outcome(name).trace.items()}
    print(f"{name}: { ({kernel[:48]: count for kernel, count in launches.items()}) }")
    assert launches["hopper_decode"] >= launches["cudaGraphLaunch"] / 2 > 0
    assert not [kernel for kernel in launches if "flash" in kernel.lower()]


@pytest.mark.parametrize("model", ["v3.2", "glm-5"])
def test_the_choice_of_keys_matters_and_the_cut_does_not(model, models):
    reference = agreement.load_reference(models[model])
    completions = [agreement.Completion(sparse_weights.batches(512)[0][1], list(range(2, 18)), [], 0)]
    answers = agreement.replay(reference, completions)

    def gap(top_k):
        for indexer in filter(None, (layer.self_attn.indexer for layer in reference.model.layers)):
            indexer.index_topk = top_k
        return agreement.compare(reference, answers).gap

    assert gap(sparse_weights.TOP_K - 32) < 1e-6
    assert gap(512) > 0.2
