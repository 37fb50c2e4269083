"""Pins the bytes of the packed tokens other than DeepSeek-V3.2's, without their records, and runs each op."""

import dataclasses
import itertools
import math

import pytest
import torch

import mla_core as mla
from mla_core.absorbed import families
from mla_core.reference import cache as reference
from mla_core.reference import update as update_reference
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase, SparseCase
from mla_core.testing.expanded import ExtendCase
from mla_core.testing.numerics import NUMERICS
from mla_core.testing.pools import OTHER_TOKENS, all_bytes, junk_cache, same_bytes, varied_keys
from mla_core.tuning.decode import Shape

ON_GPU, BF16, FP16 = torch.cuda.is_available(), torch.bfloat16, torch.float16
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

each_token = pytest.mark.parametrize("name", OTHER_TOKENS)
pytestmark = pytest.mark.usefixtures("seed")


def each_query(interpreted):
    """Each token with each dtype of query, but in the interpreter only these."""
    pairs = itertools.product(OTHER_TOKENS, (BF16, FP16, FP8)) if ON_GPU else interpreted.items()
    return pytest.mark.parametrize(("name", "dtype"), list(pairs), ids=str)


def spec_of(name, page_size):
    return dataclasses.replace(OTHER_TOKENS[name], page_size=page_size)


def as_bytes(values, dtype):
    return values.to(dtype).view(torch.uint8).flatten().tolist()


def fp8_groups(latent, size, least_scale):
    """The bytes of the values, and the exponents of their scales."""
    groups = latent.view(-1, size)
    exponents = [math.ceil(math.log2(max(float(group.abs().max()) / 448, least_scale))) for group in groups]
    return as_bytes(groups / 2.0 ** torch.tensor(exponents)[:, None], FP8), exponents


def fp4_groups(latent, divide):
    """The bytes of the values, and those of their scales."""
    groups = latent.view(32, 16)
    scales = (groups.abs().amax(1, keepdim=True) / 6).clamp(2**-9, 448).to(FP8).float()
    codes = [
        min(range(8), key=lambda code: (abs(E2M1[code] - abs(x)), code % 2)) + (8 if math.copysign(1, x) < 0 else 0)
        for x in divide(groups, scales).flatten().tolist()
    ]
    return [even + 16 * odd for even, odd in zip(codes[0::2], codes[1::2], strict=True)], as_bytes(scales, FP8)


def token(name, key):
    """Its row, and what follows all rows of its page."""
    if name == "656-no-rope":
        values, exponents = fp8_groups(key, 128, 1e-4)
        return values + as_bytes(2.0 ** torch.tensor(exponents), torch.float32) + [0] * 128, []
    if name == "584":
        values, exponents = fp8_groups(key[:448], 64, 1e-4 / 448)
        return values + as_bytes(key[448:], BF16), [exponent + 127 for exponent in exponents] + [0]
    if name == "528":
        values, exponents = fp8_groups(key, 32, 1e-4 / 448)
        return values + [exponent + 127 for exponent in exponents], []
    if name == "288":
        values, scales = fp4_groups(key, torch.div)
        return values + scales, []
    values, scales = fp4_groups(key[:512], lambda x, scale: x * (1 / scale))
    by_place = sorted(range(32), key=lambda group: 8 * (group & 3) + (group >> 2))
    return values + as_bytes(key[512:].clamp(-448, 448), FP8) + [scales[group] for group in by_place], []


