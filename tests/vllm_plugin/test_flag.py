"""The flag is used or refused, never ignored, and its settings reach every worker."""

import functools
import json

import pytest

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from mla_core.testing.offline import GPUS
from tests.vllm_plugin import info, models

pytestmark = pytest.mark.slow

STOCK = {"attention_backend": "TRITON_MLA", "dtype": "float16"}
OUR_PREFILL = {"mla_prefill_backend": "MLA_CORE"}
# Variables, options and the error, for flags that only the loaded layers can refuse.
UNUSED = {
    "attention": (
        {},
        {"dtype": "float16", "attention_config": {"backend_per_kind": {"mla_attention": "TRITON_MLA"}}},
        "no layer of DeepseekV3ForCausalLM took MLA_CORE; its layers use TRITON_MLA: drop --attention-backend MLA_CORE",
    ),
    "one kind of layer": (
        {},
        STOCK | {"attention_config": {"backend_per_kind": {"sliding_window_mla": "MLA_CORE"}}},
        "no layer of DeepseekV3ForCausalLM took MLA_CORE",
    ),
    "prefill": (
        {"VLLM_MLA_DISABLE": "1"},
        STOCK | {"attention_backend": "TRITON_ATTN", "attention_config": OUR_PREFILL},
        "no layer of DeepseekV3ForCausalLM took the prefill backend MLA_CORE: drop mla_prefill_backend",
    ),
    "prefill without its adapters": (
        {},
        STOCK | {"attention_config": OUR_PREFILL, "enable_lora": True},
        "TRITON_MLA would have the prefill backend MLA_CORE drop a LoRA on kv_b_proj: use --attention-backend MLA_CORE",
    ),
}


@pytest.mark.parametrize("case", UNUSED)
def test_a_flag_that_no_layer_took_stops_start_up(case, pool, checkpoint, tmp_path):
    variables, options, message = UNUSED[case]
    start = functools.partial(vllm_engine.start, checkpoint("deepseek"), **options)
    with pytest.raises(ValueError, match=message):
        vllm_engine.run(start, log=tmp_path / "log", variables=variables)


V4, V41, GLM_FLASH = "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM", "Glm5NextForConditionalGeneration"
# What differs from a DeepSeek-V4 on Hopper, and the error.
BY_THE_CONFIG = {
    "served": ({}, None),
    "V4.1 in four bits": ({"architecture": V41, "cache_config.cache_dtype": "nvfp4_ds_mla"}, None),
    "Hy4-Flash": ({"architecture": "HYV4FlashForCausalLM"}, "choose their own attention kernels, so none would use"),
    "Dots3Note": ({"architecture": "Dots3NoteForCausalLM"}, "choose their own attention kernels, so none would use"),
    "Hy4": ({"architecture": "HYV4ForCausalLM"}, "does not serve HYV4ForCausalLM, which has sinks"),
    "Mistral": ({"architecture": "MistralLarge4ForCausalLM"}, "does not serve MistralLarge4ForCausalLM, which has"),
    "images": ({"architecture": "DeepseekV4ForConditionalGeneration"}, "which has windows that widen over images"),
    "A100": ({"gpu": 80}, f"{V4} needs Hopper, since vLLM's hyper-connections, indexer and output projection need"),
    "V4.1 on an A100": ({"architecture": V41, "gpu": 80}, "a layer for the A100 that takes no backend: drop"),
    "GLM on Ada": ({"architecture": GLM_FLASH, "gpu": 89}, "needs Hopper, since vLLM's pooled indexer needs DeepGEMM"),
    "Blackwell": ({"gpu": 100}, "only on Hopper, and this is sm100: drop --attention-backend"),
    "four bits": ({"cache_config.cache_dtype": "nvfp4_ds_mla"}, "has no 4-bit format: use --kv-cache-dtype auto"),
    "DCP": ({"parallel_config.decode_context_parallel_size": 2}, "drop --decode-context-parallel-size"),
    "PCP": ({"parallel_config.prefill_context_parallel_size": 2}, "drop --prefill-context-parallel-size"),
    "invariance": ({"VLLM_BATCH_INVARIANT": "1"}, "keeps no order among its keys: unset VLLM_BATCH_INVARIANT"),
    "its own pages": ({"MLA_PAGE_SIZE": "256"}, None),
    "other pages": ({"MLA_PAGE_SIZE": "64"}, f"MLA_PAGE_SIZE is 64, but {V4} has pages of 256: leave it out"),
    "layout": ({"MLA_CACHE_LAYOUT": "segmented"}, "may expect plain pages: unset MLA_CACHE_LAYOUT"),
}


