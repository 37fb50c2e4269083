"""Sparse models in the real engine, against transformers and SGLang's own backend. Its indexer needs Hopper."""

import functools
import itertools
import os

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines import launches, processes
from ci.engines.sglang import engine as sglang_engine
from ci.models import agreement
from tests.sglang_plugin import engines, families, sparse_engines
from tests.sglang_plugin.serving import each, selected
from tests.sglang_plugin.sparse_engines import CHECKPOINTS, ENGINES
from tests.vllm_plugin import info

pytestmark = [pytest.mark.slow, pytest.mark.hopper]

DRAFTING = [name for name, engine in ENGINES.items() if "speculative_algorithm" in engine.options]
PREFILLING = [name for name in ENGINES if name != "disaggregated"]  # Of that pair, the tests see the decoding server.
GRAPHED = [name for name, engine in ENGINES.items() if "disable_decode_cuda_graph" not in engine.options]
EXPANDING = [name for name, engine in ENGINES.items() if "disable_prefill_cuda_graph" in engine.options]


def compare(reference, completions):
    """On a CPU, these prompts would take minutes."""
    with torch.device("cuda"):
        return agreement.compare(reference.cuda(), completions)


def of_flash_libraries(kernels):
    """The attention kernels of FlashAttention and FlashMLA."""
    return [kernel for kernel in kernels if any(word in kernel for word in ("flash::", "flash_fwd", "sparse_attn_fwd"))]


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return functools.cache(lambda name: CHECKPOINTS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name, stock: tmp_path_factory.mktemp(f"engine-{name}{'-stock' * stock}-"))


@pytest.fixture(scope="module")
def outcome(request, model, folder):
    """Runs the engines of all selected tests side by side, each with its stock twin."""

    @functools.cache
    def job(name, stock):
        engine = engines.with_paths(sparse_engines.stock(ENGINES[name]) if stock else ENGINES[name], model)
        run = functools.partial(sparse_engines.run, engine, model(engine.checkpoint), folder(name, stock))
        return threads.submit(sglang_engine.run, run, log=folder(name, stock) / "log", variables=engine.variables)

    with processes.side_by_side(len(os.sched_getaffinity(0))) as threads:
        for name, stock in itertools.product(selected(request), (False, True)):
            job(name, stock)
        yield lambda name, stock=False: job(name, stock).result()


@each(*ENGINES)
def test_answers_agree_with_transformers(name, outcome, model):
    reference = agreement.load_reference(model(ENGINES[name].checkpoint))
    if ENGINES[name].adapter:
        assert compare(reference, outcome(name).completions).gap > 0.3
        reference = families.with_adapter(reference.cpu(), model(ENGINES[name].adapter))
    ours, stock = (compare(reference, outcome(name, stock).completions) for stock in (False, True))
    print(f"{name}: {ours}; stock: {stock}")
    assert stock.gap < 0.15, "the stock backend is no yardstick for this checkpoint"
    assert ours.gap <= 1.5 * stock.gap


@each("v3.2", "glm-mtp")
def test_a_model_that_attended_to_all_keys_would_not_pass(name, outcome, model):
    reference, longest = agreement.load_reference(model(ENGINES[name].checkpoint)), outcome(name).completions[1:2]
    right = compare(reference, longest)
    for indexer in filter(None, (layer.self_attn.indexer for layer in reference.model.layers)):
        indexer.index_topk = 4096
    wrong = compare(reference, longest)
    print(f"{name}: {right}; with all keys: {wrong}")
    assert wrong.gap > 3 * right.gap


@each(*ENGINES)
def test_shared_prefixes_come_from_the_cache(name, outcome):
    assert [completion.cached_tokens for completion in outcome(name).completions] == [0] * 4 + [3520, 64]


@each("host-cache", "lmcache")
def test_pages_make_the_round_trip_through_the_host(name, outcome):
    assert outcome(name).tokens_from_host >= sparse_engines.TOP_K


@each(*ENGINES)
def test_only_the_cores_kernels_attend(name, outcome):
    replayed, eager = outcome(name).replayed, outcome(name).eager
    print(f"{name}: {replayed['hopper_decode']} launches in graphs, and {eager['hopper_decode']} outside")
    assert (replayed if name in GRAPHED else eager)["hopper_decode"] >= agreement.NEW_TOKENS
    assert (replayed["store_kernel"] > 0) == (name in GRAPHED and not ENGINES[name].adapter)
    assert eager["hopper_decode"] > 0 or name not in PREFILLING
    assert eager["hopper_prefill"] > 0 or name not in EXPANDING
    assert of_flash_libraries(replayed + eager) == []


@each(*ENGINES)
def test_without_the_flag_nothing_of_ours_is_loaded_hooked_or_run(name, outcome):
    stock = outcome(name, stock=True)
    assert not [event for event in stock.events if event.startswith(("module", "hook"))]
    assert of_flash_libraries(stock.replayed if name in GRAPHED else stock.eager)
    assert (stock.replayed + stock.eager).keys().isdisjoint(launches.ATTENTION)


@each(*GRAPHED)
def test_every_phase_replays_a_graph_under_the_overlap_scheduler(name, outcome):
    phases = [
        "Decode",
        *["EAGLEDraft", "EAGLEDraftExtend"] * (name in DRAFTING),
        *["Prefill"] * (name in PREFILLING and name not in EXPANDING),
    ]
    expected = {f"replay {phase}CudaGraphRunner" for phase in phases}
    assert (expected | ({"overlap scheduler"} if name in PREFILLING else set())) - outcome(name).events == set()


@each(*ENGINES)
def test_info_foretells_what_the_engine_does(name, outcome, model, folder):
    outcome(name)
    engine = ENGINES[name]
    info.assert_agrees("SGLang", model(engine.checkpoint), engine.options, {}, folder(name, False) / "log")


FEATURE_EVENTS = {
    "two-batches": {"split EXTEND", "split DECODE"},
    "disaggregated": {"sent pages"},
}


@each(*FEATURE_EVENTS)
def test_a_feature_takes_effect(name, outcome):
    assert FEATURE_EVENTS[name] - outcome(name).events == set()


@each("adaptive")
def test_the_number_of_drafts_follows_the_batch(name, outcome, folder):
    outcome(name)
    assert all(f"steps {change}" in (folder(name, False) / "log").read_text() for change in ("3 -> 0", "0 -> 3"))


@each(*(name for name in DRAFTING if name != "adaptive"))
def test_drafts_are_accepted_as_without_the_flag(name, outcome):
    """The output cannot show a fault in the drafter's attention, since wrong drafts are only rejected."""
    ours, stock = outcome(name).tokens_per_draft, outcome(name, stock=True).tokens_per_draft
    print(f"{name}: {ours:.2f} tokens a draft, and stock {stock:.2f}")
    assert stock > 1.5
    assert ours >= 0.85 * stock
