"""The vLLM plugin. Every vLLM process loads it, so it registers names and imports nothing of the core."""

import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable
from enum import Enum
from typing import Any

NAME = "MLA_CORE"
SPARSE_NAME = "MLA_CORE_SPARSE"
BACKENDS = {NAME: "mla_vllm.backend.attention.Backend", SPARSE_NAME: "mla_vllm.backend.sparse.SparseBackend"}


def register() -> None:
    """The entry point: names the dense and the sparse attention backend, and the MLA prefill backend."""
    try:
        from vllm.ray import ray_env

        ray_env.DEFAULT_ENV_VAR_PREFIXES.add("MLA_")  # Ray's actors get only the variables that vLLM lists.
        for target, hook in FLAG_HOOKS.items():
            wrap(target, hook)
        for name in BACKENDS:
            _attention_backend(name)
        _prefill_backend()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        from mla_vllm.versions import incompatible

        # Raising would stop vLLM for those who pass no flag, too.
        logging.getLogger("vllm.mla_core").error("%s", incompatible(error))


@functools.cache
def wrap(target: str, hook: Callable[..., Any]) -> None:
    """From now on, a call of `target`, a dotted name under `vllm`, is `hook(original, *arguments)`."""
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(f"vllm.{path}")
    member = inspect.getattr_static(owner, name)
    original = getattr(member, "__func__", member)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, classmethod(call) if isinstance(member, classmethod) else call)


def is_from(layer: object, module: str) -> bool:
    """Whether a layer's class, or a base of it, is in `module`, a dotted name under `vllm`. That is not imported."""
    return any(cls.__module__ == f"vllm.{module}" for cls in type(layer).__mro__)


def _after_configuring(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = create(*args, **kwargs)
    if is_ours(config.attention_config.backend):
        from mla_vllm import flag

        flag.check_config(config)
    return config


def _before_loading(start: Callable[..., None], worker: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    start(worker, vllm_config, *args, **kwargs)
    if _names(vllm_config):
        from mla_vllm import flag

        flag.prepare_layers(vllm_config)


def _after_loading(settle_page_size: Callable[..., None], *args: Any) -> None:
    """Each worker settles its page size once its layers exist, and before it measures their memory."""
    config = args[-1]
    names, drafter = _names(config), config.speculative_config
    draft_names = {drafter.attention_backend.name} if drafter and is_ours(drafter.attention_backend) else set()
    prefill = is_ours(config.attention_config.mla_prefill_backend)
    if names or draft_names or prefill:
        from mla_vllm import flag

        flag.check_layers(config, names, draft_names, prefill)
    settle_page_size(*args)


def _for_the_layer(
    select: Callable[..., Any], backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """vLLM wants another class for a sparse layer than for a dense one. MLA_CORE stands for whichever fits."""
    if backend is not None and backend.name == NAME and attn_selector_config.use_sparse:
        backend = _attention_backend(SPARSE_NAME)
    return select(backend, attn_selector_config, *args, **kwargs)


# These act before the backend is imported, which a model with kernels of its own never does. Without a flag that
# names us, they only pass the call on.
FLAG_HOOKS: dict[str, Callable[..., Any]] = {
    "engine.arg_utils.EngineArgs.create_engine_config": _after_configuring,
    "v1.attention.selector._cached_get_attn_backend": _for_the_layer,
    "v1.worker.worker_base.WorkerBase.__init__": _before_loading,
    "platforms.interface.Platform.update_block_size_for_backend": _after_loading,
}


def is_ours(backend: Enum | None) -> bool:
    return backend is not None and backend.name in BACKENDS


def _names(config: Any) -> set[str]:
    """Those of our backends that are named for the model's own layers."""
    attention = config.attention_config
    return {backend.name for backend in filter(is_ours, (attention.backend, *attention.backend_per_kind.values()))}


def _attention_backend(name: str) -> Enum:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if name not in AttentionBackendEnum.__members__:
        register_backend(name, BACKENDS[name])
        # A spawned engine unpickles its config before it loads plugins, so the pickle must register the name.
        AttentionBackendEnum[name].__reduce_ex__ = lambda protocol: (_attention_backend, (name,))
    return AttentionBackendEnum[name]


def _prefill_backend() -> Enum:
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

    if NAME not in MLAPrefillBackendEnum.__members__:
        register_mla_prefill_backend(NAME, "mla_vllm.backend.prefill.PrefillBackend")
        MLAPrefillBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_prefill_backend, ())
    return MLAPrefillBackendEnum[NAME]
