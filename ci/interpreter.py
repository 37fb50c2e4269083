"""Spares Triton's interpreter the work that has no effect, which is most of its time on our kernels."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from triton import knobs
from triton.runtime import interpreter


@functools.cache
def speed_up() -> None:
    if not knobs.runtime.interpret:
        return
    _patch_once_a_launch()
    _remember_numpy_types()
    _remember_attributes(tl.core.block_type, lambda element, shape: (element.name, *map(int, shape)))
    _remember_attributes(tl.core.tensor, lambda handle, type: type.name, "handle")
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # It tests each integer operation for overflow, and only then looks at this.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_once_a_launch() -> None:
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


def _remember_attributes(kind: Any, key_of: Callable[..., Hashable], own: str | None = None) -> None:
    """Each value and each of its types works out a shape anew. Equal ones get the same attributes, but for `own`."""
    initialise, known = kind.__init__, {}

    def remembered(self: Any, first: Any, second: Any) -> None:
        if (key := key_of(first, second)) not in known:
            initialise(self, first, second)
            known[key] = vars(self) | ({own: None} if own else {})
        vars(self).update(known[key])
        if own:
            setattr(self, own, first)

    kind.__init__ = remembered


def enlarge_tiles() -> None:
    """For a whole model: the kernels that only move rows take as long for a large tile, and then need fewer."""
    from mla_core.tuning import copying

    def enlarged(choose: Any) -> Any:
        def config(*arguments: Any, **options: Any) -> Any:
            usual = choose(*arguments, **options)
            return usual._replace(**{name: 16 * getattr(usual, name) for name in {"keys", "rows"} & {*usual._fields}})

        return config

    vars(copying).update({name: enlarged(getattr(copying, name)) for name in ("store", "gather", "merge")})


def _remember_numpy_types() -> None:
    """It builds its table of them at each look-up."""
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered
