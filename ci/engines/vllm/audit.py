"""Whether an older GPU could have run each kernel that a disguised engine launched."""

import functools
import importlib.util
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from mla_core.testing.older_gpu import OLDER

LIBRARIES = ("vllm/_C_stable_libtorch.abi3.so", "vllm/_moe_C_stable_libtorch.abi3.so", "torch/lib/libtorch_cuda.so")
# cuBLAS and the driver bring other kernels to each GPU, and Marlin takes whatever shared memory the driver reports.
NVIDIAS_OWN = re.compile(r"nvjet_|_xmma_|cublas|cutlass::Kernel2<cutlass_\d+_|^mem(cpy|set)\d*")
FITS_ITSELF = re.compile(r"^void marlin(_moe_wna16)?::")
STUB = 1 / 4  # A kernel that only traps on older GPUs is there too, but with less than this share of Hopper's code.


class Launched(NamedTuple):
    shared_bytes: int  # The most of any launch.
    triton_target: int | None  # Of a kernel that Triton has compiled.


@contextmanager
def recording() -> Iterator[dict[str, Launched]]:
    """On the way out, the dictionary gets the kernels that ran meanwhile, those in graphs too."""
    kernels: dict[str, Launched] = {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield kernels
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    launches = {(event["name"], event["args"]["shared memory"]) for event in events if event.get("cat") == "kernel"}
    for name, shared_bytes in sorted(launches):
        kernels[name] = Launched(shared_bytes, _triton_target(name))


def _triton_target(name: str) -> int | None:
    files = Path(triton.knobs.cache.dir).glob(f"*/{name}.json") if name.isidentifier() else ()
    return max((json.loads(file.read_text())["target"]["arch"] for file in files), default=None)


def objections(kernels: dict[str, Launched], capability: int) -> dict[str, str]:
    """By kernel, why that GPU could not have run it."""
    found, gpu = {}, OLDER[f"sm{capability}"]
    for name, (shared_bytes, triton_target) in kernels.items():
        if NVIDIAS_OWN.search(name):
            continue
        if triton_target != capability and not _is_built_for(capability, name):
            found[name] = f"no code for {gpu.arch}"
        elif shared_bytes > gpu.shared_bytes and not FITS_ITSELF.search(name):
            found[name] = f"{shared_bytes} bytes of shared memory"
    return found


def _is_built_for(capability: int, name: str) -> bool:
    """Code for SM80 runs on every SM8x. torch asks the driver whether to load eight values at a time, or four."""
    name = name.replace("vectorized_elementwise_kernel<8,", "vectorized_elementwise_kernel<4,")
    return any(
        code_bytes(library, arch).get(name, 0) > STUB * code_bytes(library, 90).get(name, 0)
        for arch in (80, capability)
        for library in LIBRARIES
    )


@functools.cache
def code_bytes(library: str, arch: int) -> dict[str, int]:
    """The size of each kernel that an installed library holds for one architecture, under a profile's names for it."""
    package, _, file = library.partition("/")
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(subprocess.check_output, cwd=folder, text=True)
        run([triton.knobs.nvidia.cuobjdump.path, "--extract-elf", f"sm_{arch}", Path(spec.origin).parent / file])
        symbols = run(["nm", "--print-size", "--defined-only", *Path(folder).iterdir()])
    kernels = re.findall(r"^\w+ (\w+) [TtW] (\w+)$", symbols, re.MULTILINE)
    return {name: int(size, 16) for size, symbol in kernels for name in (symbol, torch._C._demangle(symbol))}
