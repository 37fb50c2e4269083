import itertools
import math

import pytest
import torch

import mla_core as mla
from mla_core.reference import update as reference
from mla_core.testing.pools import all_bytes, junk_cache, same_bytes

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
SLOTS, POSITIONS = 960, 50

ON_GPU = torch.cuda.is_available()
FULL = list(itertools.product(["plain", "segmented", "shuffled"], [BF16, FP16, FP8], ["neox", "gptj", None]))
GRID = [
    *((mla.CacheSpec(dtype=d, layout=layout), style, 16) for layout, d, style in FULL[:: 1 if ON_GPU else 4]),
    *((mla.CacheSpec(), "gptj", heads) for heads in (1, 6, 12, 24, 48, 96, 128)[: 7 if ON_GPU else 2]),
    (mla.CacheSpec(1, 256, 64, FP8), "gptj", 3),
    (mla.CacheSpec(7, 256, 32, BF16, "segmented"), "neox", 5),
    (mla.CacheSpec(16, 512, 0, FP8, "shuffled"), None, 2),
    (mla.CacheSpec(16, 512, 0, BF16), "neox", 2),
    (mla.CacheSpec(480, 16, 16, FP8, "shuffled"), "neox", 7),
    (mla.CacheSpec(32, 128, 128, FP16), "gptj", 7),
    (mla.CacheSpec(64, dtype=FP8, format="fp8_ds_mla"), "gptj", 8),
    (mla.CacheSpec(7, dtype=FP8, format="fp8_ds_mla"), None, 3),
]
grid = pytest.mark.parametrize(
    ("spec", "style", "heads"),
    GRID,
    ids=[f"{s.layout}-{s.page_size}-{s.stored_width}-{s.dtype}-{style}-{heads}" for s, style, heads in GRID],
)

pytestmark = pytest.mark.usefixtures("seed")


def step(spec, device, style="gptj", heads=16, tokens=5):
    """The arguments of `update_cache`, with an engine's strides. One slot is -1, and the last token has none.

    Inputs are bfloat16 or float16, so the rope's products are exact in float32, fused or not, and bytes compare equal.
    """

    def normal(*shape):
        return torch.randn(*shape, device=device).to(FP16 if spec.dtype == FP16 else BF16)

    slots = torch.randperm(SLOTS, device=device)[: max(tokens - 1, 0)]
    slots[1:2] = -1
    _, latent, k_rope = normal(tokens, 32 + spec.width).split([32, spec.latent_dim, spec.rope_dim], 1)
    return {
        "cache": junk_cache(spec, SLOTS, device),
        "slots": slots,
        "latent": latent,
        "k_rope": k_rope,
        "q_latent": normal(heads, tokens, spec.latent_dim).transpose(0, 1),
        "q_rope": normal(tokens, heads, 128 + spec.rope_dim)[..., 128:],
        "rotary": style and mla.Rotary(normal(POSITIONS, spec.rope_dim), style),
        "positions": torch.randint(POSITIONS, (tokens,), device=device),
    }


def without_q_latent(args):
    return {name: value for name, value in args.items() if name != "q_latent"}


def expected(args, skip_slot=-1, **options):
    """The cache and the query that the references give."""
    cache, rotation = args["cache"], (args["rotary"], args["positions"])
    want = junk_cache(cache.spec, SLOTS, cache.device, cache.scale)
    reference.store(want, args["slots"], args["latent"], args["k_rope"], *rotation, skip_slot)
    return want, reference.query(args["q_latent"], args["q_rope"], *rotation, **options)


@grid
def test_matches_its_reference(spec, style, heads, device):
    args = step(spec, device, style, heads, tokens=333 if ON_GPU else 5)
    inputs = [args[name] for name in ("k_rope", "q_rope")]
    before = [all_bytes(tensor).clone() for tensor in inputs]
    cache, want = expected(args)

    q = mla.update_cache(**args)

    assert q.dtype == args["q_latent"].dtype and q.is_contiguous()
    assert torch.equal(q, want.to(q.dtype))
    assert same_bytes(args["cache"], cache)
    assert all(map(torch.equal, map(all_bytes, inputs), before))


