"""What a device offers, and which family of kernels runs on it."""

import functools
from typing import Any, Literal, NamedTuple

import torch
import triton

from mla_core import settings

INTERPRETED = bool(triton.knobs.runtime.interpret)  # Triton decides this when it is imported.

Family = Literal["hopper", "portable", "torch"]


class Device(NamedTuple):
    """All that the choice of a kernel config may depend on."""

    name: str
    arch: str  # "sm90", "gfx942" or "cpu"
    processors: int
    shared_bytes: int  # The most that one program can have.

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm")

    @property
    def overlap(self) -> dict[str, Any]:
        """The launch option that lets a kernel start while the one before it drains, where there is one."""
        return {"launch_pdl": True} if self.is_nvidia and int(self.arch[2:]) >= 90 else {}


# The interpreter runs programs one after another; a few are enough to cut requests as a GPU would.
CPU = Device("CPU", "cpu", processors=4, shared_bytes=227 * 1024)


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


def family(device: Device) -> Family:
    """The fastest family allowed. An op falls back from "hopper" to "portable" for shapes it lacks there."""
    wanted = settings.kernels()
    if wanted == "torch" or (device.arch == "cpu" and not INTERPRETED):
        return "torch"
    return "hopper" if wanted == "auto" and device.arch == "sm90" and not INTERPRETED else "portable"


def uses_reference(device: torch.device) -> bool:
    """Whether ops on this device run their PyTorch references in place of kernels."""
    return family(describe(device)) == "torch"
