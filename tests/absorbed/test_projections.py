"""`update_cache(w_uk=)` and attention's `w_uv=`, beside the chain of ops and `torch.bmm` that they replace."""

import functools

import pytest
import torch

import mla_core as mla
from mla_core.absorbed.families import Hopper
from mla_core.absorbed.projection import least_batches
from mla_core.reference.projection import per_head
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase, SparseCase, poisoned
from mla_core.testing.measures import relative_error, same_bits
from mla_core.testing.offline import GPUS
from mla_core.testing.pools import junk_cache, same_bytes
from mla_core.testing.sharing import SharingCase, groups_of
from mla_core.testing.variants import record_variants
from mla_core.tuning import projection as tuning

pytestmark = pytest.mark.usefixtures("seed")

BF16, FP16 = torch.bfloat16, torch.float16
ON_GPU = torch.cuda.is_available()
R, E = (512, 64) if ON_GPU else (32, 16)
SPEC = mla.CacheSpec(64, R, E)


def matrices(heads, nope, value, device, dtype=BF16):
    """W_UK and W_UV as views of a checkpoint's `kv_b_proj`."""
    w_uk, w_uv = (torch.randn(heads, nope + value, R, device=device) / R**0.5).to(dtype).split([nope, value], 1)
    return w_uk, w_uv.mT


def assert_as_good_as_the_chain(got, latents, exact, w_uv):
    want = per_head(exact, w_uv)
    assert relative_error(got, want) <= 1.02 * relative_error(per_head(latents, w_uv).to(got.dtype), want)


