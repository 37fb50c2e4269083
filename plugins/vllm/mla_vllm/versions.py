"""Which releases of vLLM the backend accepts. It subclasses internals, which any release may change."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from packaging.version import Version

TESTED = "0.35.0"


def incompatible(cause: object) -> ImportError:
    from vllm import __version__

    return ImportError(
        f"MLA_CORE works with vLLM {TESTED}, but not with {__version__} ({cause}): "
        f"install vllm=={TESTED} or drop the flag"
    )


def check() -> None:
    """An older release is refused. A newer one gets a warning, and is refused where it no longer fits the backend."""
    from vllm import __version__
    from vllm.logger import init_logger

    if __version__.partition("+")[0] == TESTED:
        return
    # A build from source may not know its number.
    if "dev" not in __version__ and Version(__version__).release < Version(TESTED).release:
        raise incompatible("it is older")
    for cls in _blaming_the_version(_classes)():
        _guard(cls)
    init_logger("vllm.mla_core").warning_once(
        "MLA_CORE was tested with vLLM %s, and this is %s: check its answers with "
        "`python ci/accuracy.py --engine vllm --suite smoke`",
        TESTED,
        __version__,
    )


def _classes() -> list[type]:
    """Imports all of the backend."""
    backend = importlib.import_module("mla_vllm.backend")
    names = [module.name for module in pkgutil.walk_packages(backend.__path__, f"{backend.__name__}.")]
    members = [(name, vars(importlib.import_module(name)).values()) for name in names]
    return [cls for name, own in members for cls in own if inspect.isclass(cls) and cls.__module__ == name]


def _guard(cls: Any) -> None:
    if inspect.isabstract(cls):
        raise incompatible(f"{cls.__name__} lacks {', '.join(sorted(cls.__abstractmethods__))}")
    for name, member in vars(cls).items():
        if isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(_blaming_the_version(member.__func__)))
        elif inspect.isfunction(member) and name != "forward":  # torch.compile traces a module's `forward`.
            setattr(cls, name, _blaming_the_version(member))


def _blaming_the_version(function: Callable[..., Any]) -> Callable[..., Any]:
    """In another release, a missing name or a changed signature means that the release is incompatible."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except (ImportError, AttributeError, TypeError) as error:
            if str(error).startswith("MLA_CORE works with"):
                raise
            raise incompatible(error) from error

    return call
