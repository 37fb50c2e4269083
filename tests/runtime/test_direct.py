"""A replay hands CUDA's driver the very bytes that Triton's own launch would. It needs a C compiler, but no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_replay_gives_the_driver_what_triton_would(tmp_path):
    include, library = Path(triton.__file__).parent / "backends/nvidia/include", tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{include}"]
    subprocess.run(["cc", *flags, HERE / "libcuda.c", "-o", library], check=True)
    settings = {"TRITON_INTERPRET": "0", "MLA_KERNELS": "auto", "MLA_CHECK": "0"}
    stub = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(tmp_path))
    script = [sys.executable, "-m", "tests.runtime.stub_driver"]
    printed = subprocess.check_output(script, cwd=HERE.parents[1], env=os.environ | settings | stub, text=True)
    launches = dict(line.split() for line in printed.splitlines())
    assert list(launches) == ["build", "update_cache_", "decode", "prefill"] and launches["decode"] == "2"
