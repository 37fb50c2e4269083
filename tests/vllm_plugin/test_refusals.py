"""What would give wrong tokens, or cannot work, stops start-up with the reason and the way out."""

import functools
import os

import pytest

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from tests.vllm_plugin import info

pytestmark = pytest.mark.slow

SEGMENTED = {"MLA_CACHE_LAYOUT": "segmented"}
SHUFFLED = {"MLA_CACHE_LAYOUT": "shuffled"}
CONNECTOR = {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}}

REFUSALS = {
    "unknown layout": ({"MLA_CACHE_LAYOUT": "tiled"}, {}, "MLA_CACHE_LAYOUT is 'tiled'; it must be one of plain, "),
    "page size in words": ({"MLA_PAGE_SIZE": "big"}, {}, "MLA_PAGE_SIZE is 'big'; it must be a whole number"),
    "unknown query setting": ({"MLA_FP8_QUERY": "maybe"}, {}, "MLA_FP8_QUERY is 'maybe'; it must be one of auto, "),
    "variable off the layout": (SHUFFLED | {"MLA_PAGE_SIZE": "24"}, {}, "MLA_PAGE_SIZE is 24, but the shuffled layout"),
    "flag off the layout": (SHUFFLED, {"block_size": 24}, "--block-size is 24, but the shuffled layout needs a multi"),
    "two page sizes": ({"MLA_PAGE_SIZE": "32"}, {"block_size": 64}, "is 32, but --block-size is 64: give only one"),
    "connector": (SEGMENTED, CONNECTOR, "KV connectors and offload expect plain pages: unset MLA_CACHE_LAYOUT"),
    "offload": (SHUFFLED, {"kv_offloading_size": 1}, "KV connectors and offload expect plain pages: unset MLA_CACHE"),
    "FP8 prefill": (
        SEGMENTED,
        {"attention_config": {"use_prefill_query_quantization": True}},
        "FP8 prefill reads plain pages: unset MLA_CACHE_LAYOUT",
    ),
    "unread model": (
        SEGMENTED,
        {"hf_overrides": {"architectures": ["DeepseekForCausalLM"]}},
        "the layers of DeepseekForCausalLM may expect plain pages: unset MLA_CACHE_LAYOUT",
    ),
    "cache format": ({}, {"kv_cache_dtype": "fp8_e5m2"}, "not supported: use --kv-cache-dtype auto or fp8"),
    "no MLA": ({"VLLM_MLA_DISABLE": "1"}, {}, "non-MLA not supported: drop --attention-backend MLA_CORE"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_start_up_is_refused(case, pool, checkpoint, tmp_path):
    variables, options, message = REFUSALS[case]
    start = functools.partial(vllm_engine.start, checkpoint("deepseek"), **options)
    with pytest.raises(ValueError, match=message) as refusal:
        vllm_engine.run(start, log=tmp_path / "log", variables=variables)
    if changes := options.get("hf_overrides"):
        info.assert_refuses("vLLM", checkpoint("deepseek"), changes, variables, str(refusal.value))


def reasons_for_what_needs_gpus(model):
    """These options would be dropped, or fail for other reasons, before a CPU engine met the backend."""
    from vllm import EngineArgs
    from vllm.config import CUDAGraphMode, set_current_vllm_config
    from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper as Wrapper
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from mla_vllm.backend.attention import Backend

    config = EngineArgs(str(model), **vllm_engine.OPTIONS).create_engine_config()

    def reasons(cache="auto", **options):
        options = AttentionSelectorConfig(576, config.model_config.dtype, cache, None, use_mla=True, **options)
        with set_current_vllm_config(config):
            return Backend.validate_configuration(device_capability=DeviceCapability(9, 0), **options._asdict())

    config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = True
    found = {name: reasons(**{name: True}) for name in ("use_pcp", "has_sliding_window")}
    found["beside a sparse model"] = reasons("fp8_ds_mla")
    found["plain"] = reasons(use_kv_connector=True, use_dcp=True, use_non_causal=True, use_batch_invariant=True)
    architecture, config.model_config._architecture = config.model_config.architecture, "KimiLinearForCausalLM"
    found["Kimi in FP8"] = reasons("fp8")
    config.model_config._architecture = architecture
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    os.environ["MLA_KERNELS"] = "torch"
    found["references"] = reasons()
    os.environ.update(SEGMENTED, MLA_KERNELS="auto")
    found["compile pass"] = reasons()
    config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
    config.parallel_config.decode_context_parallel_size = 2
    found["context parallel"] = reasons(use_dcp=True)
    config.parallel_config.decode_context_parallel_size = 1
    Wrapper.register_oot(type("Other", (Wrapper,), {}), name=Wrapper.__name__)
    return found | {"other plugin": reasons()}


def test_refusals_of_what_needs_gpus(pool, checkpoint, tmp_path):
    assert vllm_engine.run(reasons_for_what_needs_gpus, checkpoint("deepseek"), log=tmp_path / "log") == {
        "plain": [],
        "references": ["MLA_KERNELS is torch, which a CUDA graph cannot hold: add --enforce-eager"],
        "use_pcp": ["PCP not supported: drop --prefill-context-parallel-size"],
        "beside a sparse model": [
            "kv_cache_dtype not supported: fp8_ds_mla is for sparse layers, so use --kv-cache-dtype auto or fp8_e4m3 "
            'or, if only the drafter is dense, give it its own "kv_cache_dtype" in --speculative-config'
        ],
        "has_sliding_window": [
            "sliding window not supported: drop --attention-backend MLA_CORE or, if only the drafter has one, "
            'give the drafter its own "attention_backend" in --speculative-config'
        ],
        "context parallel": [
            "MLA_CACHE_LAYOUT is segmented, but prefill under context parallelism gathers plain pages: "
            "unset MLA_CACHE_LAYOUT, or drop --decode-context-parallel-size"
        ],
        "other plugin": [
            "MLA_CACHE_LAYOUT is segmented, but another plugin's MLA layer may expect plain pages: "
            "unset MLA_CACHE_LAYOUT"
        ],
        "Kimi in FP8": [
            "vLLM's Kimi layer prefills over an FP8 cache only on Blackwell: "
            "use --kv-cache-dtype auto, or bfloat16 if the checkpoint asks for FP8"
        ],
        "compile pass": [
            "MLA_CACHE_LAYOUT is segmented, but the compile pass fuse_rope_kvcache_cat_mla writes plain pages: "
            "unset MLA_CACHE_LAYOUT, or turn it off in -cc.pass_config"
        ],
    }
