"""What an op does to a device: it allocates tensors and launches kernels. `binding` records both."""

import functools
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.compiler import is_dynamo_compiling

from mla_core.runtime.devices import INTERPRETED

UNSCALED = 1.0
"""The scale of a tensor that has none. `binding` knows this object for a constant."""


class Launch(NamedTuple):
    """A kernel that is compiled and waits to be started."""

    kernel: Any
    compiled: Any  # None in the interpreter.
    grid: tuple[int, ...]
    device: torch.device
    args: tuple[Any, ...]
    options: dict[str, Any]


class Recording(NamedTuple):
    """What one call of an op asked for. Its launches have not been made."""

    launches: list[Launch]
    allocations: list[torch.Tensor]
    warnings: list[str]


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Starts `kernel` on `device`'s current stream, whichever device is current. Only constants may go by keyword."""
    record = None if INTERPRETED and device.type == "cuda" else recording.get()  # That cannot replay on a GPU.
    options["enable_fp_fusion"] = True
    with on_device(device):
        compiled = kernel.run(*args, grid=grid, warmup=record is not None, **options)
    if record is not None and (compiled is not None or INTERPRETED):  # A compile hook may have skipped the kernel.
        record.launches.append(Launch(kernel, compiled, grid, device, args, options))


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Makes a GPU current for a while."""
    index = device.index if device.type == "cuda" else -1
    with torch.cuda.device(index):
        torch.cuda.set_device(index)  # A new thread has no CUDA context until this, and TMA's encoder needs one.
        yield


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A new tensor for a kernel to write: a result, or scratch."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if not is_dynamo_compiling() and (record := recording.get()) is not None:
        record.allocations.append(tensor)
    return tensor


def warn(message: str) -> None:
    """Warns at the line that called into this package."""
    if (record := recording.get()) is not None:
        record.warnings.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("mla_core."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def operand(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as kernels take it. FP8 travels as bytes, because Triton has no e4m3 type below SM89."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


@functools.lru_cache(maxsize=None, typed=True)
def constants(values: Any) -> Any:
    """Marks a value, or each leaf of a (named) tuple, as known at compile time.

    Kernels take named tuples of these where a dataclass would be natural: a compile hook, such as
    vLLM's, makes Triton write every constant as JSON.
    """
    if not isinstance(values, tuple):
        return tl.constexpr(values)
    return getattr(values, "_make", tuple)(map(constants, values))
