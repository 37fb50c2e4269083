import dataclasses
import itertools

import pytest
import torch

import mla_core as mla
from mla_core.formats.tokens import quantise
from mla_core.reference import cache as reference
from mla_core.testing.pools import OTHER_TOKENS, junk_cache, same_bytes

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
LAYOUTS = ["plain", "segmented", "shuffled"]
SPECS = [
    *(mla.CacheSpec(dtype=dtype, layout=layout) for layout, dtype in itertools.product(LAYOUTS, [BF16, FP16, FP8])),
    mla.CacheSpec(1, 512, 64, FP8, "plain"),
    mla.CacheSpec(1, 256, 64, BF16, "segmented"),
    mla.CacheSpec(7, 256, 32, FP8, "segmented"),
    mla.CacheSpec(16, 512, 0, BF16, "plain"),
    mla.CacheSpec(32, 16, 16, FP8, "shuffled"),
    mla.CacheSpec(480, 128, 128, FP16, "shuffled"),
    mla.CacheSpec(64, dtype=FP8, format="fp8_ds_mla"),
    mla.CacheSpec(7, dtype=FP8, format="fp8_ds_mla"),
    *(dataclasses.replace(spec, page_size=7) for spec in OTHER_TOKENS.values()),
]
each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda s: f"{s.layout}-{s.page_size}-{s.stored_width}-{s.dtype}")

pytestmark = pytest.mark.usefixtures("seed")


def keys(spec, tokens, device, dtype=BF16):
    """Slices of a wider projection."""
    projected = torch.randn(tokens, 32 + spec.width, device=device).to(dtype)
    return projected.split([32, spec.latent_dim, spec.rope_dim], 1)[1:]


@each_spec
def test_write_and_read_match_their_references(spec, device):
    cache, want = junk_cache(spec, 960, device), junk_cache(spec, 960, device)
    slots = torch.randperm(960, device=device)[:19]
    slots[[2, 11]] = torch.tensor([-1, -70], device=device)
    latent, k_rope = keys(spec, 22, device)

    cache.write(slots, latent, k_rope)
    reference.write(want, slots, latent, k_rope)

    assert same_bytes(cache, want)
    for got, real in zip(cache.read(slots), reference.read(want, slots), strict=True):
        assert torch.equal(got, real.to(BF16 if spec.is_fp8 else spec.dtype))


@each_spec
def test_copy_moves_bytes_between_overlapping_slots(spec, device):
    cache, want = junk_cache(spec, 960, device), junk_cache(spec, 960, device)
    sources = torch.randperm(960, device=device)[:37]
    targets = sources.roll(11).int()
    sources[3], targets[20], sources[5] = -1, -1, sources[6].item()

    cache.copy(sources, targets)
    reference.copy(want, sources, targets)

    assert same_bytes(cache, want)


def test_copy_reads_every_source_before_it_writes(kernel_and_reference, device):
    count = 50_000 if device.type == "cuda" else 40
    cache = junk_cache(mla.CacheSpec(page_size=1), count + 1, device)
    before, slots = cache.storage.view(torch.uint8).clone(), torch.arange(count + 1, device=device)
    cache.copy(slots[:-1], slots[1:])
    assert torch.equal(cache.storage.view(torch.uint8), torch.cat([before[:1], before[:-1]]))


def test_skip_slot_keeps_the_padding_slot_out_of_everything(kernel_and_reference, device):
    spec = mla.CacheSpec()
    cache, before = junk_cache(spec, 64, device), junk_cache(spec, 64, device)
    padding = torch.tensor([0, 0, -1], device=device)
    cache.write(padding, *(part.fill_(torch.nan) for part in keys(spec, 3, device)), skip_slot=0)
    cache.copy(torch.tensor([0, 5], device=device), torch.tensor([6, 0], device=device), skip_slot=0)
    assert same_bytes(cache, before)
    assert not torch.cat(cache.read(padding, skip_slot=0), 1).any()


