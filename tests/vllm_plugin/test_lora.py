"""Adapters on `kv_b_proj` in the real engine, against transformers with the weights merged."""

import json
from collections import defaultdict

import pytest
import torch

pytest.importorskip("transformers")

from safetensors.torch import save_file

from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.models import agreement, checkpoints, sparse_weights
from tests.vllm_plugin import models, sparse_engines
from tests.vllm_plugin.engines import OUR_PREFILL, REFERENCE, Engine

pytestmark = pytest.mark.slow

RANK, ADAPTERS = 8, ("first", "second")
LORA = {"enable_lora": True, "max_loras": len(ADAPTERS), "max_lora_rank": RANK}
CHECKPOINTS = {"deepseek": checkpoints.deepseek, "v3.2": checkpoints.sparse}
ENGINES = {
    "dense": Engine("deepseek", {}, REFERENCE),
    "sparse": Engine("v3.2", {}, REFERENCE),
    "segmented-extend": Engine("deepseek", OUR_PREFILL, {"MLA_CACHE_LAYOUT": "segmented"}),
}
each_engine = pytest.mark.parametrize(
    "name", ["dense", "sparse", pytest.param("segmented-extend", marks=pytest.mark.gpu)]
)


def write_adapter(model, path, seed):
    """An adapter in PEFT's format, and in `merged` the model with it. It leaves a sparse model's planted rows alone."""
    config, weights = models.read(model)
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name in [name for name in weights if name.endswith("kv_b_proj.weight")]:
        rows, columns = weights[name].shape
        a = (torch.randn(RANK, columns, generator=generator) * columns**-0.5).bfloat16()
        b = (torch.randn(rows, RANK, generator=generator) * 0.2).bfloat16()
        a[:, 0] = b[:: rows // config["num_attention_heads"]] = 0
        weights[name] = weights[name].float() + b.float() @ a.float()
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    path.mkdir()
    save_file(factors, path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text(
        json.dumps({"r": RANK, "lora_alpha": RANK, "target_modules": ["kv_b_proj"]})
    )
    models.write(path / "merged", config, weights)


def run(engine, folder):
    """The completions of each adapter and of none, and how many steps without an adapter expanded a prefill."""
    from vllm.lora.request import LoRARequest

    sparse = engine.checkpoint == "v3.2"
    start = sparse_engines.start if sparse else vllm_engine.start
    llm = start(folder / "model", worker_extension_cls="ci.engines.vllm.probe.Probe", **LORA | engine.options)
    requests = {name: LoRARequest(name, number, str(folder / name)) for number, name in enumerate(ADAPTERS, 1)}
    first, second = (sparse_weights if sparse else agreement).batches(llm.model_config.get_vocab_size())
    completions = defaultdict(list)

    def ask(*batches):
        """Each batch is its prompts and the adapter of each. Later ones find the earlier in the prefix cache."""
        llm.reset_prefix_cache()
        llm.collective_rpc("watch_steps")
        for prompts, names in batches:
            answers = vllm_engine.generate(llm, prompts, lora_request=[requests.get(name) for name in names])
            for name, answer in zip(names, answers, strict=True):
                completions[name].append(answer)
        return llm.collective_rpc("steps")[0]["with prefill"]

    for length in (5, 100, 140):
        ask(([first[1][:length]], ["first"]))
    ask((first, ["second", "first", None, "second"]), (second, ["first", "first"]))
    return completions, ask((first, [None] * 4))


@pytest.fixture(scope="module")
def outcome(request, pool, tmp_path_factory):
    jobs = {}
    items = [item for item in request.session.items if item.path == request.path]
    for name in {item.callspec.params["name"] for item in items if ON_GPU or not item.get_closest_marker("gpu")}:
        engine, folder = ENGINES[name], tmp_path_factory.mktemp(f"lora-{name}-")
        model = CHECKPOINTS[engine.checkpoint](folder / "model")
        for seed, adapter in enumerate(ADAPTERS):
            write_adapter(model, folder / adapter, seed)
        job = pool.submit(vllm_engine.run, run, engine, folder, log=folder / "log", variables=engine.variables)
        jobs[name] = job, folder

    def outcome(name):
        job, folder = jobs[name]
        if job.exception():
            print((folder / "log").read_text())
        return folder, *job.result()

    return outcome


@each_engine
def test_answers_equal_those_of_the_merged_weights(name, outcome):
    """On a GPU, the yardstick is the engine's own gap without an adapter, which the other tests hold to vLLM's."""
    folder, completions, _ = outcome(name)
    base = agreement.load_reference(folder / "model")
    without = agreement.compare(base, completions[None])
    print(f"{name}, no adapter: {without}")
    assert without.gap < 0.02 if ON_GPU else without.worst_gap < 1e-4
    assert [answer.cached_tokens > 0 for answer in completions["first"]] == [False] * 4 + [True] * 2
    for adapter in ADAPTERS:
        merged, answers = agreement.load_reference(folder / adapter / "merged"), completions[adapter]
        each = [agreement.compare(merged, [answer]) for answer in answers]
        whole = agreement.compare(merged, answers)
        print(
            f"{name}, {adapter}: {whole}",
            [(len(a.prompt), round(e.gap, 4)) for a, e in zip(answers, each, strict=True)],
        )
        assert agreement.compare(base, answers).gap > 0.2, "the adapter is too weak to show"
        if ON_GPU:
            assert whole.gap <= 2 * without.gap
            assert max(one.gap for one in each) <= 3 * without.gap
        else:
            assert whole.equal_tokens == whole.tokens
            assert whole.worst_gap < 1e-4


@pytest.mark.parametrize("name", ["dense"])
def test_a_step_without_adapters_still_expands_its_prefills(name, outcome):
    assert outcome(name)[2] > 0
