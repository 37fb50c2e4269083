"""Which releases of vLLM the backend accepts. It subclasses internals, which any release may change."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from mla_vllm import wrap

TESTED = "0.36.0"
# These import much of their model, and libraries that not every platform has. `layer_class` checks them.
OF_ONE_MODEL = ("compressed", "deepseek_v4", "deepseek_v41")
LAYER_METHODS = ("forward_mqa", "get_padded_num_q_heads")


def incompatible(cause: object) -> ImportError:
    from vllm import __version__

    return ImportError(
        f"MLA_CORE works with vLLM {TESTED}, but not with {__version__} ({cause}): "
        f"install vllm=={TESTED} or drop the flag"
    )


def check() -> None:
    """Another release, older or newer, is refused if it lacks a name that we use or wants a method that we lack."""
    from vllm import __version__
    from vllm.logger import init_logger

    if __version__.partition("+")[0] == TESTED:
        return
    importlib.import_module("mla_core")  # What stops this import is not vLLM's doing.
    try:
        classes = _classes()
    except (ImportError, AttributeError) as error:
        raise incompatible(error) from error
    for cls in filter(inspect.isabstract, classes):
        raise incompatible(f"{cls.__name__} lacks {', '.join(sorted(vars(cls)['__abstractmethods__']))}")
    init_logger("vllm.mla_core").warning_once(
        "MLA_CORE was tested with vLLM %s, and this is %s: run `mla-core check`, and compare some answers with those "
        "of vLLM's own backend",
        TESTED,
        __version__,
    )


def layer_class(name: str) -> type:
    """A layer of ours, as `module:class` under the backend. vLLM must still have the methods that it replaces."""
    try:
        cls = pkgutil.resolve_name(f"mla_vllm.backend.{name}")
        theirs = next(base for base in cls.__mro__ if base.__module__.startswith("vllm."))
        for method in LAYER_METHODS:
            getattr(theirs, method)
    except (ImportError, AttributeError) as error:
        raise incompatible(error) from error
    return cls


def _classes() -> list[type]:
    """Imports what any model may need of the backend."""
    backend = importlib.import_module("mla_vllm.backend")
    found = (module.name for module in pkgutil.iter_modules(backend.__path__))
    names = [f"{backend.__name__}.{name}" for name in found if name not in OF_ONE_MODEL]
    members = [(name, vars(importlib.import_module(name)).values()) for name in names]
    return [cls for name, own in members for cls in own if inspect.isclass(cls) and cls.__module__ == name]


def install(hooks: dict[str, Callable[..., Any]]) -> None:
    """Wraps each of vLLM's names. One that this release lacks stops start-up."""
    for target, hook in hooks.items():
        try:
            wrap(target, hook)
        except (ImportError, AttributeError) as error:
            raise incompatible(error) from error
