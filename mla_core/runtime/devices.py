"""What a device offers, and which kernels may run on it."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from mla_core import settings

INTERPRETED = bool(triton.knobs.runtime.interpret)  # Triton decides this when it is imported.


class Device(NamedTuple):
    """All that the choice of a kernel config may depend on."""

    name: str
    arch: str  # "sm90", "gfx942" or "cpu"
    processors: int
    shared_bytes: int  # The most that one program can have.

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm")

    def options(self, warps: int, registers: int | None = None) -> dict[str, Any]:
        """For the launch of a kernel that may start while the one before it drains; see `kernels.common.pdl`.

        Only NVIDIA's compiler takes a limit on each thread's registers.
        """
        options: dict[str, Any] = {"num_warps": warps}
        if self.is_nvidia and registers:
            options["maxnreg"] = registers
        if self.is_nvidia and int(self.arch[2:]) >= 90:
            options["launch_pdl"] = True
        return options

    def obstacle(self, arch: str | None, kernels: str) -> str | None:
        """Why kernels that are written for `arch` may not run here under that value of `MLA_KERNELS`, if so."""
        if arch is None:
            return None
        if kernels == "portable":
            return "MLA_KERNELS=portable"
        if INTERPRETED and self.arch in ("cpu", arch):
            return "Triton's interpreter is on"
        return None if self.arch == arch else f"{self.name} is {self.arch}, not {arch.upper()}"

    @property
    def uses_reference(self) -> bool:
        """Whether ops run their PyTorch references in place of kernels."""
        return settings.kernels() == "torch" or (self.arch == "cpu" and not INTERPRETED)


# The interpreter runs programs one after another; a few are enough to split requests as a GPU would.
CPU = Device("CPU", "cpu", processors=4, shared_bytes=227 * 1024)
A40 = Device("A40", "sm86", processors=84, shared_bytes=99 * 1024)  # Has the small tiles of SM89, but no FP8.


def resolve(device: torch.device | str) -> torch.device:
    """The device as a tensor on it would report it: "cuda" becomes the current GPU."""
    try:
        device = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {device!r}; it must be such as 'cuda', 'cuda:1' or 'cpu'") from None
    if device.type != "cuda":
        describe(device)  # It refuses all but a CPU.
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device}, but torch {torch.__version__} finds {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"device is {device}; it must be a CPU, or an NVIDIA or AMD GPU")
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = gpu.gcnArchName.partition(":")[0]
        return Device(gpu.name, arch, gpu.multi_processor_count, gpu.shared_memory_per_block)
    if gpu.major < 8:
        raise ValueError(f"device {device} is SM{gpu.major}{gpu.minor} ({gpu.name}); it must be SM80 or later")
    arch = f"sm{gpu.major}{gpu.minor}"
    return Device(gpu.name, arch, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def uses_reference(device: torch.device) -> bool:
    return describe(device).uses_reference