@grid
def test_in_place_matches_its_reference(spec, style, heads, device):
    args = step(spec, device, style, heads, tokens=333 if ON_GPU else 5)
    cache, _ = expected(args)
    wanted = []
    for rope in (args["k_rope"][:, None], args["q_rope"]):
        wanted.append(whole := all_bytes(rope).clone())
        view = whole.view(rope.dtype).as_strided(rope.shape, rope.stride(), rope.storage_offset())
        view.copy_(reference.rotate(rope, args["rotary"], args["positions"]))

    mla.update_cache_(**without_q_latent(args))

    assert same_bytes(args["cache"], cache)
    assert all(map(torch.equal, map(all_bytes, (args["k_rope"], args["q_rope"])), wanted))


@pytest.mark.parametrize(("style", "first", "second"), [("neox", 3, 35), (" GPTJ", 6, 7)])
def test_the_style_says_which_columns_pair_up(style, first, second, kernel_and_reference, device):
    """At position 1, pair 3 turns by 30 degrees and no other pair turns."""
    angles = torch.zeros(2, 32, device=device)
    angles[1, 3] = math.pi / 6
    rotation = {"rotary": mla.Rotary(torch.cat([angles.cos(), angles.sin()], 1), style)}
    rotation["positions"] = slots = torch.tensor([1], dtype=torch.int32, device=device)
    latent, rope = torch.zeros(1, 512, device=device), torch.arange(64.0, device=device)[None]
    want = rope.clone()
    want[0, first], want[0, second] = first * 0.75**0.5 - second / 2, second * 0.75**0.5 + first / 2
    cache, q_rope = mla.KVCache.allocate(mla.CacheSpec(), 1, device), rope[None].clone()

    q = mla.update_cache(cache, slots, latent, rope, latent[None], q_rope, **rotation)
    assert torch.equal(cache.storage[0, 1:2, 512:], want.to(BF16))
    mla.update_cache_(cache, slots + 1, latent, rope, q_rope, **rotation)
    assert torch.equal(cache.storage[0, 2:3, 512:], want.to(BF16))

    for rotated in (q[0, :, 512:], q_rope[0], rope):
        torch.testing.assert_close(rotated, want)


def test_a_skipped_token_still_gets_its_query(kernel_and_reference, device):
    args = step(mla.CacheSpec(), device) | {"slots": torch.tensor([-1, 0, 0], dtype=torch.int32, device=device)}
    args["latent"].fill_(torch.nan)
    want = expected(args)[1].to(BF16)

    assert torch.equal(mla.update_cache(**args, skip_slot=0), want)
    mla.update_cache_(**without_q_latent(args), skip_slot=0)

    assert torch.equal(args["q_rope"], want[..., 512:])
    assert same_bytes(args["cache"], junk_cache(mla.CacheSpec(), SLOTS, device))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("dtype", [FP8, BF16], ids=str)
def test_fp8_query_has_its_own_scale_and_saturates(dtype, on_device, kernel_and_reference, device):
    args = step(mla.CacheSpec(dtype=dtype), device, heads=3)
    args["q_latent"][0, 0, :2] = torch.tensor([1e4, -torch.inf])
    options = {"q_scale": torch.tensor(0.3, device=device) if on_device else 0.3}
    options["q_factor"] = torch.rand(5, device=device) + 1
    cache, want = expected(args, **options)

    q = mla.update_cache(**args, **options)

    assert q.dtype == FP8 and q[0, 0, :2].float().tolist() == [448, -448]
    assert torch.equal(q.view(torch.uint8), want.view(torch.uint8))
    assert same_bytes(args["cache"], cache)


def test_q_factor_scales_the_whole_query_and_no_key(kernel_and_reference, device):
    args = step(mla.CacheSpec(), device, heads=3)
    factor = torch.tensor([1, 2, 0.5, 1.25, 3], dtype=BF16, device=device)
    cache, plain = expected(args)
    assert torch.equal(mla.update_cache(**args, q_factor=factor), (plain * factor[:, None, None]).to(BF16))
    assert same_bytes(args["cache"], cache)


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
def test_out_may_be_an_unaligned_head_major_view(dtype, kernel_and_reference, device):
    args = step(mla.CacheSpec(), device, heads=3)
    buffer = torch.full((3, 5, 579), torch.nan, dtype=dtype, device=device)
    out = buffer.transpose(0, 1)[..., 1:577]
    assert mla.update_cache(**args, out=out) is out
    assert torch.equal(out, expected(args)[1].to(dtype))
    assert buffer.isnan().sum() == 3 * 5 * 3


