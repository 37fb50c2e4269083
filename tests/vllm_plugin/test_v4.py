"""DeepSeek-V4, V4.1 and GLM-5.3-Flash in the real engine. vLLM's layers for them run only on a GPU."""

import functools
import itertools

import pytest

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from ci.models import agreement, deepseek_v4, pooled_keys
from tests.vllm_plugin import drafts, info, v4_engines
from tests.vllm_plugin.v4_engines import CHECKPOINTS, ENGINES

pytestmark = pytest.mark.slow

WITH_REFERENCE = [name for name in ENGINES if not name.startswith("v4.1")]


def each(*names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.hopper) for name in names])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: CHECKPOINTS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def result(selected, start, model):
    """Starts the engines of all selected tests side by side, and their yardsticks."""

    def submit(name, stock):
        engine = v4_engines.stock(ENGINES[name]) if stock else ENGINES[name]
        return start(name + "-stock" * stock, vllm_engine.run, v4_engines.run, engine, model(engine.checkpoint))

    for stock, name in itertools.product((False, True), selected):
        submit(name, stock)
    return lambda name, stock=False: submit(name, stock)()


def distance(ours, theirs):
    return agreement.distance(ours.completions, theirs.completions)


@each(*WITH_REFERENCE)
def test_answers_are_as_close_to_transformers_as_the_stock_backends(name, result):
    ours, stock = result(name), result(name, stock=True)
    print(f"{name}: {ours.agreement}; {stock.facts['backends']}: {stock.agreement}; apart {distance(ours, stock):.2g}")
    assert stock.agreement.gap < 0.15, "the stock backend is no yardstick for this checkpoint"
    assert ours.agreement.gap <= 1.5 * stock.agreement.gap
    assert distance(ours, stock) < 0.05  # An FP8 cache makes most of the gap, and both engines have it.


@each("v4.1-dspark")
def test_each_layer_attends_as_the_stock_one_does(name, result):
    """The last is the drafter's. Both sides round their results to bfloat16."""
    errors = result(name).layer_errors
    print(f"{name}: {errors}")
    assert len(errors) == 6 and all(0 < error < 0.01 for error in errors.values())


@each("v4.1-dspark", "v4.1-four-bits")
def test_answers_are_near_those_of_the_stock_layer(name, result):
    gap, stock = distance(result(name), result(name, stock=True)), result(name, stock=True)
    print(f"{name}: {gap:.2g} from {stock.facts['layers'][0]}")
    assert set(stock.facts["layers"]) == {"DeepseekV41HopperAttention"}
    assert gap < (0.2 if "four-bits" in name else 0.1)


FACTS = {
    "v4-flash": {"layers": ["V4Attention"] * 3, "token_bytes": {584}},
    "v4-flash-mtp": {"layers": ["V4Attention"] * 4, "token_bytes": {584}},
    "v4-pro": {"layers": ["V4Attention"] * 3, "token_bytes": {584}, "heads": {16}},
    "v4-pro-whole": {"layers": ["V4Attention"] * 4, "token_bytes": {584}, "heads": {128}},
    "glm-flash": {"layers": ["MLAAttention"] * 2, "token_bytes": {1024}},
    "glm-flash-fp8-mtp": {"layers": ["MLAAttention"] * 3, "token_bytes": {656}},
    "v4.1-dspark": {"layers": ["V41Attention"] * 6, "token_bytes": {584}},
    "v4.1-four-bits": {"layers": ["V41FourBitAttention"] * 5, "token_bytes": {528, 288}},
}


@each(*ENGINES)
def test_settings_take_effect(name, result):
    usual = {"backends": {"MLA_CORE_SPARSE"}, "heads": {8}, "graphs": "FULL_AND_PIECEWISE"}
    assert result(name).facts == usual | FACTS[name]
    assert [completion.cached_tokens > 0 for completion in result(name).completions][:5] == [False] * 4 + [True]


@each(*ENGINES)
def test_info_foretells_what_the_engine_does(name, result):
    got = result(name)
    info.assert_agrees("vLLM", got.model, ENGINES[name].options, {}, got.log, got.facts["token_bytes"])


@each("v4-flash-mtp", "v4-pro-whole", "glm-flash-fp8-mtp")
def test_drafts_are_accepted_at_every_depth(name, result):
    drafts.assert_accepted_at_every_depth(name, result(name).accepted_drafts)


@each(*ENGINES)
def test_graphs_replay_the_core_and_nothing_compiles_after_start_up(name, result):
    launches = {kernel: count for kernel, (count, _) in result(name).trace.items()}
    ours = sum(count for kernel, count in launches.items() if kernel in result(name).early_kernels)
    assert launches["cudaGraphLaunch"] > 0 and ours >= agreement.NEW_TOKENS / 4 * len(FACTS[name]["layers"])
    assert result(name).late_kernels == {}


@pytest.mark.parametrize("checkpoint", ["v4-flash", "glm-flash"])
def test_the_choice_of_groups_matters_and_the_cut_does_not(checkpoint, model):
    reference, groups = deepseek_v4.load_reference(model(checkpoint), "cpu"), 32
    prompt = pooled_keys.batches(groups)[0][1][: 8 * groups]

    def keep(count):
        for indexer in (module for module in reference.modules() if hasattr(module, "index_topk")):
            indexer.index_topk = count * getattr(indexer, "index_kpool", 1)
        return reference

    answers = agreement.replay(keep(groups), [agreement.Completion(prompt, [8], [], 0)])
    assert agreement.compare(keep(groups - 2), answers).gap < 1e-5
    assert agreement.compare(keep(2 * groups), answers).gap > 0.1
