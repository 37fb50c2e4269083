"""How arguments get from the host to a kernel."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl

_runners: dict[Hashable, dict[Any, Callable[..., None]]] = {}


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Starts `kernel` on `device`'s current stream, whichever device is current."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[grid](*args, enable_fp_fusion=True, **options)


class Launcher:
    """`launch` without Triton's search for the compiled kernel, which costs several times the launch itself.

    Launches of one kernel with equal `variant` must have equal dtypes, alignments, constants, grid and options.
    """

    def __init__(self, device: torch.device, variant: tuple[Any, ...]) -> None:
        self._guard = torch.cuda.device(device.index if device.type == "cuda" else -1)
        self._index = device.index
        self._runners = _runners.setdefault((device, variant), {})

    def __enter__(self) -> Callable[..., None]:
        self._guard.__enter__()
        return self._launch

    def __exit__(self, *error: Any) -> None:
        self._guard.__exit__(*error)

    def _launch(self, kernel: Any, grid: tuple[int, int, int], args: tuple[Any, ...], **options: Any) -> None:
        if runner := self._runners.get(kernel.fn):
            runner(*args, stream=triton.runtime.driver.active.get_current_stream(self._index))
        elif compiled := kernel[grid](*args, enable_fp_fusion=True, **options):
            self._runners[kernel.fn] = compiled[grid]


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
