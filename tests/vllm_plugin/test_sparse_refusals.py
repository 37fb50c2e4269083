"""What the sparse backend cannot do stops start-up with the reason and the way out."""

import functools
import pickle

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from ci.models import checkpoints
from tests.vllm_plugin import info, sparse_engines

pytestmark = pytest.mark.slow

DROP = "drop --attention-backend"
BLOCK_SIZE = "block_size not supported: give a --block-size or MLA_PAGE_SIZE that is a multiple of 64"
# Variables, what vLLM says of the layer, and how the one reason begins.
REFUSALS = {
    "--block-size": ({}, {"block_size": 16}, BLOCK_SIZE),
    "MLA_PAGE_SIZE": ({"MLA_PAGE_SIZE": "96"}, {}, BLOCK_SIZE),
    "layout": ({"MLA_CACHE_LAYOUT": "segmented"}, {}, "MLA_CACHE_LAYOUT is segmented, but the layers of DeepseekV32"),
    "e5m2": ({}, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported: use --kv-cache-dtype auto, "),
    "float16": ({}, {"kv_cache_dtype": "fp8_ds_mla", "dtype": torch.float16}, "the model is float16, but vLLM unpacks"),
    "float16 and fp8": (
        {},
        {"kv_cache_dtype": "fp8", "dtype": torch.float16},
        "the model is float16, but vLLM unpacks",
    ),
    "DCP": ({}, {"use_dcp": True}, "DCP not supported: drop --decode-context-parallel-size"),
    "PCP": ({}, {"use_pcp": True}, "PCP not supported: drop --prefill-context-parallel-size"),
    "invariance": ({}, {"use_batch_invariant": True, "top_k": 6144}, "index_topk is 6144, and vLLM keeps no order"),
    "FP8 query": (
        {"VLLM_BATCH_INVARIANT": "1", "MLA_FP8_QUERY": "on"},
        {"kv_cache_dtype": "fp8_e4m3"},
        "MLA_FP8_QUERY is on, but beside the core's indexer",
    ),
    "index keys": ({"VLLM_BATCH_INVARIANT": "1"}, {"keys": "mxfp4"}, "indexer_kv_dtype is mxfp4, but the core's"),
    "HiSparse": ({}, {"use_hisparse": True}, "HiSparse not supported: drop hisparse_config"),
    "sinks": ({}, {"has_sink": True}, f"attention sinks not supported: {DROP}"),
    "window": ({}, {"has_sliding_window": True}, f"sliding window not supported: {DROP}"),
    "draft block": ({}, {"use_non_causal": True}, "non-causal attention not supported: give the drafter its own"),
    "Turing": ({}, {"major": 7}, f"compute capability not supported: {DROP}"),
    "unread model": ({}, {"architecture": "KimiLinearForCausalLM"}, "the sparse layers of KimiLinearForCausalLM may"),
    "Kimi K3.1": ({}, {"architecture": "KimiK31ForConditionalGeneration"}, "MLA_CORE does not serve KimiK31ForCond"),
    "top-k": ({}, {"top_k": 200}, "index_topk is 200, but vLLM needs a multiple of 128: change it with --hf-overrides"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.sparse(tmp_path_factory.mktemp("v3.2"))


@pytest.fixture(scope="module")
def reasons(pool, model):
    return vllm_engine.run(find_reasons, model, log=model / "log")


def find_reasons(model):
    """Asks as vLLM does. Most of these options would fail for other reasons before a CPU engine met the backend."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from mla_vllm.backend.sparse import SparseBackend

    config = EngineArgs(str(model), **vllm_engine.OPTIONS).create_engine_config()
    usual = AttentionSelectorConfig(576, config.model_config.dtype, "auto", None, use_mla=True, use_sparse=True)

    def reasons(variables, major=9, architecture="DeepseekV32ForCausalLM", top_k=2048, keys="auto", **options):
        config.model_config._architecture, config.model_config.hf_text_config.index_topk = architecture, top_k
        config.attention_config.indexer_kv_dtype = keys
        with set_current_vllm_config(config), pytest.MonkeyPatch.context() as patch:
            for variable in variables.items():
                patch.setenv(*variable)
            options = usual._replace(**options)._asdict()
            return SparseBackend.validate_configuration(device_capability=DeviceCapability(major, 0), **options)

    return {case: reasons(variables, **options) for case, (variables, options, _) in REFUSALS.items()}


@pytest.mark.parametrize("case", REFUSALS)
def test_there_is_one_reason_and_a_way_out(case, reasons):
    (reason,) = reasons[case]
    assert reason.startswith(REFUSALS[case][2])


@pytest.mark.parametrize("case", ["MLA_PAGE_SIZE", "layout", "float16 and fp8", "unread model", "Kimi K3.1", "top-k"])
def test_info_gives_the_same_reason(case, reasons, model):
    variables, options, _ = REFUSALS[case]
    changes = {"architectures": [options.get("architecture", "DeepseekV32ForCausalLM")]}
    changes |= {"index_topk": options.get("top_k", 2048), "dtype": str(options.get("dtype"))}
    dtype = torch.float8_e4m3fn if "kv_cache_dtype" in options else None
    info.assert_refuses("vLLM", model, changes, variables, reasons[case][0], dtype=dtype)


def start(model, backend):
    sparse_engines.start(model, attention_backend=backend)


def test_the_sparse_name_points_a_dense_model_to_the_other(pool, checkpoint, tmp_path):
    with pytest.raises(ValueError, match="non-sparse not supported: use --attention-backend MLA_CORE, which"):
        vllm_engine.run(start, checkpoint("deepseek"), "mla_core_sparse", log=tmp_path / "log")


def pickled_name():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    import mla_vllm

    mla_vllm.register()
    return pickle.dumps(AttentionBackendEnum["MLA_CORE_SPARSE"])


def unpickle_before_any_plugin(pickled):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    assert "MLA_CORE_SPARSE" not in AttentionBackendEnum.__members__
    return pickle.loads(pickled).get_class().get_name()


def test_the_name_reaches_the_engine_that_a_server_spawns(pool, tmp_path):
    run = functools.partial(vllm_engine.RUNNER._replace(prepare=None).run, log=tmp_path / "log")
    assert run(unpickle_before_any_plugin, run(pickled_name)) == "MLA_CORE_SPARSE"
