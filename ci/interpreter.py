"""Makes Triton's interpreter twice as quick on kernels that are made of many small functions."""

import functools
import inspect
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def patch_once_a_launch() -> None:
    """It swaps all of `triton.language` for numpy again at each call of a device function. Once has the same effect."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[tuple[Any, ...]] = set()

    @functools.cache
    def languages(function: Any) -> tuple[Any, ...]:
        return tuple(
            value for value in function.__globals__.values() if inspect.ismodule(value) and value in (tl, tl.core)
        )

    def patch_if_new(function: Any) -> Any:
        if languages(function) not in patched:
            patched.add(languages(function))
            return patch(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()  # The launch before has undone its own.
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
