"""The kernels that move rows compile for every GPU, and only once. Each GPU gets a process without the interpreter."""

import os
import subprocess
import sys

import pytest
import torch

import mla_core as mla
from mla_core.testing import offline


@pytest.mark.parametrize("arch", [pytest.param(a, marks=() if a == "sm90" else pytest.mark.slow) for a in offline.GPUS])
def test_no_batch_compiles_again(arch):
    environment = os.environ | {"TRITON_INTERPRET": "0", "MLA_KERNELS": "auto", "MLA_CHECK": "0"}
    child = subprocess.run([sys.executable, __file__, arch], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


def call_every_op(cache, tokens, heads=6):
    """With all that varies between an engine's batches: counts, head-major strides, and where slices start."""
    spec = cache.spec

    def sliced(*shape, dtype=torch.bfloat16):
        return torch.zeros(2, tokens, *shape, dtype=dtype)[1]

    slots, factor = sliced(dtype=torch.int64), sliced(dtype=torch.float32)
    keys = cache, slots[tokens // 2 :], sliced(spec.latent_dim), sliced(spec.rope_dim)
    q_latent = torch.zeros(heads, tokens, spec.latent_dim, dtype=torch.bfloat16).transpose(0, 1)
    q_rope = sliced(heads, spec.rope_dim)
    rotation = {
        "rotary": mla.Rotary(torch.zeros(4, spec.rope_dim), "gptj" if spec.is_fp8 else "neox"),
        "positions": slots,
    }
    mla.update_cache(*keys, q_latent, q_rope, **rotation, q_factor=factor, q_scale=0.5 if spec.is_fp8 else None)
    mla.update_cache_(*keys, q_rope, **rotation)
    cache.write(*keys[1:], skip_slot=tokens)
    cache.read(slots)
    cache.copy(slots, slots)
    lses = [sliced(heads, dtype=torch.float32), torch.zeros(heads, tokens).T]
    mla.merge([q_latent, sliced(heads, spec.latent_dim)], lses)


def check(gpu):
    for spec in (mla.CacheSpec(), mla.CacheSpec(16, 256, 32, torch.float8_e4m3fn, "shuffled")):
        cache = mla.KVCache.allocate(spec, 2, "cpu")
        with offline.compiling_for(gpu) as warm_up:
            call_every_op(cache, 1)
        with offline.compiling_for(gpu) as later:
            for tokens in (2, 3, 16, 17, 256):
                call_every_op(cache, tokens)
        assert len(warm_up) == 7
        assert not (again := [kernel.name for kernel in later if kernel not in warm_up]), again
        assert all(kernel.metadata.shared <= gpu.shared_bytes for kernel in warm_up)


if __name__ == "__main__":
    check(offline.GPUS[sys.argv[1]])
