"""The bytes of an index page, and the quantised query."""

import importlib.util
import math
import struct

import pytest
import torch
import triton
import triton.language as tl

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.runtime.devices import INTERPRETED
from mla_core.testing import indexer as trials
from mla_core.testing.indexer import blank_cache
from mla_core.testing.measures import same_bits
from mla_core.testing.pools import all_bytes
from mla_core.testing.trials import Draw


def spread_keys(count, dtype):
    """Of all sizes, with zeros, and with largest values on each side of where the scale doubles."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.randn(count, 128, generator=generator) * torch.logspace(-7, 3, count)[:, None]
    keys[:4] = keys[-1].sign()
    keys[:4, 5] = torch.tensor([446, 448, -448, 450])
    keys[4] = 0
    return keys.to(dtype)


@pytest.mark.usefixtures("kernel_and_reference")
@pytest.mark.parametrize(("page_size", "dtype"), [(64, torch.bfloat16), (1, torch.float16), (7, torch.float32)])
def test_a_page_is_its_keys_values_and_then_their_scales(page_size, dtype, device):
    keys, pages = spread_keys(24, dtype), -(-100 // page_size)
    slots, want = [(37 * index + 3) % 100 for index in range(24)], bytearray(b"\xff" * pages * page_size * 132)
    for key, slot in zip(keys.double(), slots, strict=True):
        scale = 2.0 ** math.ceil(math.log2(max(key.abs().max(), 1e-4) / 448))
        page, place = slot // page_size * page_size * 132, slot % page_size
        want[page + place * 128 : page + place * 128 + 128] = (key / scale).to(FP8).view(torch.uint8).tolist()
        struct.pack_into("<f", want, page + page_size * 128 + place * 4, scale)

    cache = blank_cache(pages, page_size, device)
    mla.write_index_keys(cache, torch.tensor(slots, device=device), keys.to(device))
    assert cache.flatten().tolist() == list(want)
    assert (all_bytes(cache).view(pages, 2, -1)[:, 0] == 255).all()


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
@pytest.mark.slow
def test_the_page_is_the_one_that_vllm_writes(device, monkeypatch):
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("vLLM's writer needs an e4m3 type")
    from vllm.models.deepseek_v32.common import kernels

    if INTERPRETED:
        round_to_fp8_as_a_gpu_does(monkeypatch)
        # Where it finds no GPU, vLLM puts placeholders in the place of Triton.
        monkeypatch.setattr(kernels, "tl", tl)
        for name in ("_fp8_ue8m0_quantize", "_fp8_quant_and_cache_write"):
            function = getattr(kernels, name)
            monkeypatch.setattr(kernels, name, triton.jit(getattr(function, "fn", function)))

    @triton.jit
    def write(keys, slots, values, scales, WRITER: tl.constexpr):
        column = tl.arange(0, 128)
        key, slot = tl.load(keys + tl.program_id(0) * 128 + column), tl.load(slots + tl.program_id(0))
        WRITER(key, column < 128, slot, values, scales, 64, 64 * 132, column, 128, False, 16, 16, False, 448.0, False)

    keys = spread_keys(100, torch.bfloat16).to(device)
    slots = torch.randperm(192, generator=torch.Generator().manual_seed(0))[:100].to(device)
    ours, theirs = (torch.zeros(3, 64, 132, dtype=torch.uint8, device=device) for _ in range(2))
    mla.write_index_keys(ours, slots, keys)
    write[(100,)](keys.float(), slots, theirs.view(FP8), theirs.view(torch.float32), kernels._fp8_quant_and_cache_write)
    assert ours.any() and torch.equal(ours, theirs)


def round_to_fp8_as_a_gpu_does(monkeypatch):
    """The interpreter misrounds this one cast. torch's is the GPU's."""
    from triton.runtime import interpreter

    others = interpreter._convert_float

    def convert(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return others(values, source, target, rounding)
        return torch.from_numpy(values).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.mark.usefixtures("kernel_and_reference")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_key_with_no_slot_in_the_pool_is_not_stored(dtype, device):
    cache, only = blank_cache(2, 4, device), blank_cache(2, 4, device)
    keys, far = spread_keys(8, torch.bfloat16).to(device), 2**31 - 1 if dtype == torch.int32 else 2**32 + 1
    slots = torch.tensor([-1, 0, 8, 7, far, -far], dtype=dtype, device=device)
    mla.write_index_keys(cache, slots, keys, skip_slot=0)
    mla.write_index_keys(only, slots[3:4], keys[3:4])
    assert torch.equal(all_bytes(cache), all_bytes(only)) and (cache != 255).any()


@pytest.mark.usefixtures("kernel_and_reference")
def test_a_query_is_quantised_as_a_key_is_and_its_scale_goes_into_the_weight(device):
    q = spread_keys(21, torch.bfloat16).to(device).view(3, 7, 128).transpose(0, 1)
    weights = torch.linspace(-2, 2, 35, device=device).view(7, 5)[:, 1:4]
    cache = blank_cache(21, 1, device)
    mla.write_index_keys(cache, torch.arange(21, device=device), q.flatten(0, 1))
    values, scaled = mla.quantise_index_query(q, weights, scale=0.3)
    assert values.dtype == FP8 and same_bits(values.flatten(0, 1), cache[:, 0, :128])
    assert torch.equal(scaled, weights * cache[:, 0, 128:].view(torch.float32).view(7, 3) * 0.3)


@pytest.mark.usefixtures("kernel_and_reference")
def test_a_vector_that_is_not_finite_is_nan_and_the_largest_finite_one_is_not(device):
    q = torch.ones(1, 4, 128, device=device)
    q[0, :, 9] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.finfo(torch.float32).max])
    values, weights = mla.quantise_index_query(q, torch.ones(1, 4, device=device))
    assert values[0, :3].float().isnan().all() and weights[0, :3].isnan().all()
    assert values[0, 3, 9].float() == 256 and weights[0, 3] == 2.0**120


@pytest.mark.parametrize("seed", range(2))
def test_the_kernels_give_the_bytes_of_the_references(seed, device):
    trials.quantise(Draw(seed, device), page_size=16, heads=3, dtype=(torch.bfloat16, torch.float32)[seed % 2])
