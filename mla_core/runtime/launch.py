"""How arguments get from the host to a kernel."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

Variant = tuple[Any, ...] | None

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, variant: Variant = None, **options: Any
) -> None:
    """Starts `kernel` on `device`'s current stream, whichever device is current.

    A `variant` spares Triton's search for the compiled kernel, which costs several times the launch itself. Launches
    of one kernel with equal variants must have equal dtypes, alignments, constants and options.
    """
    key, index = (kernel.fn, device, variant), device.index if device.type == "cuda" else -1
    with torch.cuda.device(index):
        torch.cuda.set_device(index)  # A new thread has no CUDA context until this, and TMA's encoder needs one.
        if variant is not None and (compiled := _compiled.get(key)):
            compiled[(*grid, 1, 1)](*args, stream=triton.runtime.driver.active.get_current_stream(index))
        else:
            _compiled[key] = kernel[grid](*args, enable_fp_fusion=True, **options)


def operand(tensor: torch.Tensor) -> torch.Tensor:
    """FP8 travels as bytes, because Triton has no e4m3 type below SM89."""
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
