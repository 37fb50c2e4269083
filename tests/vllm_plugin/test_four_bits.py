"""`--kv-cache-dtype nvfp4_ds_mla` for DeepSeek-V3.2 and GLM-5: what it costs in accuracy, and what it gains in room."""

import functools

import pytest
import torch

pytest.importorskip("transformers")

import transformers

import mla_core as mla
from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.models import agreement, checkpoints
from mla_core.reference import cache as stored
from tests.vllm_plugin import drafts, sparse_engines
from tests.vllm_plugin.engines import REFERENCE, Engine
from tests.vllm_plugin.sparse_engines import DRAFTS, PADDED

pytestmark = pytest.mark.slow

FOUR_BITS = {"kv_cache_dtype": "nvfp4_ds_mla"}
ENGINES = {
    "glm-5": Engine("glm-5", FOUR_BITS, REFERENCE | PADDED),
    "v3.2-mtp": Engine("v3.2-mtp", FOUR_BITS | DRAFTS),
}
each = pytest.mark.parametrize("name", ["glm-5", pytest.param("v3.2-mtp", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def started(request, pool, tmp_path_factory):
    """The checkpoint and the job of each selected engine. They run side by side."""
    tests = [item for item in request.session.items if item.path == request.path and "name" in item.fixturenames]
    jobs = {}
    for name in {test.callspec.params["name"] for test in tests} & (ENGINES.keys() if ON_GPU else {"glm-5"}):
        engine, folder = ENGINES[name], tmp_path_factory.mktemp(f"four-bits-{name}-")
        model = sparse_engines.CHECKPOINTS[engine.checkpoint](folder)
        job = sparse_engines.run, engine, model, folder
        jobs[name] = model, pool.submit(vllm_engine.run, *job, log=folder / "log", variables=engine.variables)
    return jobs


def with_rounded_keys(model, form):
    """transformers' model, whose keys go through a cache of that format."""
    reference, spec = agreement.load_reference(model), mla.CacheSpec(dtype=torch.float8_e4m3fn, format=form)

    def round_and_expand(expand, latent, rope):
        parts = stored.decode(spec, stored.encode(spec, torch.cat([latent, rope], -1)[0, 0]))
        return expand(*(part[None, None] for part in parts))

    for layer in reference.model.layers:
        layer.self_attn.expand_kv = functools.partial(round_and_expand, layer.self_attn.expand_kv)
    return reference


@each
def test_answers_lose_no_more_than_the_format_does(name, started):
    model, completions = started[name][0], started[name][1].result().completions
    exact, rounded = agreement.load_reference(model), with_rounded_keys(model, "nvfp4_ds_mla")
    ours, to_rounded = (agreement.compare(reference, completions) for reference in (exact, rounded))
    four_bits, fp8 = (
        agreement.compare(exact, agreement.replay(reference, completions)).gap
        for reference in (rounded, with_rounded_keys(model, "fp8_ds_mla"))
    )
    print(f"{name}: {ours}, and {to_rounded.gap:.2g} from rounded keys; formats alone: {four_bits:.2g}, FP8 {fp8:.2g}")
    assert ours.gap <= 1.5 * four_bits
    assert to_rounded.gap < (0.7 if ON_GPU else 0.1) * four_bits  # In bfloat16 some keys round the other way.


@each
def test_the_cache_has_352_bytes_a_token(name, started):
    outcome = started[name][1].result()
    assert (outcome.facts["token_bytes"], outcome.facts["prefill_backends"]) == ({352}, set())
    assert outcome.completions[4].cached_tokens > 0
    if ON_GPU:
        assert (outcome.facts["graphs"], outcome.late_kernels) == ("FULL_AND_PIECEWISE", {})
    if "speculative_config" in ENGINES[name].options:
        drafts.assert_accepted_at_every_depth(name, outcome.accepted_drafts)


def tokens_that_fit(model, cache_dtype):
    llm = sparse_engines.start(model, kv_cache_dtype=cache_dtype, load_format="dummy", enforce_eager=True)
    cache = llm.llm_engine.vllm_config.cache_config
    return cache.num_gpu_blocks * cache.block_size


@pytest.mark.hopper
def test_more_tokens_fit_in_the_shape_of_glm_5_2(pool, tmp_path):
    """78 layers, of which one in four has an indexer. The other sizes do not touch the cache."""
    sizes = checkpoints.SIZES | {"num_hidden_layers": 78, "first_k_dense_replace": 78, "q_lora_rank": 128}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "index_topk_freq": 4}
    transformers.GlmMoeDsaConfig(**sizes, architectures=["GlmMoeDsaForCausalLM"]).save_pretrained(tmp_path)
    jobs = [
        pool.submit(vllm_engine.run, tokens_that_fit, tmp_path, name, log=tmp_path / f"{name}.log")
        for name in ("fp8_ds_mla", "nvfp4_ds_mla")
    ]
    fp8, four_bits = (job.result() for job in jobs)
    print(f"{four_bits} tokens against {fp8}: {four_bits / fp8:.3f}x")
    assert four_bits >= 1.7 * fp8
