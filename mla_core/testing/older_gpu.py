"""Runs an older GPU's kernels on a newer one.

Triton writes the older GPU's PTX, and only ptxas is told the truth. So the results are that GPU's, and so are the
refusals, such as that of an FP8 type. The times are this card's.
"""

import os

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from mla_core.runtime import devices
from mla_core.testing.offline import GPUS

OLDER = {gpu.arch: gpu for gpu in (GPUS["sm80"], devices.A40, GPUS["sm89"])}


def pretend(capability: int) -> None:
    """From now on the core and Triton see SM80, SM86 or SM89. Call it before any kernel has compiled."""
    older, describe, assemble = OLDER[f"sm{capability}"], devices.describe, CUDABackend.make_cubin
    real = triton.runtime.driver.active.get_current_target()
    if real.backend != "cuda" or real.arch < capability:
        raise ValueError(f"only an NVIDIA GPU of {older.arch.upper()} or later can run its PTX; this is {real.arch}")

    def as_older(gpu: devices.Device) -> devices.Device:
        shared_bytes = min(gpu.shared_bytes, older.shared_bytes)
        return gpu._replace(name=f"{gpu.name} as {older.arch.upper()}", arch=older.arch, shared_bytes=shared_bytes)

    # These binaries would not load on the GPU that their keys name.
    triton.knobs.cache.dir = os.path.join(triton.knobs.cache.dir, f"{older.arch}-on-sm{real.arch}")
    triton.runtime.driver.active.get_current_target = lambda: GPUTarget("cuda", capability, real.warp_size)
    CUDABackend.make_cubin = lambda *arguments: assemble(*arguments[:-1], real.arch)
    devices.describe = lambda device: describe(device) if device.type == "cpu" else as_older(describe(device))  # type: ignore[assignment]
