"""A flag that names us is used or refused, never ignored."""

from typing import Any

from mla_vllm import BACKENDS, NAME, SPARSE_NAME, rules

PREFILL_FLAG = "mla_prefill_backend from --attention-config"


def check_config(config: Any) -> None:
    """Refuses what the config alone decides, before any weights are read."""
    model, name = config.model_config, config.attention_config.backend.name
    for reason in rules.model_refusals(model.architecture, model.use_mla, name):
        raise ValueError(reason)
    if model.architecture in rules.HOPPER_MODELS:
        from mla_vllm.backend import refusals

        for reason in refusals.of_a_hopper_model(config):
            raise ValueError(reason)


def prepare_layers(config: Any) -> None:
    """Rebinds what a worker meets while it builds the model, before any layer asks for its backend."""
    from vllm import envs

    model = config.model_config
    is_sparse = hasattr(model.hf_text_config, "index_topk")
    if not (is_sparse or envs.VLLM_BATCH_INVARIANT):  # The backend can then wait until the worker has its device.
        return
    from mla_vllm import versions
    from mla_vllm.backend import hooks, indexer

    if envs.VLLM_BATCH_INVARIANT:
        versions.install(hooks.INVARIANCE_HOOKS)
    if model.architecture in rules.COMPRESSED_MODELS:
        versions.install(hooks.V4_HOOKS if model.architecture == rules.V4 else hooks.V41_HOOKS)
    elif is_sparse and indexer.is_needed():
        indexer.install()


def check_layers(config: Any, names: set[str], draft_names: set[str], prefill: bool) -> None:
    """Some layer of this worker must have taken each backend named, and with `prefill` our prefill backend."""
    from vllm.config import get_layers_from_vllm_config
    from vllm.distributed import get_pp_group
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    found = get_layers_from_vllm_config(config, AttentionLayerBase).values()
    layers = [layer for layer in found if not layer.get_attn_backend().is_ssm()]
    if not layers and config.parallel_config.pipeline_parallel_size > 1:
        return  # A stage of a hybrid model may hold only recurrent layers.
    if get_pp_group().is_last_rank:  # Only that stage has the drafter.
        names = names | draft_names
    used = {layer.get_attn_backend().get_name() for layer in layers}
    model = config.model_config.architecture
    taken = used | {NAME} if SPARSE_NAME in used else used
    for name in sorted(names - taken):
        theirs = f"its layers use {', '.join(sorted(used))}" if used else "it has no attention layers"
        raise ValueError(f"no layer of {model} took {name}; {theirs}: drop --attention-backend {name}")
    prefillers = [layer for layer in layers if _prefill_name(layer) == NAME]
    if prefill and not prefillers:
        raise ValueError(f"no layer of {model} took the prefill backend {NAME}: drop {PREFILL_FLAG}")

    from vllm.logger import init_logger

    from mla_core import settings
    from mla_vllm.backend import hooks, lora

    if SPARSE_NAME in used and model in rules.RIVALS:
        init_logger("vllm.mla_core").warning_once("%s: %s", SPARSE_NAME, rules.RIVALS[model])
    if SPARSE_NAME in used and (size := settings.page_size()):  # Beside an indexer, vLLM asks for no preference.
        config.cache_config.block_size, config.cache_config.user_specified_block_size = size, True
    for layer in layers:
        if layer.get_attn_backend().get_name() in BACKENDS:
            hooks.adapt(layer)
        elif layer in prefillers and lora.is_adapted(layer):
            raise ValueError(
                f"{layer.get_attn_backend().get_name()} would have the prefill backend {NAME} drop a LoRA on "
                f"kv_b_proj: use --attention-backend {NAME}, or {lora.WAY_OUT}"
            )


def _prefill_name(layer: Any) -> str | None:
    backend = getattr(layer, "prefill_backend", None)
    return backend and backend.get_name()
