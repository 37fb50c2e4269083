"""`mla-core info` on each checkpoint that the engine tests start, with that engine's ranks, cache and drafts.

Those tests hold the real engines to their `FACTS`, and these hold the advice to the same, so no engine starts twice.
"""

import functools

import pytest

pytest.importorskip("transformers")

from mla_core import advice, checkpoint
from mla_core.runtime.checks import FP8
from mla_core.testing.offline import GPUS
from mla_core.testing.older_gpu import OLDER
from tests.sglang_plugin import engines as sglang_dense
from tests.sglang_plugin import families
from tests.sglang_plugin import models as sglang_models
from tests.sglang_plugin import sparse_engines as sglang_sparse
from tests.sglang_plugin import v4_engines as sglang_v4
from tests.vllm_plugin import models, test_engines, test_sparse, test_v4

pytestmark = pytest.mark.slow

VLLM = {
    "dense": (test_engines, models.CHECKPOINTS),
    "sparse": (test_sparse, test_sparse.CHECKPOINTS),
    "v4": (test_v4, test_v4.CHECKPOINTS),
}
SGLANG = {
    "dense": (sglang_dense.ENGINES, sglang_models.CHECKPOINTS | families.CHECKPOINTS),
    "sparse": (sglang_sparse.ENGINES, sglang_sparse.CHECKPOINTS),
}
# `--dtype fp8` stands for the engine's `fp8`. A sparse model's other formats have no option.
UNNAMED = ("fp8_e4m3", "nvfp4_ds_mla")


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    model = functools.cache(lambda make: checkpoint.read_model(make(tmp_path_factory.mktemp("model"))))

    def serving(engine, make, ranks, options, drafts, gpu=GPUS["sm90"]):
        dtype = FP8 if "fp8" in options.get("kv_cache_dtype", "") else None
        verdict = next(one for one in advice.verdicts(model(make), gpu, ranks, dtype, drafts) if one.engine == engine)
        assert not verdict.advice.refusals
        return verdict.serving

    return serving


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in VLLM for name in VLLM[kind][0].ENGINES])
def test_vllm(kind, name, serving):
    tests, makers = VLLM[kind]
    engine, facts = tests.ENGINES[name], tests.FACTS.get(name, {})
    options = (models.OPTIONS.get(engine.checkpoint, {}) if kind == "dense" else {}) | engine.options
    drafts = options.get("speculative_config", {}).get("num_speculative_tokens", 0)
    gpu = OLDER.get(f"sm{engine.poses_as}", GPUS["sm90"])
    got = serving("vLLM", makers[engine.checkpoint], options.get("tensor_parallel_size", 1), options, drafts, gpu)
    told = {"heads": {got.heads}}
    if options.get("kv_cache_dtype") not in UNNAMED:
        told["token_bytes"] = {got.spec.stored_width * got.spec.dtype.itemsize}
    assert all(facts[fact] == told[fact] for fact in told.keys() & facts.keys()), (told, facts)


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in SGLANG for name in SGLANG[kind][0]])
def test_sglang(kind, name, serving):
    engines, makers = SGLANG[kind]
    options, make = engines[name].options, makers[engines[name].checkpoint]
    got = serving("SGLang", make, options.get("tp_size", 1), options, options.get("speculative_num_steps", 0))
    assert (got.top_k is not None) == (kind == "sparse")


@pytest.mark.parametrize("engine", sglang_v4.ENGINES.values(), ids=sglang_v4.ENGINES)
def test_sglang_v4(engine, serving):
    make = functools.partial(engine.checkpoint)  # The engine itself has no hash.
    got = serving("SGLang", make, 1, engine.options, engine.options.get("speculative_num_steps", 0))
    assert (got.heads, got.top_k, got.spec.stored_width) == (engine.heads, engine.top_k, 584)
