"""Pins each layout's bytes to its published formula, written out here without `formats.layouts`."""

import pytest
import torch

import mla_core as mla


def element(spec, slot, column):
    R, E, P, w = spec.latent_dim, spec.rope_dim, spec.page_size, 16 // spec.dtype.itemsize
    base, t = slot // P * P * (R + E), slot % P
    start, d, D = (0, column, R) if column < R else (P * R, column - R, E)
    return {
        "plain": base + t * (R + E) + column,
        "segmented": base + start + t * D + d,
        "shuffled": base + start + (t // 16) * 16 * D + (d // w) * 16 * w + (t % 16) * w + d % w,
    }[spec.layout]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("layout", ["plain", "segmented", "shuffled"])
@pytest.mark.parametrize(("page_size", "latent_dim", "rope_dim"), [(64, 512, 64), (16, 256, 32), (48, 512, 0)])
def test_bytes_follow_the_formula(page_size, latent_dim, rope_dim, layout, dtype, kernel_and_reference, device):
    spec = mla.CacheSpec(page_size, latent_dim, rope_dim, dtype, layout)
    slots = [0, 1, 15, page_size + 3, 3 * page_size - 1, 2 * page_size + page_size // 2 + 1]
    values = torch.randn(len(slots), spec.width, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    want = torch.zeros(3 * page_size * spec.width)
    want[torch.tensor([[element(spec, slot, column) for column in range(spec.width)] for slot in slots])] = values

    cache, slots = mla.KVCache.allocate(spec, 3, device), torch.tensor(slots, device=device)
    cache.write(slots, *values.to(device).split([latent_dim, rope_dim], 1))

    assert torch.equal(cache.storage.flatten().float().cpu(), want)
    assert torch.equal(torch.cat(cache.read(slots, torch.float32), 1).cpu(), values)