@pytest.mark.parametrize("strides", [(2**30, 576, 1), (576, 2**30, 1)], ids=["token-major", "head-major"])
def test_query_offsets_past_32_bits(strides, device):
    args = step(mla.CacheSpec(), device, heads=3, tokens=3)
    want = expected(args)[1].to(BF16)
    memory = torch.empty(2**31 + 4096, dtype=BF16, device=device)
    q, out = (memory.as_strided(want.shape, strides, start) for start in (0, 2048))
    args["q_latent"], args["q_rope"] = q.copy_(torch.cat([args["q_latent"], args["q_rope"]], 2)).split([512, 64], 2)

    assert torch.equal(mla.update_cache(**args, out=out), want)
    mla.update_cache_(**without_q_latent(args))
    assert torch.equal(q, want)


@pytest.mark.parametrize(("tokens", "heads"), [(0, 16), (1, 16), (3, 0)])
def test_empty_and_single(tokens, heads, kernel_and_reference, device):
    args = step(mla.CacheSpec(), device, heads=heads, tokens=tokens)
    cache, want = expected(args)
    assert torch.equal(mla.update_cache(**args), want.to(BF16))
    mla.update_cache_(**without_q_latent(args))
    assert torch.equal(args["q_rope"], want[..., 512:].to(BF16))
    assert same_bytes(args["cache"], cache)


@pytest.mark.gpu
def test_a_graph_follows_its_inputs(device, monkeypatch):
    """Each launch may start before the one that it depends on has ended."""
    monkeypatch.setenv("MLA_CHECK", "1")
    spec, scale = mla.CacheSpec(dtype=FP8, layout="segmented"), torch.tensor(1.0, device=device)

    def layers(args):
        args["cache"].scale = scale
        for _ in range(4):
            mla.update_cache_(**without_q_latent(args))
            args["cache"].copy(args["slots"], args["slots"].flip(0))
            latent, k_rope = args["cache"].read(args["slots"])
            args["cache"].write(args["slots"].flip(0), latent, k_rope)
            mla.update_cache_(**without_q_latent(args))
            q = mla.update_cache(**args, q_scale=scale)
        return q

    captured, graph = step(spec, device, tokens=900), torch.cuda.CUDAGraph()
    layers(step(spec, device))
    with torch.cuda.graph(graph):
        q = layers(captured)
    fresh = step(spec, device, tokens=900) | {"rotary": captured["rotary"]}
    for name in fresh.keys() - {"cache", "rotary"}:
        captured[name].copy_(fresh[name])
    scale.fill_(0.3)

    graph.replay()

    monkeypatch.setenv("MLA_KERNELS", "torch")
    assert torch.equal(q.view(torch.uint8), layers(fresh).view(torch.uint8))
    assert same_bytes(captured["cache"], fresh["cache"])


