"""After `warm_up`, no batch needs another kernel."""

import functools

import pytest
import torch

import mla_core as mla
from mla_core.testing.variants import record_variants

FP8 = torch.float8_e4m3fn

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="watches the interpreter; the engine tests cover a GPU"
)


@pytest.mark.parametrize(("heads", "q_scale"), [(6, None), (17, 0.5)])
def test_no_batch_needs_another_kernel(heads, q_scale, device, seed):
    spec = mla.CacheSpec(16, dtype=FP8 if q_scale else torch.bfloat16)
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    indices = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    cache, rotary = mla.KVCache(spec, normal(3, 16, 576).to(spec.dtype)), mla.Rotary(normal(16, 64))
    builder, before = mla.MetadataBuilder(spec, heads, 4, 16, device), cache.storage.view(torch.uint8).clone()

    with record_variants() as warmed:
        choice = mla.warm_up(cache, builder, torch.bfloat16, q_scale=q_scale, rotary=rotary, head_dims=(32, 64))
    assert torch.equal(cache.storage.view(torch.uint8), before)
    assert f"{heads} heads, plain pages of 16 in {spec.dtype}, query in {spec.dtype}" in choice.summary

    with record_variants() as served:
        table = indices([[0, 0], [2, 1]])[1:]
        for tokens in (1, 3, 7):
            slots = torch.arange(tokens + 1, device=device)[1:]
            keys, q_rope = normal(tokens, 576).split([512, 64], -1), normal(tokens, heads, 96)[..., 32:]
            mla.update_cache_(cache, slots, *keys, q_rope, rotary=rotary, positions=slots)
            q_latent = normal(heads, tokens, 512).transpose(0, 1)
            q = mla.update_cache(cache, slots, *keys, q_latent, q_rope, rotary=rotary, positions=slots, q_scale=q_scale)
            step = builder.build(table, indices([17]), indices([0, tokens]), tokens)
            mla.decode(q, cache, step, scale=0.1, q_scale=q_scale)
        plan = mla.ExtendPlan(spec, table, [7], [19], heads=heads)
        mla.extend(
            normal(7, heads, 96), *keys, cache, plan, lambda x: normal(len(x), heads, 96).split([32, 64], -1), scale=0.1
        )
    assert len(served) >= 9
    assert served <= warmed


@pytest.mark.parametrize(
    ("spec", "heads", "q_scale", "length_dtype", "head_dims"),
    [
        (mla.CacheSpec(1), 6, None, torch.int32, (32, 64)),
        (mla.CacheSpec(16, dtype=FP8), 17, 0.5, torch.int64, None),
        (mla.CacheSpec(1, dtype=FP8, format="fp8_ds_mla"), 8, None, None, None),
    ],
    ids=["prefill", "fp8-query", "packed-without-lengths"],
)
def test_a_sparse_layer_gets_its_kernels_and_no_others(spec, heads, q_scale, length_dtype, head_dims, device, seed):
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    cache, builder = mla.KVCache.allocate(spec, 48, device), mla.MetadataBuilder(spec, heads, 1, 1, device)
    cache.write(torch.arange(48, device=device), normal(48, 512), normal(48, 64))
    before, options = cache.storage.view(torch.uint8).clone(), {"q_scale": q_scale, "return_lse": head_dims is None}

    with record_variants() as warmed:
        choice = mla.warm_up(
            cache, builder, torch.bfloat16, head_dims=head_dims, length_dtype=length_dtype, sparse=True, **options
        )
    assert torch.equal(cache.storage.view(torch.uint8), before)
    query_dtype = FP8 if q_scale else torch.bfloat16
    assert choice.config.endswith(mla.choose_decode(spec, heads, 1, device, query_dtype, sparse=True).config)

    with record_variants() as served:
        for tokens, width in ((1, 128), (3, 37)):
            indices = torch.randint(-1, 48, (tokens, width), dtype=torch.int32, device=device)
            lengths = length_dtype and torch.full((tokens,), 20, dtype=length_dtype, device=device)
            q = normal(tokens, heads, 576).to(query_dtype)
            mla.sparse_attention(q, cache, indices, scale=0.1, lengths=lengths, **options)
        if head_dims:
            starts = torch.tensor([0, 2, 7], dtype=torch.int32, device=device)
            mla.prefill(normal(7, heads, 96), normal(7, heads, 96), normal(7, heads, 64), starts, starts, scale=0.1)
    assert len(served) >= 2  # Attention, which plans for itself, and its merge.
    assert served == warmed


@pytest.mark.parametrize(
    ("batch_invariant", "options", "message"),
    [
        (False, {"sparse": "yes"}, "sparse"),
        (False, {"length_dtype": None}, "length_dtype"),
        (False, {"sparse": True, "rotary": mla.Rotary(torch.zeros(16, 64)), "causal": False}, "out rotary, causal"),
        (True, {"sparse": True, "w_uk": torch.zeros(4, 16, 512)}, "leave out w_uk"),
    ],
)
def test_sparse_and_dense_options_do_not_mix(batch_invariant, options, message, device):
    cache = mla.KVCache.allocate(mla.CacheSpec(), 1, device)
    builder = mla.MetadataBuilder(cache.spec, 4, 1, 1, device, batch_invariant=batch_invariant)
    with record_variants() as launched, pytest.raises((TypeError, ValueError), match=message):
        mla.warm_up(cache, builder, torch.bfloat16, **options)
    assert not launched


def test_no_batch_needs_another_kernel_to_project(device, seed):
    spec, normal = mla.CacheSpec(16, 32, 16), functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    cache, builder = mla.KVCache(spec, normal(1, 16, 48)), mla.MetadataBuilder(spec, 32, 8, 8, device)
    w_uk, w_uv = normal(32, 32, 32).split(16, 1)
    with record_variants() as warmed:
        mla.warm_up(cache, builder, torch.bfloat16, w_uk=w_uk, w_uv=w_uv.mT)

    indices = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    with record_variants() as served:
        for tokens in (1, 3):
            new = (torch.arange(tokens, device=device), *normal(tokens, 48).split([32, 16], -1))
            q = mla.update_cache(cache, *new, *normal(tokens, 32, 32).split(16, -1), w_uk=w_uk, static_w_uk=True)
            step = builder.build(indices([[0]]), indices([9]), indices([0, tokens]), tokens)
            mla.decode(q, cache, step, scale=0.1, w_uv=w_uv.mT)
    assert {"portable_project", "project_values"} <= {name for name, _ in served}
    assert served <= warmed
