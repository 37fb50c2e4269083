"""Pins the packed format's bytes to its published description, written out here without the references."""

import math
import struct

import pytest
import torch

import mla_core as mla
from mla_core.reference import cache as reference
from mla_core.testing.cases import DecodeCase
from mla_core.testing.pools import junk_cache, same_bytes

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SPEC = mla.CacheSpec(page_size=5, dtype=FP8, format="fp8_ds_mla")

pytestmark = pytest.mark.usefixtures("seed")


def token(stored, scales, rope):
    parts = (stored.to(FP8).view(torch.uint8).tolist(), struct.pack("<4f", *scales), rope.to(BF16).view(torch.uint8))
    return torch.tensor([int(byte) for part in parts for byte in part], dtype=torch.uint8)


def write(latent, device):
    """The stored latents and scales."""
    cache = mla.KVCache.allocate(mla.CacheSpec(len(latent), dtype=FP8, format="fp8_ds_mla"), 1, device)
    cache.write(torch.arange(len(latent), device=device), latent.to(device), latent[:, :64].to(device))
    rows = cache.storage[0].cpu()
    return rows[:, :512].float(), rows[:, 512:528].view(torch.float32)


@pytest.mark.parametrize("storage_dtype", [torch.uint8, FP8], ids=str)
def test_written_bytes_follow_the_description(storage_dtype, kernel_and_reference, device):
    latent = torch.randn(3, 512) * torch.tensor([1e-3, 1, 30, 1e4]).repeat_interleave(128)
    k_rope, slots = torch.randn(3, 64) * 1e6, [9, 0, 6]
    want = torch.zeros(10, 656, dtype=torch.uint8)
    for slot, groups, rope in zip(slots, latent.view(3, 4, 128), k_rope, strict=True):
        scales = [2.0 ** math.ceil(math.log2(max(float(group.abs().max()) / 448, 1e-4))) for group in groups]
        want[slot] = token((groups / torch.tensor(scales)[:, None]).flatten(), scales, rope)

    cache = mla.KVCache(SPEC, torch.zeros(2, 5, 656, dtype=storage_dtype, device=device), scale=0.06)
    cache.write(torch.tensor(slots, device=device), latent.to(device), k_rope.to(device))

    assert torch.equal(cache.storage.view(torch.uint8).view(10, 656).cpu(), want)


def test_a_scale_is_read_exactly_as_stored(kernel_and_reference, device):
    stored, scales, rope = (torch.randn(512) * 100).to(FP8), [0.75, 0.0123, -3.3, 1e-30], torch.randn(64).to(BF16)
    cache = junk_cache(SPEC, 10, device)
    cache.storage.view(torch.uint8)[1, 2] = token(stored, scales, rope)

    latent, k_rope = cache.read(torch.tensor([7], device=device), torch.float32)

    assert torch.equal(latent[0].cpu(), stored.float() * torch.tensor(scales).repeat_interleave(128))
    assert torch.equal(k_rope[0].cpu(), rope.float())


def test_the_scale_doubles_just_past_448(kernel_and_reference, device):
    edges = 448 * 2.0 ** torch.tensor([-13.0, -1, 0, 100])
    largest = torch.stack([edges.nextafter(edges * 0), edges, -edges.nextafter(edges * 2), edges * 0])
    stored, scales = write(largest.repeat_interleave(128, 1), device)
    assert torch.equal(scales, torch.stack([edges / 448, edges / 448, edges / 224, torch.full([4], 2.0**-13)]))
    assert stored.unique(dim=1).tolist() == [[448], [448], [-224], [0]]


def test_nan_spoils_only_itself_and_infinity_only_its_group(kernel_and_reference, device):
    latent = torch.full((1, 512), 7.0)
    latent[0, 3], latent[0, 130] = torch.nan, -torch.inf
    stored, scales = write(latent, device)
    assert scales.tolist() == [[2**-6, 2**120, 2**-6, 2**-6]]
    assert stored[0, 3].isnan() and stored[0, 130] == -448
    assert (stored[0, 4:128] == 448).all() and (stored[0, 256:] == 448).all()


def test_pages_need_only_be_aligned_to_a_scale(device):
    def cache(start, stride):
        pool = torch.zeros(start + 2 * stride, dtype=torch.uint8, device=device)
        return mla.KVCache(SPEC, pool.as_strided((2, 5, 656), (stride, 656, 1), start))

    got, want, slots = cache(4, 3284), cache(4, 3284), torch.tensor([8, 1], device=device)
    keys = torch.randn(2, 576, device=device).split([512, 64], 1)
    got.write(slots, *keys)
    got.copy(slots, slots + 1)
    for own in (slots, slots + 1):
        reference.write(want, own, *keys)
    assert same_bytes(got, want)
    assert all(map(torch.equal, got.read(slots, torch.float32), reference.read(want, slots)))

    for start, stride in ((2, 3280), (0, 3282)):
        with pytest.raises(ValueError, match=f"storage has address .* page stride {stride}; .* multiples of 4"):
            cache(start, stride)


def scales_and_ropes(cache):
    rows = cache.storage.view(torch.uint8)
    return rows[..., 512:528].view(torch.float32), rows[..., 528:].view(BF16)


@pytest.mark.parametrize(("heads", "query_len"), [(6, 2), (12, 2), (40, 3)] if torch.cuda.is_available() else [(6, 2)])
def test_attention_takes_each_groups_own_scale(heads, query_len, kernels, device):
    case = DecodeCase(SPEC, heads, [3, 64, 1500 if device.type == "cuda" else 70], query_len, device, query_dtype=BF16)
    scales, _ = scales_and_ropes(case.cache)
    signs = torch.tensor([1, 1, -1, 0], device=device)[torch.randint(4, scales.shape)]
    scales *= signs * (0.3 + torch.rand_like(scales))
    case.verify(*case.decode())


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_attention_takes_scales_far_from_1(factor, kernels, device):
    case = DecodeCase(SPEC, 6, [70], 2, device, query_dtype=BF16)
    for part in scales_and_ropes(case.cache):
        part *= factor
    case.q /= factor
    case.verify(*case.decode())


@pytest.mark.parametrize("dtype", [torch.float16, FP8], ids=str)
def test_attention_takes_other_queries(dtype, device):
    case = DecodeCase(SPEC, 6, [3, 70], 2, device, query_dtype=dtype)
    scales, _ = scales_and_ropes(case.cache)
    scales *= 0.3 + torch.rand_like(scales)
    case.verify(*case.decode())


def test_storage_of_the_other_fp8_format_is_refused(device):
    with pytest.raises(ValueError, match=r"storage has shape \[2, 5, 576\]; it must be \[pages, 5, 656\]"):
        mla.KVCache(SPEC, torch.zeros(2, 5, 576, dtype=FP8, device=device))