@each_token
def test_written_bytes_follow_the_description(name, kernel_and_reference, device):
    spec, slots = spec_of(name, 2), [9, 0, 6, 7, 3, 4, 11]
    cache, keys = junk_cache(spec, 12, device), varied_keys(spec.width).float()
    want = all_bytes(cache.storage).cpu().clone()
    pages = want.view(6, 2, 2 * int(name[:3]))[:, 1]
    for slot, key in zip(slots, keys, strict=True):
        (row, after), page, place = token(name, key), pages[slot // 2], slot % 2
        page[place * len(row) :][: len(row)] = torch.tensor(row)
        page[2 * len(row) + place * len(after) :][: len(after)] = torch.tensor(after)

    cache.write(torch.tensor(slots, device=device), *keys.to(device).split([512, spec.rope_dim], 1))

    assert torch.equal(all_bytes(cache.storage).cpu(), want)


def real_key(name, row, after):
    def numbers(part, dtype=FP8):
        return part.clone().view(dtype).double()

    def powers(part):
        return torch.where(part == 255, torch.nan, 2.0 ** (part.double() - 127))

    if name == "656-no-rope":
        return numbers(row[:512]) * numbers(row[512:528], torch.float32).repeat_interleave(128)
    if name == "584":
        return torch.cat([numbers(row[:448]) * powers(after[:7]).repeat_interleave(64), numbers(row[448:], BF16)])
    if name == "528":
        return numbers(row[:512]) * powers(row[512:]).repeat_interleave(32)
    codes = [byte >> shift & 15 for byte in row[:256].tolist() for shift in (0, 4)]
    values = torch.tensor([E2M1[code & 7] * (-1 if code & 8 else 1) for code in codes])
    if name == "288":
        return values * numbers(row[256:]).repeat_interleave(16)
    scales = numbers(row[320:])[[8 * (group & 3) + (group >> 2) for group in range(32)]]
    return torch.cat([values * scales.repeat_interleave(16), numbers(row[256:320])])


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@each_token
def test_any_bytes_are_read_as_the_description_says(name, kernel_and_reference, device):
    cache = junk_cache(spec_of(name, 16), 32, device)
    rows, afters = (
        cache.storage[1].view(torch.uint8).cpu().flatten().tensor_split([16 * 576 if name == "584" else 10**6])
    )
    want = torch.stack(
        [real_key(name, *parts) for parts in zip(rows.view(16, -1), afters.tensor_split(16), strict=True)]
    )
    got = torch.cat(cache.read(torch.arange(16, 32, device=device), torch.float32), 1)
    subnormal = 0 if ON_GPU or name != "584" else 2.0**-126  # The interpreter garbles those of bfloat16.
    torch.testing.assert_close(got.cpu(), want.float(), rtol=0, atol=subnormal, equal_nan=True)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@each_token
def test_what_is_not_finite_is_not_read_as_finite(name, kernel_and_reference, device):
    spec, slots = spec_of(name, 4), torch.arange(3, device=device)
    cache, keys = mla.KVCache.allocate(spec, 1, device), torch.full((3, spec.width), 3.0, device=device)
    keys[:, 130] = keys[:, -1] = torch.tensor([torch.nan, torch.inf, -torch.inf], device=device)
    cache.write(slots, *keys.split([512, spec.rope_dim], 1))
    got = torch.cat(cache.read(slots, torch.float32), 1)
    assert not got[:, [130, -1]].isfinite().any()
    assert (got[:, :128] == 3).all() and (got[:, 256:384] == 3).all()


@each_token
def test_a_slot_past_the_pool_gives_nan(name, kernel_and_reference, device):
    cache, slots = mla.KVCache.allocate(spec_of(name, 2), 2, device), torch.tensor([4, 1, 0], device=device)
    cache.copy(slots[:1], slots[1:2])
    got = torch.cat(cache.read(slots), 1)
    assert got[:2].isnan().all() and not got[2].any()


@pytest.mark.parametrize(("page_size", "stride"), [(2, 1728), (64, 37440), (72, 42048)])
def test_new_pages_of_584_bytes_are_padded_to_576(page_size, stride, device):
    storage = mla.KVCache.allocate(spec_of("584", page_size), 3, device).storage
    assert (storage.shape, storage.stride(), len(all_bytes(storage))) == (
        (3, page_size, 584),
        (stride, 584, 1),
        3 * stride,
    )


@pytest.mark.slow
def test_padded_pages_are_written_under_torch_compile(device):
    got, want = (mla.KVCache.allocate(spec_of("584", 2), 3, device) for _ in range(2))
    slots, keys = torch.tensor([5, 2], device=device), torch.randn(2, 512, device=device).split([512, 0], 1)
    torch.compile(lambda: got.write(slots, *keys), fullgraph=True, backend="aot_eager")()
    reference.write(want, slots, *keys)
    assert torch.equal(all_bytes(got.storage), all_bytes(want.storage))


@each_token
def test_the_updates_store_the_references_bytes(name, device):
    spec, slots = spec_of(name, 2), torch.tensor([3, -1, 0], device=device)
    got, in_place, want = (junk_cache(spec, 4, device) for _ in range(3))
    latent, k_rope = torch.randn(3, spec.width, device=device).to(BF16).split([512, spec.rope_dim], 1)
    q_latent, q_rope = torch.randn(3, 2, spec.width, device=device).to(BF16).split([512, spec.rope_dim], 2)
    rotary = mla.Rotary(torch.randn(8, spec.rope_dim, device=device).to(BF16), "gptj")
    update_reference.store(want, slots, latent, k_rope, rotary, positions := slots + 2)
    want_q = update_reference.query(q_latent, q_rope, rotary, positions)

    q = mla.update_cache(got, slots, latent, k_rope, q_latent, q_rope, rotary=rotary, positions=positions)
    mla.update_cache_(in_place, slots, latent, k_rope, q_rope, rotary=rotary, positions=positions)

    assert same_bytes(got, want) and same_bytes(in_place, want) and torch.equal(q, want_q.to(BF16))


@each_query({"352": BF16, "584": FP16})
@pytest.mark.parametrize("heads", [8, 16, 128] if ON_GPU else [3])
def test_decode(name, dtype, heads, device):
    for numerics in NUMERICS if ON_GPU else ["outliers"]:
        lengths = [3, 64, 5000] if ON_GPU else [70]
        case = DecodeCase(spec_of(name, 64), heads, lengths, 2, device, query_dtype=dtype, numerics=numerics)
        case.verify(*case.decode())


@each_query({"656-no-rope": BF16, "584": BF16, "528": FP8, "288": FP16})
@pytest.mark.parametrize("page_size", [2, 7] if ON_GPU else [2])
def test_sparse_attention(name, dtype, page_size, device):
    sizes = (64, 5, 2048) if ON_GPU else (3, 1, 60)
    case = SparseCase(spec_of(name, page_size), *sizes, device, context=100, query_dtype=dtype, ragged=ON_GPU)
    case.verify(*case.attend())


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize("name", OTHER_TOKENS if ON_GPU else ["288"])
def test_a_key_with_a_nan_makes_attention_nan(name, device):
    spec, slots = spec_of(name, 2), torch.arange(2, device=device)
    cache, keys = mla.KVCache.allocate(spec, 1, device), torch.randn(2, spec.width, device=device)
    keys[1, 7] = torch.nan
    cache.write(slots, *keys.split([512, spec.rope_dim], 1))
    q = torch.randn(1, 1, spec.width, device=device).to(BF16)
    assert mla.sparse_attention(q, cache, slots[None], scale=0.1).isnan().all()


@pytest.mark.parametrize("name", OTHER_TOKENS if ON_GPU else ["352"])
def test_extend(name, device):
    case = ExtendCase(spec_of(name, 2), [(130, 3000), (5, 0)] if ON_GPU else [(3, 21)], device, heads=1)
    case.verify(*case.run(case.plan()))


@each_token
def test_hopper_reads_each_format_with_a_bfloat16_query(name):
    obstacles = [families.Hopper().obstacle(Shape(OTHER_TOKENS[name], 64, dtype)) for dtype in (BF16, FP16)]
    assert obstacles[0] is None and "takes only a torch.bfloat16 query" in obstacles[1]
