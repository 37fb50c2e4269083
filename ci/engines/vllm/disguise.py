"""Makes a Hopper GPU look like an older one to an engine's processes: to the core, Triton, torch and vLLM.

What those choose or refuse is then the older GPU's. Compiled libraries, such as cuBLAS, ask the driver and see the
real one. `audit` finds out what ran.
"""

import multiprocessing
import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import compiler

from mla_core.runtime import devices
from mla_core.runtime.devices import Device
from mla_core.testing import older_gpu

HOPPERS_OWN = ("deep_gemm", "vllm.third_party.deep_gemm", "vllm._flashmla_C", "vllm._flashmla_extension_C")


def pose_as(capability: int, libraries: bool = False) -> None:
    """Call it before vLLM is imported. With `libraries` Hopper's own can still be imported, as on a real older GPU."""
    assert "vllm" not in sys.modules, "it may have asked about the GPU already"
    gpu, version = _pretend_to_triton(capability), divmod(capability, 10)

    real = torch.cuda.get_device_properties(0)
    facts = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
    name = older_gpu.OLDER[gpu.arch].name  # vLLM finds its tuned tiles by the name.
    facts |= {"name": name, "major": version[0], "minor": version[1], "shared_memory_per_block_optin": gpu.shared_bytes}
    vars(torch.cuda)["_get_device_properties"] = lambda index: SimpleNamespace(**facts)

    modules: dict[str, Any] = sys.modules
    modules |= dict.fromkeys(() if libraries else HOPPERS_OWN)
    from vllm.third_party import pynvml

    pynvml.nvmlDeviceGetCudaComputeCapability = lambda handle: version
    pynvml.nvmlDeviceGetName = lambda handle: name
    from vllm import _custom_ops
    from vllm.vllm_flash_attn import flash_attn_interface

    _custom_ops.get_max_shared_memory_per_block_device_attribute = lambda index: gpu.shared_bytes
    flash_attn_interface.FA3_AVAILABLE &= libraries
    vars(multiprocessing.current_process())["_config"]["disguise"] = _Inherited(capability, libraries)


class _Inherited(NamedTuple):
    """A spawned rank unpickles its parent's `_config` before its target, which imports vLLM."""

    capability: int
    libraries: bool

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pose_as, tuple(self)


def _pretend_to_triton(capability: int) -> Device:
    """Each kernel must also assemble for the older GPU, and fit its shared memory."""
    for_any_gpu = CUDABackend.make_cubin
    older_gpu.pretend(capability)
    for_this_gpu, gpu = CUDABackend.make_cubin, devices.describe(torch.device("cuda", 0))

    def for_both(backend: Any, ptx: str, metadata: Any, options: Any, capability: int) -> bytes:
        for_any_gpu(backend, ptx, metadata, replace(options, ptx_options="--opt-level=0"), capability)
        return for_this_gpu(backend, ptx, metadata, options, capability)

    CUDABackend.make_cubin = for_both
    compiler.max_shared_mem = lambda device: gpu.shared_bytes
    triton.knobs.cache.dir += "-checked"  # A kernel that `pretend` alone compiled would pass unseen.
    return gpu
