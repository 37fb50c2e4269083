"""The short ways into Triton and torch that a replay takes. All that we know of their insides is here.

Triton's own launch works out the kernel's specialisation, asks the driver about each pointer and encodes each TMA
descriptor, every time. Its launcher class will also take plain addresses and finished descriptors, if it is made for a
signature that says so.
"""

import copy
import ctypes
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards
from torch.utils import _pytree as pytree
from triton import knobs
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime import driver

from mla_core.runtime.devices import INTERPRETED
from mla_core.runtime.launch import Launch

STREAM = object()
"""Stands for the current stream among a launcher's arguments."""


current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # A CPU build has only the second.

_LAUNCHERS_OWN_WORK = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")


class TensorMap(NamedTuple):
    """Stands for the TMA descriptor of `base`."""

    base: torch.Tensor
    encode: Callable[[int], Any]  # From the address.


class Packed(list[Any]):
    """Arguments that a launcher takes as one tuple."""


def flatten(launch: Launch) -> tuple[Callable[..., None], list[Any]]:
    """A launcher and its arguments. The caller replaces each tensor by its address, and each stand-in."""
    if INTERPRETED:
        return _interpreted(launch)
    compiled = launch.compiled
    launcher, no_hooks = _launcher(compiled), (None, None, None)
    arguments = [*(*launch.grid, 1, 1)[:3], STREAM, compiled.function, compiled.packed_metadata, *no_hooks]
    _extend(arguments, compiled.src.signature.values(), launch.args, iter(_boxes(compiled)), launch.device.index)
    if any(getattr(compiled.metadata, name, None) for name in _LAUNCHERS_OWN_WORK):
        return launcher, arguments
    return launcher.launch, _passed_on(launcher, arguments)


def allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes more such tensors, on a GPU as Inductor's code does: on the current device, and past the dispatcher."""
    if like.is_cuda:
        empty = guards._empty_strided_cuda  # type: ignore[attr-defined]
        return functools.partial(empty, tuple(like.shape), like.stride(), like.dtype)
    return functools.partial(torch.empty, like.shape, dtype=like.dtype, device=like.device)


def stream_getter() -> Callable[[int | None], int | None]:
    """From a device's index to the handle of its current stream."""
    return (lambda _: None) if INTERPRETED else driver.active.get_current_stream


def is_profiled() -> bool:
    """Whether something has hooked Triton's launches. It must then see each one, and may want other kernels."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _extend(flat: list[Any], kinds: Iterable[Any], arguments: Any, boxes: Iterator[str], index: int | None) -> None:
    """Adds each of `arguments` that was not compiled in. Constants that went by keyword are the last of `kinds`."""
    for kind, argument in zip(kinds, arguments, strict=False):
        if kind == "constexpr":
            continue
        if isinstance(kind, tuple):
            _extend(flat, kind, argument, boxes, index)
        elif type(argument) is TensorDescriptor:
            shape, strides = tuple(argument.shape), tuple(argument.strides)
            encode = _encoder(index, next(boxes), shape, strides, argument.padding)
            flat += TensorMap(argument.base, encode), *shape, *strides
        else:
            flat.append(argument)


def _passed_on(launcher: Any, arguments: list[Any]) -> list[Any]:
    """What `launcher` would give its C function. The order differs between releases, so a copy of it is asked."""
    passed: list[Any] = []
    probe = copy.copy(launcher)
    probe.launch = lambda *given: passed.extend(given)
    probe(*arguments)
    if type(passed[-1]) is tuple:
        passed[-1] = Packed(passed[-1])
    return passed


@functools.cache
def _launcher(compiled: Any) -> Any:
    """A launcher for `compiled` whose signature has no tuples, no constants, and descriptors that are encoded."""
    compiled._init_handles()  # Loads it onto the current device.
    kinds: list[str] = []
    for kind in pytree.tree_leaves(compiled.src.signature):
        if kind.startswith("tensordesc"):
            rank = kind.partition("]")[0].count(",") + 1  # As in "tensordesc<bf16[1, 64, 64], ...>".
            kinds += "nvTmaDesc", *["i32"] * rank, *["i64"] * rank
        elif kind != "constexpr":
            kinds.append(kind)
    metadata = SimpleNamespace(**compiled.metadata._asdict() | {"tensordesc_meta": None})
    return driver.active.launcher_cls(SimpleNamespace(signature=dict(enumerate(kinds))), metadata)


@functools.cache
def _boxes(compiled: Any) -> list[str]:
    """What the compiler decided about each TMA descriptor, as JSON."""
    return list(map(json.dumps, getattr(compiled.metadata, "tensordesc_meta", None) or ()))


@functools.lru_cache(maxsize=256)
def _encoder(index: int | None, box: str, shape: tuple[int, ...], strides: tuple[int, ...], padding: str) -> Any:
    """From an address to its descriptor, which is 128 bytes that depend on nothing else and hold nothing alive."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.6 has no third argument.
    fields = {"shape": shape, "strides": strides, "padding": padding, "round_f32_to_tf32": False}

    @functools.lru_cache(maxsize=1024)  # More than a model has layers.
    def encode(address: int) -> Any:
        torch.cuda.set_device(-1 if index is None else index)  # As in `launch`, for a new thread.
        descriptor = SimpleNamespace(base=SimpleNamespace(data_ptr=lambda: address), **fields)
        return make_tensordesc_arg(descriptor, json.loads(box), *unused)[0]

    return encode


def _interpreted(launch: Launch) -> tuple[Callable[..., None], list[Any]]:
    """`flatten` for the interpreter, which gets each address as a tensor. A CPU then tests the replay that GPUs run."""
    leaves, structure = pytree.tree_flatten(launch.args)
    dtypes = [leaf.dtype if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
    start, options = launch.kernel[launch.grid], launch.options

    def launcher(*values: Any) -> None:
        start(*pytree.tree_unflatten(map(_tensor_at, values, dtypes), structure), **options)

    return launcher, leaves


def _tensor_at(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    if not value:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(value), dtype=dtype)
