"""compute-sanitizer finds no stray access in any kernel. As a script, this file is what it watches.

It comes after the random cases by name, so that it finds their kernels compiled.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import triton

import mla_core as mla
from mla_core.testing import trials
from mla_core.testing.features import FEATURES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on the path"),
]

SEEDS, PROCESSES = 3, 7
ROOT, MODULE = Path(__file__).parents[2], "tests.stress.test_under_memcheck"
SOURCES = "\n".join(path.read_text() for path in (ROOT / "mla_core" / "kernels").rglob("*.py"))
# Only a kernel that the host launches gives `jit` options.
KERNELS = set(re.findall(r"^@\w+\.jit\(.*?^def (\w+)", SOURCES, re.MULTILINE | re.DOTALL))


def memcheck(features=(), wgmma="yes"):
    """Without torch's caching allocator, each tensor is an allocation whose ends the tool knows."""
    options = ["--padding", "1024", "--report-api-errors", "no", "--kernel-name", f"regex={'|'.join(KERNELS)}"]
    options += ["--check-warpgroup-mma", wgmma]
    options += ["--target-processes", "application-only"]  # Following Triton's child processes can hang the tool.
    command = ["compute-sanitizer", "--error-exitcode", "1", *options, sys.executable, "-m", MODULE, *features]
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)


def test_a_read_just_past_the_pool_is_found():
    assert "Invalid __global__ read" in memcheck().stdout


def test_every_kernel_is_clean(kernels):
    hopper = kernels == "auto" and torch.cuda.get_device_capability() == (9, 0)
    unused = {name for name in KERNELS if name.startswith("portable" if hopper else "hopper")}
    # A capture needs the caching allocator, and "sinks" only adds long contexts: "sparse-options" has learned sinks.
    features = sorted(FEATURES.keys() - {"graphs", "sinks"})
    shares = [features[first::PROCESSES] for first in range(PROCESSES)]
    # The tool's check of wgmmas spoils some of the portable kernel's results: see docs/contributing.md.
    # So those come from a second run, with every other check.
    for wgmma in ["yes"] if hopper else ["yes", "no"]:
        with ThreadPoolExecutor(PROCESSES) as threads:
            runs = list(threads.map(partial(memcheck, wgmma=wgmma), shares))
        for run in runs:
            assert run.returncode == 0 and "ERROR SUMMARY: 0 errors" in run.stdout, (run.stdout + run.stderr)[-6000:]
        printed = "\n".join(run.stdout for run in runs)
        assert KERNELS - unused <= set(printed.split())
    assert "Wrong result" not in printed


def run_trials(features):
    """Prints the wrong results, and the kernels that ran."""
    launched = set()
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: launched.add(launch.get()["name"]))
    for number, trial in enumerate(trial for feature in sorted(features) for trial in FEATURES[feature]):
        for seed in range(SEEDS * number, SEEDS * (number + 1)):
            try:
                trial(trials.Draw(seed, torch.device("cuda", 0)))
            except AssertionError as error:
                print(f"Wrong result in {trial.keywords} with seed {seed}: {error}")
    print(*launched)


def read_past_the_pool():
    """The ops guard every slot, so this takes the pool's second page away behind their back."""
    cache = mla.KVCache.allocate(mla.CacheSpec(), 2)
    cache.storage.untyped_storage().resize_(cache.storage[0].nbytes)
    cache.read(torch.tensor([64], device="cuda"))
    with contextlib.suppress(RuntimeError):
        torch.cuda.synchronize()


if __name__ == "__main__":
    run_trials(sys.argv[1:]) if sys.argv[1:] else read_past_the_pool()
