"""Every op keeps its bound on keys and queries like a trained model's: outlier channels, constant ones, and sinks."""

import pytest
import torch

import mla_core as mla
from mla_core.reference import prefill as reference
from mla_core.runtime.checks import FP8
from mla_core.testing import trials
from mla_core.testing.cases import BOUND, DecodeCase, SparseCase
from mla_core.testing.expanded import ExtendCase, PrefillCase
from mla_core.testing.measures import relative_error
from mla_core.testing.numerics import NUMERICS, SINK_LEAD

pytestmark = pytest.mark.usefixtures("kernels")

ON_GPU, BF16, FP16 = torch.cuda.is_available(), torch.bfloat16, torch.float16
QUANTISED, PACKED = mla.CacheSpec(dtype=FP8), mla.CacheSpec(dtype=FP8, format="fp8_ds_mla")
CACHES = {
    "bf16": (mla.CacheSpec(), BF16),
    "fp16": (mla.CacheSpec(dtype=FP16), FP16),
    "fp8-bf16": (QUANTISED, BF16),
    "fp8-fp16": (QUANTISED, FP16),
    "packed-bf16": (PACKED, BF16),
    "packed-fp16": (PACKED, FP16),
}
every_cache = pytest.mark.parametrize(("spec", "dtype"), CACHES.values(), ids=CACHES)
every_height = pytest.mark.parametrize("heads", [16, 32, 64] if ON_GPU else [2])
KINDS = [kind for kind in NUMERICS if kind != "gaussian"]


@every_cache
@every_height
def test_decode_and_sparse_attention(spec, dtype, heads, device):
    for numerics in KINDS if ON_GPU else ["outliers"]:
        options = {"query_dtype": dtype, "numerics": numerics}
        dense = DecodeCase(spec, heads, [3, 64, 5000] if ON_GPU else [70], 1, device, **options)
        dense.verify(*dense.decode())
        if ON_GPU:
            sparse = SparseCase(spec, heads, 3, 2048, device, **options)
            sparse.verify(*sparse.attend())


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@every_height
def test_outliers_under_scales_that_are_no_powers_of_two(dtype, heads, device):
    """Other writers of the packed format store any scale, and 0 for a group of zeros."""
    case = DecodeCase(PACKED, heads, [1000 if ON_GPU else 60], 1, device, query_dtype=dtype, numerics="outliers")
    scales = case.cache.storage[..., 512:528].view(torch.float32)
    scales *= 1 + 0.01 * torch.rand(scales.shape, generator=torch.Generator(device).manual_seed(0), device=device)
    scales[:, ::3, 1] = scales[:, 1::5, 3] = 0
    case.verify(*case.decode())


@pytest.mark.gpu
@every_cache
@pytest.mark.parametrize("rows", [16, 64])
@pytest.mark.parametrize("end", [0, 1], ids=["first", "last"])
def test_128k_keys_beside_a_sink(end, rows, spec, dtype, device):
    trials.sink(trials.Draw(end, device), spec=spec, rows=rows, query_dtype=dtype)


def behind_a_sink(width, device):
    """A query, and keys whose first is a sink with no value: all of the output comes from probabilities of e^-18."""
    q, keys = torch.zeros(1, 1, width, device=device), 400 * torch.rand(64, width, device=device)
    keys[0], keys[:, -1], keys[0, -1], q[..., -1] = 0, 0, SINK_LEAD, 1
    return q.half(), keys.half()


@pytest.mark.parametrize("cache", ["fp16", "fp8-fp16"])
def test_a_probability_too_small_for_float16_counts_in_decode(cache, device, seed):
    (q, keys), slots = behind_a_sink(576, device), torch.arange(64, device=device)
    cache = mla.KVCache.allocate(CACHES[cache][0], 1, device)
    cache.write(slots, keys[:, :512], keys[:, 512:])
    keys = torch.cat(cache.read(slots, torch.float32), 1)
    want = (q.float() @ keys.T).softmax(-1) @ keys[:, :512]
    assert relative_error(mla.sparse_attention(q, cache, slots[None], scale=1.0), want) < BOUND


def test_a_probability_too_small_for_float16_counts_in_prefill(device, seed):
    q, keys = behind_a_sink(128, device)
    starts = (torch.tensor([0, count], device=device) for count in (1, 64))
    arguments = q, keys[:, None], keys[:, None, :64], *starts
    assert relative_error(mla.prefill(*arguments, scale=1.0), reference.prefill(*arguments, scale=1.0)[0]) < BOUND


@pytest.mark.parametrize("numerics", KINDS)
def test_prefill_and_extend(numerics, device):
    lengths = [(130, 20_000), (200, 200)] if ON_GPU else [(3, 70)]
    for dtype in (BF16, FP16):
        PrefillCase.make(lengths, device, heads=1, dtype=dtype, numerics=numerics).verify()
    case = ExtendCase(mla.CacheSpec(latent_dim=64, dtype=FP8), lengths, device, heads=1, numerics=numerics)
    case.verify(*case.run(case.plan(chunk_tokens=4096)))