SHARED_MISTAKES = [
    ("cache", lambda cache: cache.storage, TypeError, "cache must be a KVCache"),
    ("slots", lambda slots: slots.repeat(2), ValueError, "slots has 8 entries"),
    ("slots", lambda slots: slots * 0 + SLOTS, ValueError, "slots holds 960"),
    ("k_rope", lambda x: x[1:], ValueError, r"k_rope has shape \[4, 64\]; it must be \[5, 64\]"),
    ("q_rope", lambda x: x[:, 0], ValueError, r"q_rope has shape \[5, 64\]"),
    ("rotary", lambda rotary: rotary.cos_sin, TypeError, "rotary must be a Rotary"),
    ("rotary", lambda rotary: mla.Rotary(rotary.cos_sin[:, :32]), ValueError, r"cos_sin has shape \[50, 32\]"),
    ("rotary", lambda rotary: mla.Rotary(rotary.cos_sin.to("meta")), ValueError, "cos_sin is on meta"),
    ("positions", lambda _: None, TypeError, "positions is None"),
    ("positions", lambda x: x[1:], ValueError, r"positions has shape \[4\]"),
    ("positions", lambda x: x * 0 + POSITIONS, ValueError, "positions holds 50; each must be from 0 to 49"),
    ("positions", lambda x: x * 0 - 1, ValueError, "positions holds -1"),
]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        *SHARED_MISTAKES,
        ("q_latent", lambda x: x.to(FP8), TypeError, "q_latent has dtype torch.float8_e4m3fn"),
        ("q_rope", lambda x: x[:, 1:], ValueError, r"q_rope has shape \[5, 15, 64\]; it must be \[5, 16, 64\]"),
        ("q_scale", lambda _: -1.0, ValueError, "q_scale is -1.0"),
        ("q_scale", lambda _: 1.0, TypeError, "out has dtype torch.bfloat16; it must be torch.float8_e4m3fn"),
        ("q_factor", lambda _: 2.0, TypeError, "q_factor must be a tensor"),
        ("out", lambda x: x.to(FP8), TypeError, "out has dtype torch.float8_e4m3fn"),
        ("out", lambda x: x[..., :512], ValueError, r"out has shape \[5, 16, 512\]"),
        ("out", lambda x: x[:1].expand(5, -1, -1), ValueError, "out .* must not share memory"),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(name, spoil, error, message, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    args = step(mla.CacheSpec(), device) | {"out": torch.zeros(5, 16, 576, dtype=BF16, device=device)}
    with pytest.raises(error, match=message):
        mla.update_cache(**args | {name: spoil(args.get(name))})
    assert same_bytes(args["cache"], junk_cache(mla.CacheSpec(), SLOTS, device)) and not args["out"].any()


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        *SHARED_MISTAKES,
        ("k_rope", lambda x: x[:1].expand(5, -1), ValueError, "k_rope .* must not share memory"),
        ("q_rope", lambda x: x[:, :1].expand(-1, 16, -1), ValueError, "q_rope .* must not share memory"),
    ],
)
def test_bad_argument_in_place_is_named_and_nothing_is_written(name, spoil, error, message, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    args = without_q_latent(step(mla.CacheSpec(), device))
    q_rope = args["q_rope"].clone()
    with pytest.raises(error, match=message):
        mla.update_cache_(**args | {name: spoil(args[name])})
    assert same_bytes(args["cache"], junk_cache(mla.CacheSpec(), SLOTS, device)) and args["q_rope"].equal(q_rope)


@pytest.mark.parametrize(
    ("cos_sin", "style", "error", "message"),
    [
        (torch.ones(4, 64), "llama", ValueError, "style is 'llama'; it must be neox or gptj"),
        (torch.ones(4, 64), True, TypeError, "style must be a string"),
        (torch.ones(4, 63), "neox", ValueError, "even number of columns"),
        (torch.ones(4, 2, 32), "neox", ValueError, r"cos_sin has shape \[4, 2, 32\]"),
        (torch.ones(4, 32, dtype=torch.complex64), "neox", TypeError, "cos_sin has dtype torch.complex64"),
    ],
)
def test_bad_rotary(cos_sin, style, error, message):
    with pytest.raises(error, match=message):
        mla.Rotary(cos_sin, style)


@pytest.mark.gpu
def test_a_remembered_kernel_is_not_used_for_operands_that_it_does_not_fit(device):
    """The first write's kernel copies 16 bytes at a time, and takes a 32-bit `skip_slot`."""
    cache, slots = mla.KVCache.allocate(mla.CacheSpec(), 1, device), torch.arange(4, device=device)
    rows = torch.randn(4, 592, device=device).bfloat16()
    for first, dtype, skip_slot in ((0, BF16, None), (16, BF16, None), (1, BF16, None), (0, torch.float32, 1 << 32)):
        keys = rows.to(dtype)[:, first : first + 576]
        cache.write(slots, keys[:, :512], keys[:, 512:], skip_slot=skip_slot)
        assert torch.equal(cache.storage[0, :4], keys.bfloat16())
