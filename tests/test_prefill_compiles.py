"""Prefill and extend compile once for every GPU, and fit it. Each GPU gets a process without the interpreter."""

import os
import subprocess
import sys

import pytest
import torch

import mla_core as mla
from mla_core.testing import offline

pytestmark = pytest.mark.slow

# Each head's own key width, the shared rope width and the value width.
WIDTHS = [(128, 64, 128), (192, 64, 256), (64, 32, 64), (64, 64, 128), (256, 128, 256)]


@pytest.mark.parametrize("arch", offline.GPUS)
def test_compiles_and_fits(arch):
    environment = os.environ | {"TRITON_INTERPRET": "0", "MLA_KERNELS": "auto", "MLA_CHECK": "0"}
    child = subprocess.run([sys.executable, __file__, arch], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


def extend(widths, query_lens, prefix_lens):
    nope, rope, value = widths
    spec, tokens = mla.CacheSpec(latent_dim=64, rope_dim=rope), sum(query_lens)

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    def up_project(latent):
        return empty(len(latent), 6, nope + value).split([nope, value], -1)

    table = torch.zeros(len(query_lens), max(prefix_lens) // 64 + 1, dtype=torch.int32)
    plan = mla.ExtendPlan(spec, table, query_lens, prefix_lens, heads=6, chunk_tokens=4096)
    new = empty(tokens, 6, nope + rope), empty(tokens, 64), empty(tokens, rope)
    mla.extend(*new, mla.KVCache.allocate(spec, 2, "cpu"), plan, up_project, scale=1.0)


def check(gpu):
    for widths in WIDTHS:
        with offline.compiling_for(gpu) as warm_up:
            extend(widths, [2], [2])
        with offline.compiling_for(gpu) as later:
            for lengths in (([1], [1]), ([16, 1, 300], [0, 16, 9000]), ([3] * 17, [64] * 17)):
                extend(widths, *lengths)
        assert not (again := [kernel.name for kernel in later if kernel not in warm_up]), again
        attention = warm_up[0]
        assert attention.metadata.shared <= gpu.shared_bytes, (widths, attention.metadata.shared)
        if gpu.arch == "sm90" and widths != WIDTHS[-1]:
            used = offline.resources(attention)
            assert (used.name, used.spilled_bytes, used.serialises_wgmma) == ("hopper_prefill", 0, False), widths


if __name__ == "__main__":
    check(offline.GPUS[sys.argv[1]])
