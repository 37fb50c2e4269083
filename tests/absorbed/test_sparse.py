"""`sparse_attention`: each token over a list of slots."""

import random

import pytest
import torch
import triton

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import BOUND, DecodeCase, SparseCase
from mla_core.testing.measures import relative_error, same_bits
from mla_core.testing.pools import OTHER_TOKENS, varied_keys

pytestmark = pytest.mark.usefixtures("kernels")

ON_GPU = torch.cuda.is_available()
BF16, FP16 = torch.bfloat16, torch.float16
WIDTHS = (512, 64) if ON_GPU else (32, 16)
SPEC = mla.CacheSpec(64, *WIDTHS)
CACHES = {
    "bf16": (SPEC, BF16),
    "fp16-segmented": (mla.CacheSpec(5, *WIDTHS, FP16, "segmented"), FP16),
    "fp8-shuffled": (mla.CacheSpec(16, *WIDTHS, FP8, "shuffled"), BF16),
    "fp8-query": (mla.CacheSpec(1, *WIDTHS, FP8), FP8),
    "no-rope": (mla.CacheSpec(64, WIDTHS[0], 0), BF16),
    "packed": (mla.CacheSpec(dtype=FP8, format="fp8_ds_mla"), BF16),
}


@pytest.mark.parametrize("cache", CACHES)
def test_random_lists_on_hostile_caches(cache, device):
    rng, (spec, dtype) = random.Random(cache), CACHES[cache]
    for seed in range(24 if ON_GPU else 1):
        heads = rng.choice((1, 8, 12, 64, 96, 128) if ON_GPU else (3, 12))
        tokens = rng.choice((1, 8, 64, 300) if ON_GPU else (1, 3))
        topk = rng.choice((1, 63, 64, 100, 2048, 2177) if ON_GPU else (100, 200))
        options = {"holes": rng.choice((0, 0.01, 0.5, 0.98)), "ragged": rng.random() < 0.5, "seed": seed}
        case = SparseCase(spec, heads, tokens, topk, device, query_dtype=dtype, **options)
        case.verify(*case.attend())


def test_a_list_of_every_visible_slot_equals_decode(device):
    case = DecodeCase(SPEC, 12, [200, 3], [2, 3], device)
    lists = [
        slots[: len(slots) - n] for slots, tokens in zip(case.slots, (2, 3), strict=True) for n in range(tokens)[::-1]
    ]
    indices = torch.nn.utils.rnn.pad_sequence(lists, batch_first=True, padding_value=-1)
    out, lse = mla.sparse_attention(case.q, case.cache, indices, scale=case.scale, return_lse=True)
    case.verify(out, lse)
    assert relative_error(out, case.decode()[0]) < BOUND


@pytest.mark.parametrize("topk", [0, 130])
def test_an_invalid_index_loads_nothing(topk, device):
    """Slot 0 holds NaN."""
    case = SparseCase(SPEC, 3, 2, topk, device, holes=1)
    out, lse = case.attend()
    assert not out.any()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("cache", ["bf16", "fp8-query", "packed"])
def test_a_padding_token_is_zero_whatever_its_query(cache, device):
    spec, dtype = CACHES[cache]
    case = SparseCase(spec, 3, 3, 70, device, query_dtype=dtype, ragged=True)
    case.lengths[:] = torch.tensor([70, 0, 70])
    case.indices[0], case.indices[2] = case.slots[0][:70], -1
    case.q[1:] = torch.nan
    case.verify(*case.attend())


def test_a_listed_key_that_holds_nan_shows(device):
    case = SparseCase(SPEC, 3, 1, 70, device, holes=0)
    case.cache.write(case.indices[0, :1], *case.q.new_full((1, sum(WIDTHS)), torch.nan).split(WIDTHS, 1))
    assert case.attend()[0].isnan().all()


def test_a_wide_index_does_not_wrap(device):
    case = SparseCase(SPEC, 3, 2, 70, device, holes=0)
    case.indices = case.indices.long()
    case.indices[:, ::2] = 1 << 32
    case.verify(*case.attend(q=case.q.split(WIDTHS, -1)))


