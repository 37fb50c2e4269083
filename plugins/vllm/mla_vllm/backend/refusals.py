"""What stops start-up. Each refusal gives the reason and the way out."""

from collections.abc import Iterator

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import current_platform

from mla_core import settings
from mla_vllm import rules

DRAFTER = 'give the drafter its own "attention_backend" in --speculative-config'
ONLY_SPARSE = (
    "is for sparse layers, so use --kv-cache-dtype auto or fp8_e4m3 or, if only the drafter is dense, "
    'give it its own "kv_cache_dtype" in --speculative-config'
)
# vLLM's own checks name what is unsupported; these say how to turn it off.
UNSUPPORTED = {
    "DCP not supported": "drop --decode-context-parallel-size",
    "PCP not supported": "drop --prefill-context-parallel-size",
    "HiSparse not supported": "drop hisparse_config from --attention-config",
}
WAYS_OUT = {
    "kv_cache_dtype not supported": "use --kv-cache-dtype auto or fp8",
    **UNSUPPORTED,
    "sliding window not supported": f"drop --attention-backend MLA_CORE or, if only the drafter has one, {DRAFTER}",
    "non-MLA not supported": f"drop --attention-backend MLA_CORE or, if the model has MLA, {DRAFTER}",
}


def with_way_out(reason: str, cache_dtype: str | None) -> str:
    """A sparse model's `fp8` becomes `fp8_ds_mla`, for a dense drafter too."""
    if reason == "kv_cache_dtype not supported" and cache_dtype in ("fp8_ds_mla", rules.FOUR_BITS):
        return f"{reason}: {cache_dtype} {ONLY_SPARSE}"
    return f"{reason}: {WAYS_OUT.get(reason, 'drop --attention-backend MLA_CORE')}"


def page_multiple() -> int:
    return 16 if settings.cache_layout() == "shuffled" else 1


def refusals(config: VllmConfig, dtype: torch.dtype, cache_dtype: str | None) -> Iterator[str]:
    yield from _page_size(config)
    yield from _dtypes(config, dtype, cache_dtype)
    if settings.kernels() == "torch" and config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        yield "MLA_KERNELS is torch, which a CUDA graph cannot hold: add --enforce-eager"
    drafter = config.speculative_config and config.speculative_config.draft_model_config
    models = {model.architecture for model in (config.model_config, drafter) if model}
    yield from rules.layout_refusals(
        settings.cache_layout(), models, current_platform.is_rocm(), _readers_of_rows(config)
    )


def of_a_hopper_model(config: VllmConfig) -> Iterator[str]:
    """DeepSeek-V4's layers never ask their backend what it takes, so the config is judged before they are built."""
    model, parallel, cache_dtype = config.model_config, config.parallel_config, config.cache_config.cache_dtype
    capability = current_platform.get_device_capability()
    arch = f"sm{capability.to_int()}" if capability and not current_platform.is_rocm() else current_platform.device_name
    yield from rules.hopper_refusals(model.architecture, arch, str(model.dtype).removeprefix("torch."), cache_dtype)
    if envs.VLLM_BATCH_INVARIANT:
        yield f"vLLM's indexer for {model.architecture} keeps no order among its keys: unset VLLM_BATCH_INVARIANT"
    yield from rules.fixed_page_refusals(model.architecture, *_chosen_page_size(config))
    used = {
        "DCP not supported": parallel.decode_context_parallel_size > 1,
        "PCP not supported": parallel.prefill_context_parallel_size > 1,
        "HiSparse not supported": config.attention_config.hisparse_config is not None,
    }
    yield from (f"{reason}: {way_out}" for reason, way_out in UNSUPPORTED.items() if used[reason])
    yield from refusals(config, model.dtype, cache_dtype)


def _chosen_page_size(config: VllmConfig) -> tuple[str, int | None]:
    cache = config.cache_config
    if cache.user_specified_block_size:
        return "--block-size", cache.block_size
    return "MLA_PAGE_SIZE", settings.page_size()


def _page_size(config: VllmConfig) -> Iterator[str]:
    (name, size), variable = _chosen_page_size(config), settings.page_size()
    if variable and variable != size:
        yield f"MLA_PAGE_SIZE is {variable}, but --block-size is {size}: give only one of them"
    if size and size % page_multiple():
        yield f"{name} is {size}, but the {settings.cache_layout()} layout needs a multiple of {page_multiple()}"


def _dtypes(config: VllmConfig, dtype: torch.dtype, cache_dtype: str | None) -> Iterator[str]:
    if dtype == torch.float32 and not current_platform.is_cpu():
        yield "the model is float32, which the GPU kernels do not take: use --dtype bfloat16 or float16"
    if cache_dtype in ("fp8", "fp8_e4m3"):
        platform = current_platform.is_device_capability_family(100), str(current_platform.fp8_dtype())
        yield from rules.fp8_refusals(config.model_config.architecture, *platform)


def _readers_of_rows(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if config.kv_transfer_config is not None:
        yield "KV connectors and offload expect", ", or drop --kv-transfer-config and --kv-offloading-size"
    if config.parallel_config.decode_context_parallel_size > 1:
        yield "prefill under context parallelism gathers", ", or drop --decode-context-parallel-size"
    if config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla:
        yield "the compile pass fuse_rope_kvcache_cat_mla writes", ", or turn it off in -cc.pass_config"
    if config.attention_config.use_prefill_query_quantization:
        yield "FP8 prefill reads", ", or drop use_prefill_query_quantization"
    if "MultiHeadLatentAttentionWrapper" in op_registry_oot:
        yield "another plugin's MLA layer may expect", ""