def errors_of_configs(deepseek_v4):
    """A real DeepSeek-V4's config changed as each case says, and then on Ampere under each flag."""
    from vllm import EngineArgs, ModelRegistry
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    from mla_vllm import flag

    def pose_as(gpu):
        type(current_platform).get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*divmod(gpu, 10)))

    def error(job, gpu):
        pose_as(gpu)
        try:
            job()
        except ValueError as refusal:
            return str(refusal)

    def configure(backend):
        options = vllm_engine.OPTIONS | {"attention_backend": backend, "dtype": "bfloat16"}
        return EngineArgs(str(deepseek_v4), **options).create_engine_config()

    def changed(architecture=V4, gpu=90, **settings):
        assert architecture in ModelRegistry.models
        config.model_config._architecture = architecture
        with pytest.MonkeyPatch.context() as patch:
            for name, value in settings.items():
                part, _, field = name.partition(".")
                patch.setattr(getattr(config, part), field, value) if field else patch.setenv(name, value)
            return error(functools.partial(flag.check_config, config), gpu)

    vllm_engine.load_classes(V4)
    pose_as(90)
    config = configure("MLA_CORE")
    errors = {case: changed(**changes) for case, (changes, _) in BY_THE_CONFIG.items()}
    return errors, [error(functools.partial(configure, name), gpu=86) for name in ("MLA_CORE", "mla_core_sparse")]


def test_what_the_config_rules_out_is_refused_before_any_weights_are_read(pool, tmp_path):
    import transformers

    config = json.loads(transformers.DeepseekV4Config(architectures=[V4]).to_json_string())
    model = models.write(tmp_path / "model", config)
    errors, by_flag = vllm_engine.run(errors_of_configs, model, log=tmp_path / "log")
    assert by_flag == [errors["A100"]] * 2
    for case, (changes, words) in BY_THE_CONFIG.items():
        assert errors[case] is None if words is None else words in errors[case], (case, errors[case])
        if words and changes.keys() <= {"architecture", "gpu", "MLA_PAGE_SIZE", "MLA_CACHE_LAYOUT"}:
            variables = {name: value for name, value in changes.items() if name.isupper()}
            named, gpu = {"architectures": [changes.get("architecture", V4)]}, GPUS[f"sm{changes.get('gpu', 90)}"]
            info.assert_refuses("vLLM", model, named, variables, errors[case], gpu=gpu)


def configure_minicpm3(model):
    from vllm import EngineArgs

    vllm_engine.load_classes("MiniCPM3ForCausalLM")
    EngineArgs(str(model), **vllm_engine.OPTIONS).create_engine_config()


def test_a_latent_that_vllm_does_not_cache_is_refused(pool, tmp_path):
    import transformers

    transformers.MiniCPM3Config(architectures=["MiniCPM3ForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="MiniCPM3ForCausalLM runs without MLA here") as refusal:
        vllm_engine.run(configure_minicpm3, tmp_path, log=tmp_path / "log")
    info.assert_refuses("vLLM", tmp_path, {}, {}, str(refusal.value))


def products_by_batch_size(model):
    """Whether DeepSeek-V3's first projection would choose its kernel by the batch, before and after a worker starts."""
    import torch
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.models import deepseek_v2
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.worker_base import WorkerBase

    def chooses():
        with pytest.MonkeyPatch.context() as patch, torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
            for name in ("is_cuda", "is_device_capability"):
                patch.setattr(deepseek_v2.current_platform, name, lambda *unused: True)
            return deepseek_v2.DeepSeekV2FusedQkvAProjLinear(7168, [1536, 576])._use_min_latency_gemm

    config = EngineArgs(str(model), **vllm_engine.OPTIONS).create_engine_config()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{model}/rendezvous", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        before = chooses()
        WorkerBase(config, 0, 0, "")
        return before, chooses()


def test_batch_invariance_reaches_the_projection_before_attention(pool, checkpoint, tmp_path):
    variables, model = {"VLLM_BATCH_INVARIANT": "1"}, checkpoint("deepseek")
    assert vllm_engine.run(products_by_batch_size, model, log=tmp_path / "log", variables=variables) == (True, False)


def variables_for_ray():
    from vllm import plugins
    from vllm.ray.ray_env import get_env_vars_to_copy

    plugins.load_general_plugins()
    return get_env_vars_to_copy()


def test_the_settings_are_copied_to_rays_actors(pool, tmp_path):
    variables = {
        "MLA_CACHE_LAYOUT": "shuffled",
        "MLA_PAGE_SIZE": "32",
        "MLA_FP8_QUERY": "on",
        "MLA_KERNELS": "portable",
    }
    assert variables.keys() <= vllm_engine.run(variables_for_ray, log=tmp_path / "log", variables=variables)