@pytest.mark.parametrize("on_device", [False, True])
def test_fp8_holds_real_over_scale_and_saturates(on_device, kernel_and_reference, device):
    scale = torch.tensor([0.75], device=device) if on_device else 0.75
    cache = mla.KVCache.allocate(mla.CacheSpec(dtype=FP8), 1, device, scale)
    real = torch.tensor([1.5, -0.375, 400, -1e30, torch.inf, -torch.inf], device=device)[:, None].repeat(1, 576)
    stored = torch.tensor([2, -0.5, 448, -448, 448, -448], device=device)[:, None].expand(-1, 576)
    slots = torch.arange(6, device=device)

    cache.write(slots, *real.split([512, 64], 1))

    assert torch.equal(cache.storage[0, :6].float(), stored)
    assert torch.equal(torch.cat(cache.read(slots, dtype=torch.float32), 1), stored * 0.75)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("scale", [0.06, 0.75, 3.0, 7.0, 1 / 448, 1e-20, 1e20])
def test_fp8_rounds_the_exact_quotient_of_every_bfloat16(scale, device):
    real = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(BF16).view(128, 512)
    real = real.where(~real.isnan(), 0)
    cache = mla.KVCache.allocate(mla.CacheSpec(128, rope_dim=0, dtype=FP8), 1, device, scale)
    cache.write(torch.arange(128, device=device), real, real[:, :0])
    assert torch.equal(cache.storage[0].view(torch.uint8), quantise(real, scale).view(torch.uint8))


@pytest.mark.parametrize("scale", [0.06, 0.3, 1.9999999, 37.0])
def test_fp8_rounds_the_exact_quotient_next_to_every_tie(scale, device):
    codes = torch.arange(127, dtype=torch.uint8, device=device).view(FP8).float()
    ties = ((codes[:-1] + codes[1:]) / 2 * scale).view(torch.int32)
    real = (ties[:, None] + torch.arange(-8, 8, dtype=torch.int32, device=device)).view(torch.float32)
    cache = mla.KVCache.allocate(mla.CacheSpec(126, 16, 16, FP8), 1, device, scale)
    cache.write(torch.arange(126, device=device), real, -real)
    want = quantise(torch.cat([real, -real], 1), scale)
    assert torch.equal(cache.storage[0].view(torch.uint8), want.view(torch.uint8))


def test_a_16_bit_cache_ignores_its_scale(kernel_and_reference, device):
    cache = mla.KVCache.allocate(mla.CacheSpec(), 1, device, scale=0.06)
    slots, real = torch.arange(3, device=device), keys(cache.spec, 3, device)
    cache.write(slots, *real)
    assert torch.equal(cache.storage[0, :3], torch.cat(real, 1))
    assert torch.equal(torch.cat(cache.read(slots), 1), torch.cat(real, 1))


