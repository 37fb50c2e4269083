"""Compiles kernels for a GPU that is not there.

with compiling_for(GPUS["sm90"]) as kernels:
    mla.decode(...)  # CPU tensors stand in for the operands, and nothing runs.
print(*map(resources, kernels))
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.jit import JITFunction

from mla_core import devices
from mla_core.devices import Device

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


class Resources(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    serialises_wgmma: bool


@contextlib.contextmanager
def compiling_for(gpu: Device) -> Iterator[list[Any]]:
    """Inside, ops choose their kernels as on `gpu` and compile them into the yielded list."""
    target = GPUTarget("cuda", int(gpu.arch[2:]), 32) if gpu.is_nvidia else GPUTarget("hip", gpu.arch, 64)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: gpu.arch)
    kernels: list[Any] = []
    run = JITFunction.run

    def compile_only(self: JITFunction, *args: Any, warmup: bool, **options: Any) -> None:
        kernels.append(run(self, *args, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(devices, "describe", lambda _: gpu),
    ):
        yield kernels


def resources(kernel: Any) -> Resources:
    """What ptxas says of a kernel compiled for an NVIDIA GPU."""
    arch = kernel.metadata.target.arch
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/kernel.ptx", "w") as ptx:
        print(kernel.asm["ptx"], file=ptx, flush=True)
        command = [get_ptxas(arch).path, "-v", f"-arch=sm_{arch}{'a' * (arch >= 90)}", ptx.name]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers, spilled = (
        int(re.findall(pattern, report)[0]) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return Resources(kernel.name, kernel.metadata.shared, registers, spilled, "serialized" in report)
