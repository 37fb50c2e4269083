"""Compiles kernels for a GPU that is not there.

with compiling_for(GPUS["sm90"]) as kernels:
    mla.decode(...)  # CPU tensors stand in for the operands, and nothing runs.
print([kernel.metadata.shared for kernel in kernels])
"""

import contextlib
from collections.abc import Container, Iterator
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mla_core.runtime import devices
from mla_core.runtime.devices import Device

GPUS = {
    gpu.arch: gpu
    for gpu in (
        Device("A100", "sm80", 108, 163 * 1024),
        Device("L40S", "sm89", 142, 99 * 1024),
        Device("H100", "sm90", 132, 227 * 1024),
        Device("B200", "sm100", 148, 227 * 1024),
        Device("RTX 5090", "sm120", 170, 99 * 1024),
        Device("MI300X", "gfx942", 304, 64 * 1024),
        Device("MI355X", "gfx950", 256, 160 * 1024),
    )
}


@contextlib.contextmanager
def compiling_for(gpu: Device, optimised: Container[str] | None = None) -> Iterator[list[Any]]:
    """Inside, ops choose their kernels as on `gpu` and compile them into the yielded list.

    If `optimised` names some kernels, ptxas only assembles the others, which is quicker. They get cache entries apart.
    """
    target = GPUTarget("cuda", int(gpu.arch[2:]), 32) if gpu.is_nvidia else GPUTarget("hip", gpu.arch, 64)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: gpu.arch)
    kernels: list[Any] = []
    run = JITFunction.run

    def compile_only(self: JITFunction, *args: Any, warmup: bool, **options: Any) -> None:
        if gpu.is_nvidia and optimised is not None and self.__name__ not in optimised:
            options["ptx_options"] = "--opt-level=0"
        kernels.append(run(self, *args, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(devices, "describe", lambda _: gpu),
    ):
        yield kernels