def test_float32_is_exact_on_a_cpu(device):
    spec = mla.CacheSpec(16, dtype=torch.float32, layout="shuffled")
    if device.type != "cpu":
        with pytest.raises(TypeError, match="a GPU takes"):
            mla.KVCache.allocate(spec, 2, device)
    cache, slots, real = mla.KVCache.allocate(spec, 2, "cpu"), torch.tensor([30, 1]), keys(spec, 2, "cpu", spec.dtype)
    cache.write(slots, *real)
    assert torch.equal(torch.cat(cache.read(slots), 1), torch.cat(real, 1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets_past_32_bits(layout, device):
    spec = mla.CacheSpec(480, dtype=FP8, layout=layout)
    cache = mla.KVCache(spec, torch.empty(7769, 480, 576, dtype=FP8, device=device))
    low = mla.KVCache.allocate(spec, 2, device)
    cache.storage[-2:].zero_()
    slots, real = torch.tensor([3_728_271, 3_728_645], dtype=torch.int32, device=device), keys(spec, 2, device)

    for pool, own in ((cache, slots), (low, slots - 7767 * 480)):
        pool.write(own, *real)
        pool.copy(own, own + 1)

    assert torch.equal(cache.storage[-2:].view(torch.uint8), low.storage.view(torch.uint8))
    assert torch.equal(cache.read(slots + 1)[0], real[0].to(FP8).to(BF16))


def test_no_slots(kernel_and_reference, device):
    spec, none = mla.CacheSpec(), torch.empty(0, dtype=torch.int64, device=device)
    cache = junk_cache(spec, 64, device)
    cache.write(none, *keys(spec, 0, device))
    cache.write(none, *keys(spec, 3, device))
    cache.copy(none, none)
    assert [part.shape for part in cache.read(none)] == [(0, 512), (0, 64)]
    assert same_bytes(cache, junk_cache(spec, 64, device))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c, s, x, r: mla.KVCache("plain", c.storage), TypeError, "spec must be a CacheSpec"),
        (lambda c, s, x, r: mla.KVCache(c.spec, c.storage[:, :32]), ValueError, r"storage has shape \[2, 32, 576\]"),
        (lambda c, s, x, r: mla.KVCache(c.spec, c.storage.view(FP16)), TypeError, "storage has dtype torch.float16"),
        (lambda c, s, x, r: mla.KVCache(c.spec, c.storage[:1].expand(2, -1, -1)), ValueError, "storage has strides"),
        (lambda c, s, x, r: mla.KVCache(c.spec, c.storage, 0.0), ValueError, "scale is 0.0"),
        (lambda c, s, x, r: mla.KVCache(c.spec, c.storage, s.float()), ValueError, "scale .* one element"),
        (lambda c, s, x, r: mla.KVCache.allocate(c.spec, 0), ValueError, "pages is 0"),
        (lambda c, s, x, r: c.write([0, 1, 2], x, r), TypeError, "slots must be a tensor; got list"),
        (lambda c, s, x, r: c.write(s.float(), x, r), TypeError, "slots has dtype torch.float32"),
        (lambda c, s, x, r: c.write(s.to("meta"), x, r), ValueError, "slots is on meta"),
        (lambda c, s, x, r: c.write(s, x[:2], r[:2]), ValueError, "slots has 3 entries; .* 2 tokens"),
        (lambda c, s, x, r: c.write(s, r, x), ValueError, r"latent has shape \[3, 64\]; it must be \[tokens, 512\]"),
        (lambda c, s, x, r: c.write(s, x, r[:, None]), ValueError, r"k_rope has shape \[3, 1, 64\]"),
        (lambda c, s, x, r: c.write(s, x, x[:, ::8]), ValueError, "k_rope .* last stride must be 1"),
        (lambda c, s, x, r: c.write(s, x.to(FP8), r), TypeError, "latent has dtype torch.float8_e4m3fn"),
        (lambda c, s, x, r: c.write(s, x, r, skip_slot="0"), TypeError, "skip_slot must be an integer"),
        (lambda c, s, x, r: c.read(s, dtype=FP8), TypeError, "dtype is torch.float8_e4m3fn; .*bfloat16"),
        (lambda c, s, x, r: c.read(s[None]), ValueError, r"slots has shape \[1, 3\]"),
        (lambda c, s, x, r: c.copy(s, s[1:]), ValueError, "target_slots has 2 entries; it must have 3"),
        (lambda c, s, x, r: c.write(s + 126, x, r), ValueError, "slots holds 128; .* 127"),
        (lambda c, s, x, r: c.read(s + 126), ValueError, "slots holds 128"),
        (lambda c, s, x, r: c.copy(s + 126, s), ValueError, "source_slots holds 128"),
        (lambda c, s, x, r: c.copy(s, s + 126), ValueError, "target_slots holds 128"),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(call, error, message, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    cache = junk_cache(mla.CacheSpec(), 128, device)
    with pytest.raises(error, match=message):
        call(cache, torch.arange(3, device=device), *keys(cache.spec, 3, device))
    assert same_bytes(cache, junk_cache(cache.spec, 128, device))


def test_value_checks_let_skipped_slots_through(device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    cache = mla.KVCache.allocate(mla.CacheSpec(), 1, device)
    latent, k_rope = keys(cache.spec, 3, device)
    cache.write(torch.tensor([-5, 999, 63], device=device), latent, k_rope, skip_slot=999)
    assert torch.equal(cache.storage[0, 63, :512], latent[2])
