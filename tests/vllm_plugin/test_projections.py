"""In a small step of decodes, the core takes vLLM's up-projections into its own launches."""

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines import launches
from ci.engines.vllm import engine as vllm_engine
from ci.models import agreement
from tests.vllm_plugin import models

pytestmark = [pytest.mark.slow, pytest.mark.hopper]

THREE_LAUNCHES = ("store_kernel", "hopper_project")


def with_other_up_projections(model, path):
    """Each head gets its neighbour's W_UK and W_UV."""
    config, weights = models.read(model)
    for name, weight in weights.items():
        if name.endswith("kv_b_proj.weight"):
            weights[name] = weight.roll(len(weight) // config["num_attention_heads"], 0)
    return models.write(path, config, weights)


def run(model, other, trace):
    llm = vllm_engine.start(model)
    prompts = agreement.batches(llm.model_config.get_vocab_size())[0]
    before = vllm_engine.generate(llm, prompts)
    with torch.profiler.profile() as profile:
        vllm_engine.generate(llm, prompts[:1])
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(trace))
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    llm.reset_prefix_cache()
    return before, vllm_engine.generate(llm, prompts)


@pytest.fixture(scope="module")
def outcome(pool, checkpoint, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("engine-projections-"), checkpoint("deepseek")
    other, trace = with_other_up_projections(model, folder / "other"), folder / "trace.json.gz"
    before, after = pool.submit(vllm_engine.run, run, model, other, trace, log=folder / "log").result()
    return launches.around_attention(trace), (model, before), (other, after)


def test_a_replayed_graph_has_three_launches_for_a_layers_attention(outcome):
    neighbours = outcome[0]
    print(neighbours)
    assert neighbours.keys() == {THREE_LAUNCHES}
    assert neighbours.total() >= agreement.NEW_TOKENS - 1


def test_matrices_that_are_reloaded_in_place_take_effect(outcome):
    assert_follows_a_reload(*outcome[1:])


def assert_follows_a_reload(first, second):
    """Each is a checkpoint, and the engine's completions while it held that one."""
    old, new = (agreement.load_reference(model) for model, _ in (first, second))
    before, after, stale = (agreement.compare(*pair) for pair in ((old, first[1]), (new, second[1]), (old, second[1])))
    print(f"before: {before}; after: {after}; against the old weights: {stale}")
    assert after.gap <= 1.5 * before.gap < stale.gap / 10