@pytest.mark.parametrize(
    ("spec", "query_dtype", "dtype", "value"),
    [
        (SPEC, BF16, BF16, 256),
        (mla.CacheSpec(16, R, E, FP8), FP8, FP16, 40),
        (mla.CacheSpec(64, R // 2, 0), BF16, BF16, 128),
    ],
    ids=["glm", "fp8", "narrow"],
)
def test_decode_projects_its_result(spec, query_dtype, dtype, value, device, kernels):
    case = DecodeCase(spec, 3, [200, 0, 70], [2, 1, 1], device, query_dtype=query_dtype, padding_tokens=1)
    step, (_, w_uv) = case.build(), matrices(3, 16, value, device, dtype)
    w_uv = w_uv[:, : spec.latent_dim]
    latents, plain_lse = case.decode(step, out=poisoned((5, 3, spec.latent_dim), dtype, device))
    out, lse = case.decode(step, w_uv=w_uv, out=None)
    assert (out.shape, out.dtype) == ((5, 3, value), dtype)
    assert_as_good_as_the_chain(out, latents, case.expected()[0], w_uv)
    torch.testing.assert_close(lse, plain_lse, rtol=1e-6, atol=1e-6)  # Its float32 sum has another order.
    assert not out[2].any() and not out[4].any()


def assert_projects_every_request(case, value):
    """Each token by itself, so that none can hide behind the others."""
    w_uv = matrices(case.heads, 16, value, case.device)[1]
    out, lse = case.decode(w_uv=w_uv, out=poisoned((len(case.q), case.heads, value), BF16, case.device))
    (latents, plain_lse), exact = case.decode(), case.expected()[0]
    assert_as_good_as_the_chain(out, latents, exact, w_uv)
    for got, want in zip(out, per_head(exact, w_uv), strict=True):
        assert relative_error(got, want) <= 0.005 if want.any() else not got.any()
    torch.testing.assert_close(lse, plain_lse, rtol=1e-6, atol=1e-6)


BATCHES = {
    "one long request": (5, [20000 if ON_GPU else 700], 1),
    "a request in one piece": (2, [60], 1),
    "drafts in several blocks": (24, [900, 70, 0], [3, 2, 0]),
    "too many for one launch": (2, [300, *[30] * 3], [1, 14, 14, 14]),
}
if ON_GPU:
    BATCHES |= {
        f"{heads} heads, {requests} x {new}": (heads, [40000, *range(500, 400 * requests, 400)][:requests], new)
        for heads in (16, 20, 64, 128)
        for requests, new in ((1, 1), (1, 2), (3, 1), (8, 1), (4, 4), (27, 1))
    }


@pytest.mark.parametrize(("heads", "kv_lens", "query_lens"), BATCHES.values(), ids=BATCHES)
def test_rows_in_any_number_of_pieces_are_projected(heads, kv_lens, query_lens, device, kernels):
    padding = len(kv_lens) // 3
    assert_projects_every_request(DecodeCase(SPEC, heads, kv_lens, query_lens, device, padding_tokens=padding), 128)


def test_a_row_may_have_more_partials_than_are_loaded_at_once(device, kernels, workers):
    workers(40)
    assert_projects_every_request(DecodeCase(SPEC, 2, [2600, 3], 1, device), 32)


def test_rows_that_share_a_prefix_are_projected(device, kernels):
    prefix = 30000 if ON_GPU else 1280
    kv_lens, forks = [prefix + 70, 300, prefix + 3, prefix + 500], [(2, 0, prefix), (3, 0, prefix)]
    case = SharingCase(SPEC, 6, kv_lens, [2, 1, 1, 2], device, forks, padding_tokens=1)
    assert groups_of(case.build()).keys() == {(0, 2, 3)}
    assert_projects_every_request(case, 32)


def test_an_invalid_request_spoils_no_other(device, kernels):
    case = DecodeCase(SPEC, 2, [500, 600, 40], 1, device)
    w_uv, want = matrices(2, 16, 32, device)[1], case.expected()[0]
    case.page_table[1, 4] = -1
    out, lse = case.decode(w_uv=w_uv, out=None)
    assert out[1].isnan().all() and lse[1].isnan().all()
    assert relative_error(out[::2], per_head(want[::2], w_uv)) <= 0.005


@pytest.mark.parametrize("invariant", [False, True])
def test_sinks_count_in_a_projected_result(invariant, device, kernels):
    case = SparseCase(SPEC, 4, 2, 2048 if ON_GPU else 300, device)
    w_uv, options = matrices(4, 16, 32, device)[1], {"sinks": torch.arange(4.0, device=device) * 4}
    exact = mla.sparse_attention(case.q, case.cache, case.indices, scale=case.scale, **options)
    out, _ = case.attend(w_uv=w_uv, out=None, batch_invariant=invariant, **options)
    assert relative_error(out, per_head(exact, w_uv)) <= 0.005 < relative_error(exact, case.attend()[0]) / 10


@pytest.mark.skipif(ON_GPU, reason="watches the interpreter; the engine tests trace a GPU")
def test_a_small_step_takes_three_launches(device):
    case, (w_uk, w_uv) = DecodeCase(SPEC, 2, [300], 1, device), matrices(2, 16, 16, device)
    step, (latent, k_rope) = case.build(), case.q[:, 0].split([R, E], -1)
    with record_variants() as launched:
        q = mla.update_cache(case.cache, case.slots[0][-1:], latent, k_rope, *case.q[..., :32].chunk(2, -1), w_uk=w_uk)
        case.decode(step, q=q, w_uv=w_uv, out=None)
    assert sorted(name for name, _ in launched) == ["portable_decode", "portable_project", "store_kernel"]


def test_sparse_attention_projects_into_a_strided_out_and_keeps_nan(device, kernels):
    case = SparseCase(SPEC, 2, 3, 40, device, ragged=True)
    case.lengths[1] = -1
    room, w_uv = poisoned((2, 3, 64), BF16, device), matrices(2, 16, 48, device)[1].contiguous()
    out, _ = case.attend(w_uv=w_uv, out=room.transpose(0, 1)[..., :48])
    assert out[1].isnan().all() and room[..., 48:].isnan().all()
    assert_as_good_as_the_chain(out[::2], case.attend()[0][::2], case.expected()[0][::2], w_uv)


def test_absorbing_stores_a_packed_token_as_the_plain_update_does(device):
    spec = mla.CacheSpec(2, 512, 0, FP8, format="fp8_ds_mla_v4")
    fused, apart = junk_cache(spec, 8, device), junk_cache(spec, 8, device)
    latent, q_nope, w_uk = (
        torch.randn(shape, device=device).to(BF16) for shape in ((3, 512), (3, 1, 16), (1, 16, 512))
    )
    keys = torch.tensor([5, 0, 2], device=device), latent, latent[:, :0]
    q = mla.update_cache(fused, *keys, q_nope, q_nope[..., :0], w_uk=w_uk)
    apart.write(*keys)
    assert same_bytes(fused, apart) and relative_error(q, per_head(q_nope, w_uk)) < 0.002


def test_a_reloaded_weight_takes_effect_and_a_batch_does_not(device, kernels):
    case = DecodeCase(SPEC, 2, [40, 50], [1, 34], device, batch_invariant=True)
    w_uv = matrices(2, 16, 16, device)[1]
    among, _ = case.decode(w_uv=w_uv, out=None)
    step = case.builder.build(case.page_table[1:], case.kv_lens[1:], case.query_starts[:2], 1)
    w_uv.mul_(2)
    assert same_bits(case.decode(step, q=case.q[-1:], w_uv=w_uv, out=None)[0], 2 * among[-1:])


@pytest.mark.parametrize(
    ("tokens", "heads", "nope", "rope", "q_scale"), [(131, 2, 192, E, None), (3, 5, 24, 0, 0.25)], ids=["glm", "fp8"]
)
def test_update_cache_absorbs_the_query(tokens, heads, nope, rope, q_scale, device, kernel_and_reference):
    spec = mla.CacheSpec(16, R, rope, FP8 if q_scale else BF16)
    fused, apart = junk_cache(spec, 256, device), junk_cache(spec, 256, device)
    q_nope, q_rope = torch.randn(tokens, heads, nope + rope, device=device).to(BF16).split([nope, rope], -1)
    keys = torch.randn(tokens, R + rope, device=device).to(BF16).split([R, rope], -1)
    slots, w_uk = torch.randperm(256, device=device)[: tokens - 1], matrices(heads, nope, 16, device)[0]
    slots[1] = 256  # A key that is lost makes its query NaN.
    options = {"rotary": mla.Rotary(torch.randn(9, rope, device=device)), "q_scale": q_scale}
    options |= {"positions": torch.arange(tokens, device=device) % 9, "q_factor": torch.rand(tokens, device=device) + 1}

    q = mla.update_cache(fused, slots, *keys, q_nope, q_rope, w_uk=w_uk, **options).float()
    want = mla.update_cache(apart, slots, *keys, per_head(q_nope, w_uk), q_rope, **options)
    want = (want if q_scale else want.to(BF16)).float()

    assert same_bytes(fused, apart) and torch.equal(q.isnan(), want.isnan()) and q[1].isnan().all()
    # The product is rounded once, from float32. Only the order of its sum can move a value, by one step.
    torch.testing.assert_close(q, want, rtol=2**-3 if q_scale else 2**-7, atol=1e-5, equal_nan=True)
    assert (q != want).sum() - want.isnan().sum() < q.numel() / 100


def test_an_absorbed_query_has_the_same_bits_in_any_batch(device):
    """On Hopper the tiles, and with them the kind of product, change with the number of tokens."""
    cache, w_uk = mla.KVCache.allocate(SPEC, 1, device), matrices(2, 128, 16, device)[0]
    q = torch.randn(130, 2, 128 + E, device=device).to(BF16)
    no_keys = torch.zeros(0, dtype=torch.int64, device=device), *q.new_zeros(130, R + E).split([R, E], -1)

    def absorb(tokens, **options):
        new = (x[:tokens] for x in (*no_keys, *q.split([128, E], -1)))
        return mla.update_cache(cache, *new, w_uk=w_uk, **options)

    among = absorb(130)
    assert all(same_bits(absorb(tokens, static_w_uk=True), among[:tokens]) for tokens in (1, 16, 17))


@pytest.mark.gpu
def test_a_matrix_that_the_kernel_in_front_writes_takes_effect(device):
    """That kernel is one of ours, and so lets the next one start early."""
    cache, slots = mla.KVCache.allocate(SPEC, 1, device), torch.zeros(0, dtype=torch.int64, device=device)
    normal = functools.partial(torch.randn, dtype=BF16, device=device)
    source, room = normal(128, 128, R + E), normal(128, 128, R + E)
    new, q = normal(128, R + E).split([R, E], -1), normal(1, 128, 128 + E).split([128, E], -1)

    def write_and_absorb():
        mla.update_cache(cache, slots, *new, *source.split([R, E], -1), out=room)
        return mla.update_cache(cache, slots, *(x[:1] for x in new), *q, w_uk=room[..., :R])

    write_and_absorb()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        absorbed = write_and_absorb()
    for _ in range(10):
        source.normal_()
        graph.replay()
        assert relative_error(absorbed[..., :R], per_head(q[0], source[..., :R])) < 0.002


@pytest.mark.parametrize("matrices", [(2, 512, 128), (12, 512, 128), (20, 512, 256), (64, 512, 128), (128, 512, 128)])
def test_the_batches_of_a_warm_up_meet_every_config(matrices):
    def configs(batches):
        found = set()
        for tokens, requests in batches:
            tiles = family.merge_tiling(tokens, requests, matrices, gpu) or tuning.projecting(tokens, matrices, gpu)
            found.add(tiles.config)
        return found

    family, gpu = Hopper(), GPUS["sm90"]
    warmed = configs((tokens, tokens // new) for tokens, new in least_batches(family, matrices, gpu, False))
    assert configs((requests * new, requests) for requests in range(1, 300) for new in (1, 2, 4, 16, 50)) == warmed
