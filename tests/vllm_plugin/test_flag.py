"""The flag is used or refused, never ignored, and its settings reach every worker."""

import functools
import json

import pytest

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from tests.vllm_plugin import models

pytestmark = pytest.mark.slow

OWN_KERNELS = ["DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM", "HYV4FlashForCausalLM", "Dots3NoteForCausalLM"]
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


def errors_of_configs(deepseek_v4):
    """The errors of the configs alone, for a real DeepSeek-V4's under each flag, and then under the others' names."""
    from vllm import EngineArgs, ModelRegistry

    from mla_vllm import flag

    def error(job, *arguments):
        with pytest.raises(ValueError) as refusal:
            job(*arguments)
        return str(refusal.value)

    def configure(backend):
        options = vllm_engine.OPTIONS | {"attention_backend": backend, "dtype": "bfloat16"}
        return EngineArgs(str(deepseek_v4), **options).create_engine_config()

    vllm_engine.load_classes(OWN_KERNELS[0])
    errors, config = [error(configure, name) for name in ("MLA_CORE", "mla_core_sparse")], configure(None)
    config.attention_config.backend = config.attention_config.validate_backend_before("MLA_CORE")
    for name in OWN_KERNELS[1:]:
        assert name in ModelRegistry.models
        config.model_config._architecture = name
        errors.append(error(flag.check_config, config))
    return errors


def test_a_model_with_kernels_of_its_own_is_refused_before_its_weights_are_read(pool, tmp_path):
    import transformers

    config = json.loads(transformers.DeepseekV4Config(architectures=OWN_KERNELS[:1]).to_json_string())
    errors = vllm_engine.run(errors_of_configs, models.write(tmp_path / "model", config), log=tmp_path / "log")
    cases = [(OWN_KERNELS[0], "MLA_CORE"), (OWN_KERNELS[0], "MLA_CORE_SPARSE")]
    assert errors == [
        f"the layers of {model} choose their own attention kernels, so none would use {name}: "
        f"drop --attention-backend {name}"
        for model, name in cases + [(model, "MLA_CORE") for model in OWN_KERNELS[1:]]
    ]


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