def test_slots_past_32_bit_offsets(device):
    case = SparseCase(mla.CacheSpec(), 16, 1, 70, device, context=70, holes=0)
    low, pages = case.attend(), len(case.cache.storage)
    large = mla.KVCache(case.spec, torch.empty(58255 + pages, 64, 576, dtype=BF16, device=device))
    large.storage[58255:] = case.cache.storage
    assert all(map(same_bits, low, case.attend(cache=large, indices=case.indices + 58255 * 64)))


@pytest.mark.gpu
def test_calls_that_follow_each_other_do_not_overtake(device):
    """Each reads the last one's output, and plans other lengths into the buffer that the last one freed."""
    case, graph = SparseCase(SPEC, 64, 40, 700, device, ragged=True), torch.cuda.CUDAGraph()
    buffers, lengths = [case.q.clone(), case.q.clone()], [case.lengths, case.lengths // 5]

    def layers(between):
        for buffer in buffers:
            buffer.copy_(case.q)
        for layer in range(16):
            q, out = buffers[layer % 2], buffers[1 - layer % 2][..., :512]
            options = {"lengths": lengths[layer % 2], "out": out, "workspace": case.workspace, "return_lse": True}
            mla.sparse_attention(q, case.cache, case.indices, scale=case.scale, **options)
            between()
        return buffers[0].clone()

    want = layers(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        replayed = layers(lambda: None)
    for _ in range(50):
        graph.replay()
        assert same_bits(replayed, want)


def test_no_tokens(device):
    assert SparseCase(SPEC, 3, 0, 5, device).attend()[0].shape == (0, 3, WIDTHS[0])


@pytest.mark.gpu
def test_a_graph_follows_its_lists_and_nothing_compiles_again(device, monkeypatch):
    case, graph, compiled = SparseCase(SPEC, 16, 33, 2048, device, ragged=True), torch.cuda.CUDAGraph(), []
    case.attend()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    with torch.cuda.graph(graph):
        replayed = case.attend()
    for _ in range(3):
        case.lengths //= 7
        graph.replay()
        assert all(map(same_bits, replayed, case.attend()))
        case.verify(*replayed)
    for tokens in (1, 2, 16, 17):
        smaller = SparseCase(SPEC, 16, tokens, 31 * tokens, device, context=99 * tokens, ragged=True)
        smaller.verify(*smaller.attend())
    assert not compiled


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"indices": c.indices.float()}, TypeError, "indices has dtype"),
        (lambda c: {"indices": c.indices[:1]}, ValueError, r"indices has shape \[1, 8\]; it must be \[2, K\]"),
        (lambda c: {"indices": c.indices[:, ::2]}, ValueError, "indices has strides"),
        (lambda c: {"lengths": c.lengths[:1]}, ValueError, "lengths has shape"),
        (lambda c: {"lengths": c.lengths + 9}, ValueError, "each must be from 0 to 8"),
        (lambda c: {"q": c.q[:, :0], "out": None}, ValueError, "head count is 0"),
        (lambda c: {"q": (c.q[..., : WIDTHS[0]], c.q[:, :1, WIDTHS[0] :])}, ValueError, r"q\[1\] has shape"),
    ],
)
def test_refusals(change, error, message, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    case = SparseCase(SPEC, 3, 2, 8, device, context=10, ragged=True)
    with pytest.raises(error, match=message):
        case.attend(**change(case))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("spec", [*OTHER_TOKENS.values(), CACHES["packed"][0]], ids=[*OTHER_TOKENS, "656"])
def test_a_lone_key_comes_out_exactly_as_the_cache_reads_it(spec, heads, kernels, seed, device):
    """That shows each code's value and each scale's place. The last key holds a NaN."""
    cache, keys = mla.KVCache.allocate(spec, 1, device), varied_keys(spec.width, 9).to(device)
    keys[-1, 77] = torch.nan
    cache.write(slots := torch.arange(len(keys), device=device), keys[:, :512], keys[:, 512:])
    out = mla.sparse_attention(keys.new_zeros(len(keys), heads, spec.width), cache, slots[:, None].int(), scale=1.0)
    assert torch.equal(out[:-1], cache.read(slots[:-1])[0][:, None].expand(-1, heads, -1)) and out[-1].isnan().all()
