"""The SGLang plugin. Every SGLang process loads it, so it only registers backends, and imports no kernel."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from packaging.version import Version

NAME = "mla_core"
SGLANG_VERSION = "1.0.1"
# SGLang's code for these kinds of model tests its own backend's name, so that name stays. Each kind has a package here.
INNER_NAMES = {"sparse": "dsa", "compressed": "dsv4"}
BACKEND_OPTIONS = tuple(f"{phase}attention_backend" for phase in ("", "prefill_", "decode_", "speculative_draft_"))

# Steps in which SGLang settles its arguments, and the function of `arguments` that runs around each.
ARGUMENT_STEPS = {
    "handle_model_specific_adjustments": "adjust_to_model",  # The first step that reads the page size.
    "handle_speculative_decoding": "allow_paged_trees",
    "validate_training_free_loop": "check_options",  # The last step.
}


def register() -> None:
    """The entry point: makes mla_core the name of an attention backend."""
    try:
        _register()
    except (ImportError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _incompatible(error) from error  # SGLang logs it and goes on.


def _register() -> None:
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, register_attention_backend

    for kind, name in INNER_NAMES.items():
        register_attention_backend(name)(functools.partial(_create_inner_backend, kind, ATTENTION_BACKENDS[name]))
    for step, function in ARGUMENT_STEPS.items():
        register_resolution_hook(step)(functools.partial(_around_step, function))
    # The name comes last, so that nobody can choose it without its rules.
    choices.add_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create_backend)


def _create_backend(runner: Any) -> Any:
    _check_version()
    with _blaming_the_version():
        from mla_sglang.backend import attention, hooks

        hooks.install()
        backend = attention.Backend(runner)
        if backend.shard:
            hooks.install_for_dcp()
        return backend


def _create_inner_backend(kind: str, create: Callable[[Any], Any], runner: Any) -> Any:
    """SGLang's own backend, which is hooked only if the user has named ours."""
    if not _is_chosen(runner.server_args):
        return create(runner)
    _check_version()
    with _blaming_the_version():
        return importlib.import_module(f"mla_sglang.{kind}.backend").create(runner, create)


def _is_chosen(args: Any) -> bool:
    """These fields stay as the user gave them, whatever SGLang settles on, and every worker gets a copy."""
    return any(getattr(args, name) == NAME for name in BACKEND_OPTIONS)


def _around_step(function: str, args: Any, step: Callable[[Any], None]) -> None:
    if not _is_chosen(args):
        return step(args)
    _check_version()
    _warn_if_untested()  # Only the launching process settles the arguments.
    with _blaming_the_version():
        from mla_sglang import arguments

        getattr(arguments, function)(args, step)


def _check_version() -> None:
    """The backend depends on private names, which any release may change. A newer one may try; an older one may not."""
    # A build from source may not know its number.
    if "dev" not in _version() and Version(_version()).release < Version(SGLANG_VERSION).release:
        raise _incompatible("it is older")


@functools.cache
def _warn_if_untested() -> None:
    if _version() != SGLANG_VERSION:
        logging.getLogger(__name__).warning(
            f"{NAME} was tested with SGLang {SGLANG_VERSION}, and this is {_version()}: compare its answers with "
            "another backend's. `mla-core check` tests the kernels alone"
        )


@contextlib.contextmanager
def _blaming_the_version() -> Iterator[None]:
    """In another release, a missing name or a changed signature means that the release is incompatible."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if _version() == SGLANG_VERSION:
            raise
        raise _incompatible(error) from error


def _incompatible(cause: object) -> ImportError:
    return ImportError(
        f"{NAME} works with SGLang {SGLANG_VERSION}, but not with {_version()} ({cause}): "
        f"install sglang=={SGLANG_VERSION} or drop the flag"
    )


def _version() -> str:
    from sglang import __version__

    return __version__.partition("+")[0]
