"""Faults that users of other MLA kernels have met.

Every `DecodeCase` also covers these: a padded page stride, NaN in a page's tail, junk in the page table, a
softmax scale other than 1 / sqrt(width), a peaked softmax, FP8 scales other than 1, and the LSE's base.
"""

import math

import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase
from mla_core.testing.measures import relative_error, same_bits
from mla_core.testing.plans import read_split_blocks

pytestmark = pytest.mark.usefixtures("kernels")

ON_GPU = torch.cuda.is_available()
SPEC, FP8_SPEC = mla.CacheSpec(), mla.CacheSpec(dtype=FP8)


@pytest.mark.parametrize("layout", ["plain", "shuffled"])
def test_pages_past_32_bit_offsets(layout, device):
    spec = mla.CacheSpec(480, layout=layout)
    case = DecodeCase(spec, 16, [481], 1, device)
    low = case.decode()
    pages = len(case.cache.storage)
    large = mla.KVCache(spec, torch.empty(7768 + pages, 480, 576, dtype=spec.dtype, device=device))
    large.storage[7768:] = case.cache.storage
    case.page_table[:, :2] += 7768
    assert all(map(same_bits, low, case.decode(cache=large)))


def test_queries_and_outputs_past_32_bit_offsets(device):
    case = DecodeCase(SPEC, 16, [70], 3, device)
    room = torch.empty(2**31 + 2**15, dtype=case.q.dtype, device=device)
    q = room.as_strided(case.q.shape, (2**30, 576, 1)).copy_(case.q)
    out = room.as_strided((3, 16, 512), (2**30, 512, 1), 2**14)
    assert all(map(same_bits, case.decode(), case.decode(q=q, out=out)))


@pytest.mark.parametrize("query_len", [0, 1])
def test_a_padding_request_is_zero_and_reads_no_page(query_len, device):
    case = DecodeCase(SPEC, 16, [5, 70, 130, 0], [1, 1, 1, query_len], device, padding_tokens=1 - query_len)
    case.page_table[3] = -1
    out, lse = case.decode()
    assert not out[3].any()
    assert (lse[3] == -math.inf).all()
    case.verify(out, lse)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, 64])
