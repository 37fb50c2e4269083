"""A new format is one record: storage, addresses and the references follow from it. Kernels need its `Scaling`."""

import pytest
import torch

import mla_core as mla
from mla_core.formats.tokens import FORMATS, Field, Fields, Format
from mla_core.runtime.checks import FP8

# Whole numbers and a float16 scale for each token.
TOY = Format(
    lambda *_: Fields(Field(32, 32, torch.int8), *(Field(width, width, torch.float16) for width in (1, 16, 0))),
    lambda fields, x, rope, _: ((4 * x).to(torch.int8), x[:, :1].half() * 0 + 0.25, rope.half(), x[:, :0].half()),
    lambda fields, numbers, _: (numbers[0] * numbers[1].float(), numbers[2].float()),
    requires={"dtype": (FP8,), "latent_dim": (32,), "rope_dim": (16,)},
)


@pytest.fixture(params=["plain", "segmented"])
def cache(request, monkeypatch, device):
    monkeypatch.setitem(FORMATS, "toy", TOY)
    return mla.KVCache.allocate(mla.CacheSpec(4, 32, 16, FP8, request.param, "toy"), 3, device)


def test_the_references_need_only_the_record(cache, device, monkeypatch, seed):
    monkeypatch.setenv("MLA_KERNELS", "torch")
    keys, slots = torch.randint(-8, 8, (10, 48), device=device) / 4, torch.randperm(12, device=device)[:10]
    q = torch.randn(1, 2, 48, device=device).half()
    cache.write(slots, keys[:, :32], keys[:, 32:])
    assert cache.storage.shape == (3, 4, 32 + 2 + 2 * 16)
    assert torch.equal(torch.cat(cache.read(slots, torch.float32), 1), keys)
    want = (q.float() @ keys.T).softmax(-1) @ keys[:, :32]
    torch.testing.assert_close(mla.sparse_attention(q, cache, slots[None], scale=1.0), want.half())


def test_the_kernels_refuse_a_format_that_they_do_not_know(cache, device):
    with pytest.raises(ValueError, match="no kernel takes the toy format"):
        cache.read(torch.arange(2, device=device))
