"""How arguments get from the host to a kernel."""

import functools
from typing import Any

import torch
import triton.language as tl


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Starts `kernel` on `device`'s current stream, whichever device is current."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[grid](*args, enable_fp_fusion=True, **options)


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