def test_nothing_before_the_pool_is_touched(page_size, device):
    """A TMA box that holds no key still reads at its descriptor's base. This pool begins a fresh mapping."""
    case = DecodeCase(mla.CacheSpec(page_size), 16, [5, 0], 1, device)
    torch.cuda.empty_cache()
    storage = torch.empty((1 << 17) // page_size, page_size, 576, dtype=torch.bfloat16, device=device)
    storage[: len(case.cache.storage)] = case.cache.storage
    case.verify(*case.decode(cache=mla.KVCache(case.spec, storage)))


def test_a_step_of_nothing_but_padding(device):
    for kv_lens in ([], [0, 0]):
        case = DecodeCase(SPEC, 16, kv_lens, 0, device, padding_tokens=3)
        out, lse = case.decode()
        assert not out.any()
        assert (lse == -math.inf).all()


def test_rows_before_the_first_request_are_zero(device):
    case = DecodeCase(SPEC, 16, [70, 9], [3, 1], device)
    case.query_starts[0] = 2
    out, lse = case.decode()
    assert not out[:2].any()
    case.verify(out, lse)


def test_a_wholly_masked_piece_has_no_weight(device, workers):
    workers(16)
    case = DecodeCase(SPEC, 16, [260], 8, device)
    step = case.build()
    assert {cut.pieces for cut in read_split_blocks(step)} == {5}
    case.verify(*case.decode(step))


@pytest.mark.parametrize("count", [1, 2, 3, 5, 9, 17, 33, 65, 132] if ON_GPU else [1, 2, 5])
def test_a_peaked_softmax_at_every_split_count(count, device, workers):
    workers(count)
    case = DecodeCase(SPEC, 64, [128 * count], 1, device, sharpness=12.0)
    step = case.build()
    assert len(read_split_blocks(step)) == count - 1
    case.verify(*case.decode(step))


@pytest.mark.parametrize("query_dtype", [FP8, torch.bfloat16, torch.float16], ids=str)
def test_a_peaked_softmax_over_fp8(query_dtype, device):
    case = DecodeCase(FP8_SPEC, 64, [700 if ON_GPU else 200], 1, device, query_dtype=query_dtype, sharpness=6.0)
    case.verify(*case.decode())


def test_values_past_the_range_of_float16_survive_a_cut(device):
    case = DecodeCase(SPEC, 16, [400], 1, device)
    case.cache.storage.mul_(2.0**20)
    case.scale *= 2.0**-20
    step = case.build()
    assert read_split_blocks(step)
    case.verify(*case.decode(step))


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_a_16_bit_query_of_any_size_keeps_its_accuracy_over_fp8(size, device):
    case = DecodeCase(FP8_SPEC, 16, [150], 1, device, query_dtype=torch.bfloat16)
    case.q *= size
    case.q[:, 1] = 0
    case.q[:, 2, 7] *= 30
    case.scale /= size
    case.verify(*case.decode())


def test_many_requests_too_short_to_fill_the_workers(device):
    size = 300 if ON_GPU else 12
    case = DecodeCase(SPEC, 16, [(0, 1, 2, 65)[index % 4] for index in range(size)], 1, device)
    first = case.decode()
    case.verify(*first)
    for _ in range(200 if ON_GPU else 1):
        assert all(map(same_bits, first, case.decode()))


def test_each_verified_token_uses_its_own_requests_pages(device):
    case = DecodeCase(SPEC, 16, [3 + index for index in range(256 if ON_GPU else 2)], 3, device)
    case.verify(*case.decode())


@pytest.mark.parametrize(("causal", "keys"), [(True, [9, 10]), (False, [10, 10])])
def test_how_many_keys_a_draft_block_sees(causal, keys, device):
    case = DecodeCase(SPEC, 4, [10], 2, device)
    _, lse = case.decode(case.build(causal=causal), q=torch.zeros_like(case.q))
    assert lse.exp().round().tolist() == [[count] * 4 for count in keys]


def test_scales_on_the_device_are_read_when_the_kernel_runs(device):
    case = DecodeCase(FP8_SPEC, 16, [19, 200], 1, device)
    case.cache.scale = torch.ones((), device=device)
    case.cache.scale.fill_(2.0)
    case.verify(*case.decode(q_scale=torch.tensor([case.q_scale], device=device)))


def test_a_scale_has_no_effect_on_a_16_bit_cache(device):
    case = DecodeCase(SPEC, 16, [19, 200], 1, device)
    unscaled, scaled = (mla.KVCache(SPEC, case.cache.storage, scale) for scale in (1.0, 0.06))
    assert all(map(same_bits, case.decode(cache=unscaled), case.decode(cache=scaled)))


def test_two_shards_merge_by_their_lse(device):
    whole = DecodeCase(SPEC, 16, [200], 1, device)
    parts = []
    for entries, length in ((slice(0, 1), 64), (slice(1, 4), 136)):
        lengths = torch.tensor([length], dtype=torch.int32, device=device)
        parts.append(whole.decode(whole.builder.build(whole.page_table[:, entries], lengths, whole.query_starts, 1)))
    out, lse = mla.merge(*zip(*parts, strict=True))
    want, want_lse = whole.expected()
    assert relative_error(out, want) < 0.004
    torch.testing.assert_close(lse, want_lse, atol=1e-3, rtol=0)


@pytest.mark.gpu
def test_memory_follows_neither_the_pool_nor_the_lengths(device):
    case = DecodeCase(FP8_SPEC, 16, [5, 70, 9, 30000], 1, device, query_dtype=torch.bfloat16)
    large = mla.KVCache.allocate(FP8_SPEC, 2**20 // 64, device)
    out, _ = case.decode(cache=large)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mla.decode(case.q, large, case.build(), scale=0.1, out=out, workspace=case.workspace)
    assert torch.cuda.max_memory_allocated() == before
