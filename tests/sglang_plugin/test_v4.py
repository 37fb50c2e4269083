"""DeepSeek-V4 and V4.1 in the real engine, beside SGLang's own backend. Their layers run only on a GPU."""

import functools
import json
from concurrent import futures

import pytest
import torch

pytest.importorskip("sglang")

from ci.engines import processes
from ci.engines.sglang import engine as sglang_engine
from ci.models import agreement, deepseek_v4
from tests.sglang_plugin import serving, v4_engines
from tests.sglang_plugin.v4_engines import ENGINES, MTP
from tests.vllm_plugin import info

pytestmark = [pytest.mark.slow, pytest.mark.hopper]

KERNEL = "hopper_decode"


def each(condition=lambda engine: True):
    return serving.each(*(name for name, engine in ENGINES.items() if condition(engine)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name, side: tmp_path_factory.mktemp(f"{name}-{side}-"))


@pytest.fixture(scope="module")
def result(request, folder):
    """Runs the engines of all selected tests side by side, and their yardsticks."""
    jobs = {}
    with processes.side_by_side(4) as pool:
        for name in serving.selected(request):
            model = ENGINES[name].checkpoint(folder(name, "model"))
            for side, engine in ENGINES[name].sides().items():
                own = folder(name, side)
                jobs[name, side] = pool.submit(sglang_engine.run, v4_engines.run, engine, model, own, log=own / "log")
        futures.wait(jobs.values())  # The reference needs their memory.
    return lambda name, side="ours": jobs[name, side].result()


@each(lambda engine: not engine.is_v41)
def test_answers_are_as_close_to_transformers_as_the_stock_backends(name, result, folder):
    answers = [result(name, side).completions for side in ("ours", "stock")]
    reference = deepseek_v4.load_reference(folder(name, "model"), "cuda")
    (ours, stock), apart = [agreement.compare(reference, side) for side in answers], agreement.distance(*answers)
    torch.cuda.empty_cache()
    print(f"{name}: {ours}; FlashMLA: {stock}; apart {apart:.2g}")
    assert stock.gap < 0.15, "the stock backend is no yardstick for this checkpoint"
    assert ours.gap <= 1.5 * stock.gap
    assert apart < 0.05  # An FP8 cache makes most of the gap, and both engines have it.


@each(lambda engine: engine.is_v41)
def test_answers_are_as_near_to_flashmlas_as_its_two_kernels_are_to_each_other(name, result):
    """This indexer is random and its keys have four bits, so any other rounding changes the lists."""
    stock = result(name, "stock").completions
    ours, own = (agreement.distance(result(name, side).completions, stock) for side in ("ours", "stock-in-place"))
    print(f"{name}: {ours:.2g} from FlashMLA, whose kernels are {own:.2g} apart")
    assert own < 0.15, "the stock backend is no yardstick for this checkpoint"
    assert ours <= 1.5 * own and ours < 0.1


@each(lambda engine: "audit" in engine.sides())
def test_each_layer_attends_as_flashmla_does(name, result):
    """The last is the drafter's. Both sides round their results to bfloat16."""
    *_, last = (event for event in result(name, "audit").events if event.startswith("errors"))
    errors = json.loads(last.removeprefix("errors"))
    print(f"{name}: {errors}")
    assert len(errors) == (6 if ENGINES[name].is_v41 else 5) and all(0 < error < 0.01 for error in errors)


@each()
def test_a_prefix_is_found(name, result):
    assert [one.cached_tokens > 0 for one in result(name).completions][:5] == [False] * 4 + [True]


@each(lambda engine: "enable_lmcache" in engine.options)
def test_pages_make_the_round_trip_through_the_host(name, result):
    assert result(name).tokens_from_host >= 2048


@each(lambda engine: "disaggregation_mode" in engine.options)
def test_the_core_attends_in_the_prefilling_server_too(name, result, folder):
    result(name)
    assert f"call with {ENGINES[name].heads} heads" in (folder(name, "ours") / "prefill" / "events").read_text()


@each(lambda engine: "kv_canary" in engine.options)
def test_the_canary_watches_the_window(name, result):
    assert any("canary" in kernel for kernel in result(name).launches)


@each()
def test_only_the_core_attends_and_graphs_replay_it(name, result):
    """A replay makes no call, so the launches beyond the calls are those of graphs."""
    ours, stock = result(name), result(name, "stock")
    prefills = "disaggregation_mode" not in ENGINES[name].options  # Of that pair, the tests see the decoding server.
    calls = {event: count for event, count in ours.events.items() if event.startswith("call")}
    print(f"{name}: {ours.launches[KERNEL]} launches, {ours.events}")
    assert list(calls) == [f"call with {ENGINES[name].heads} heads"] * prefills
    assert ours.launches[KERNEL] - sum(calls.values()) >= ours.events["replay DecodeCudaGraphRunner"] > 0
    assert not [event for event in ours.events if event.startswith("compiled mla_core")]
    assert ("replay PrefillCudaGraphRunner" in ours.events) == ("cuda_graph_backend_prefill" in ENGINES[name].options)
    for theirs in ["flash_fwd_splitkv_mla", *["sparse_attn_fwd"] * prefills]:
        assert [any(theirs in kernel for kernel in side.launches) for side in (ours, stock)] == [False, True]
    assert KERNEL not in stock.launches


@each(lambda engine: engine.options == MTP)
def test_as_many_drafts_are_accepted_as_with_the_stock_backend(name, result):
    """The output cannot show a fault in the drafter's attention, since wrong drafts are only rejected."""
    ours, stock = result(name), result(name, "stock")
    print(f"{name}: {ours.tokens_per_draft:.2f} tokens a draft; FlashMLA: {stock.tokens_per_draft:.2f}")
    assert ours.tokens_per_draft >= 0.85 * stock.tokens_per_draft > 2


@each()
def test_info_foretells_what_the_engine_does(name, result, folder):
    result(name)
    info.assert_agrees("SGLang", folder(name, "model"), ENGINES[name].options, {}, folder(name, "ours") / "log")


@each()
def test_start_up_names_the_kernels_and_warns_where_they_are_slower(name, result, folder):
    result(name)
    log, heads = (folder(name, "ours") / "log").read_text(), ENGINES[name].heads
    assert f"mla_core: {heads} heads, both caches in fp8_ds_mla_v4; " in log
    assert ("of FlashMLA's speed" in log) == (heads >= 64)
