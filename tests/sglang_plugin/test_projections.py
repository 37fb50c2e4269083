"""In a small step of decodes, the core takes SGLang's up-projections into its own launches."""

import pytest

pytest.importorskip("transformers")

from ci.engines import launches
from ci.engines.sglang import engine as sglang_engine
from ci.models import agreement
from tests.sglang_plugin.engines import EAGER_PREFILL
from tests.vllm_plugin.test_projections import THREE_LAUNCHES, assert_follows_a_reload, with_other_up_projections

pytestmark = [pytest.mark.slow, pytest.mark.hopper]


def run(model, other, folder):
    llm, prompts = sglang_engine.start(model, **EAGER_PREFILL), agreement.batches(512)[0]
    before = sglang_engine.generate(llm, prompts)
    llm.start_profile(output_dir=str(folder), activities=["CPU", "GPU"], with_stack=False)
    sglang_engine.generate(llm, prompts[:1])
    llm.stop_profile()
    llm.update_weights_from_disk(str(other))
    return before, sglang_engine.generate(llm, prompts)


@pytest.fixture(scope="module")
def outcome(checkpoint, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("engine-projections-"), checkpoint("deepseek")
    other = with_other_up_projections(model, folder / "other")
    before, after = sglang_engine.run(run, model, other, folder, log=folder / "log")
    (trace,) = folder.glob("*.trace.json.gz")
    return launches.around_attention(trace), (model, before), (other, after)


def test_a_replayed_graph_has_three_launches_for_a_layers_attention(outcome):
    neighbours = outcome[0]
    print(neighbours)
    assert neighbours.keys() == {THREE_LAUNCHES}
    assert neighbours.total() >= agreement.NEW_TOKENS - 1


def test_matrices_that_are_reloaded_in_place_take_effect(outcome):
    assert_follows_a_reload(*outcome[1:])
