"""The sparse suite, and agreement with the kernels that engines use for the same work."""

import pytest
import torch

import mla_core as mla
from mla_core.bench import deepseek_v4, formats, runner, sparse
from mla_core.bench.cells import Options
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import SCALE, Case, Shape, parse_traffic
from mla_core.testing.measures import relative_error
from mla_core.testing.pools import junk_cache, same_bytes

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
PACKED = mla.CacheSpec(dtype=FP8, format="fp8_ds_mla")


def peer(name, device):
    peers = Peers(device)
    return peers.ops(name) or pytest.skip(peers.notes[0])


def test_a_list_holds_distinct_keys_that_its_token_may_see(device):
    case = Case(Shape(1, 4), parse_traffic("2x2050-even"), mla.CacheSpec(), BF16)
    batch = sparse.SparseBatch(case, device, pool_tokens=1)
    for token, slots in enumerate(batch.indices.tolist()):
        pages = batch.page_table[token // 4].tolist()
        visible = {pages[position // 64] * 64 + position % 64 for position in range(2047 + token % 4)}
        assert slots == sorted(slots, key=lambda slot: slot < 0)  # FlashAttention-3 needs the -1s last.
        assert len(visible & set(slots)) == min(len(visible), 2048) == 2048 - slots.count(-1)


def test_a_small_cell_of_each_format(device, quick):
    options = Options(device, Peers(device), [Shape(8, 2)], [parse_traffic("2x70")], pool_tokens=256)
    rows = [runner.measure(cell, device) for cell in sparse.cells(options)]
    assert [row.table for row in rows] == ["bf16 cache, under 64 heads", "fp8_ds_mla cache, under 64 heads"]
    assert all(0 < row.timings[-1].error <= 0.004 for row in rows)


def test_a_small_cell_of_the_suites_that_compare_formats(device, quick, monkeypatch):
    monkeypatch.setattr(deepseek_v4, "LAYERS", {"short": deepseek_v4.Layer(ratio=4, top_k=128, context=600)})
    options = Options(device, Peers(device), [Shape(2, 1)], [parse_traffic("1x70")], pool_tokens=128)
    prefill = options._replace(shapes=[Shape(2, 130)])
    cells = [*formats.portable(options), *formats.four_bit(options), next(deepseek_v4.cells(options))]
    cells += [*deepseek_v4.cells(prefill), *deepseek_v4.unpacked_cells(prefill)]
    rows = [runner.measure(cell, device) for cell in cells]
    assert [row.timings[-1].name for row in rows] == ["fp8_ds_mla", "nvfp4_ds_mla", *["mla-core"] * 3]
    assert all(0 < row.timings[-1].error <= 0.004 for row in rows)


@pytest.mark.hopper
@pytest.mark.parametrize(("heads", "requests"), [(8, 3), (64, 40), (128, 3)])
@pytest.mark.parametrize("layer", [deepseek_v4.Layer(4, 512, 4000), deepseek_v4.Layer(128, 64, 1 << 13)], ids=str)
def test_deepseek_v4s_attention_agrees_with_flashmla(layer, heads, requests, kernels, device):
    """Both read the same 584-byte pages, of 64 tokens and of 2."""
    batch = deepseek_v4.Batch(layer, Shape(heads, 2), requests, device)
    out, want = deepseek_v4.ours(batch).launch(0), deepseek_v4.flashmla(batch, peer("flashmla", device)).launch(0)
    assert max(map(relative_error, out, want.float())) < 0.004 * 2**0.5


@pytest.mark.hopper
@pytest.mark.parametrize(("heads", "tokens"), [(8, 5), (64, 200), (128, 5)])
@pytest.mark.parametrize("spec", [mla.CacheSpec(), PACKED], ids=lambda spec: spec.format)
def test_sparse_attention_agrees_with_flashmla(spec, heads, tokens, kernels, seed, device):
    ops, slots = peer("flashmla", device), torch.arange(8192, device=device)
    cache = mla.KVCache.allocate(spec, len(slots) // spec.page_size, device)
    magnitudes = 2 ** torch.randint(-3, 2, (len(slots), 4), device=device).float().repeat_interleave(128, 1)
    cache.write(slots, torch.randn_like(magnitudes) * magnitudes, torch.randn(len(slots), 64, device=device))
    indices = torch.rand(tokens, len(slots), device=device).topk(2048).indices.int()
    indices[torch.rand(indices.shape, device=device) < 0.1] = -1
    indices[1, 70:] = -1
    q = torch.randn(tokens, max(heads, 64), 576, device=device).to(BF16)

    out, lse = mla.sparse_attention(q[:, :heads], cache, indices, scale=SCALE, return_lse=True)

    if spec.is_packed:
        want, want_lse = sparse.flashmla_decoder(ops, tokens)(q, cache, indices)
    else:
        want, want_lse = sparse.flashmla_prefill(ops, q, cache, indices)
    # Each side may be 0.004 from the exact result.
    assert max(map(relative_error, out, want[:, :heads].float())) < 0.004 * 2**0.5
    torch.testing.assert_close(lse, want_lse.reshape(tokens, -1)[:, :heads], atol=0.004, rtol=0)


@pytest.mark.hopper
@pytest.mark.parametrize(("shape", "traffic"), [(Shape(8, 1), "5x2k"), (Shape(128, 100), "1x2100")], ids=str)
def test_sparse_attention_agrees_with_flashattention_3(shape, traffic, device):
    """Some lists are full and some are not."""
    batch = sparse.SparseBatch(Case(shape, parse_traffic(traffic), mla.CacheSpec(), BF16), device, pool_tokens=1)
    arguments = batch.q, batch.cache(0), batch.indices

    out, lse = mla.sparse_attention(*arguments, scale=SCALE, return_lse=True)

    want, want_lse = sparse.fa3(peer("fa3", device), batch.indices)(*arguments)
    assert max(map(relative_error, out, want.float())) < 0.004 * 2**0.5
    torch.testing.assert_close(lse, want_lse, atol=0.004, rtol=0)


@pytest.mark.gpu
def test_packed_bytes_are_those_that_vllm_writes(seed, device):
    ops, slots = peer("vllm", device), torch.randperm(1024, device=device)[:999]
    magnitudes = 10 ** (torch.rand(999, 4, device=device) * 10 - 6).repeat_interleave(128, 1)
    latent, k_rope = (torch.randn_like(magnitudes) * magnitudes).to(BF16), torch.randn(999, 64, device=device).to(BF16)
    latent[0], slots[1] = 0, -1
    cache, want = junk_cache(PACKED, 1024, device), junk_cache(PACKED, 1024, device)

    cache.write(slots, latent, k_rope)

    one = torch.ones(1, device=device)
    ops.concat_and_cache_mla(latent, k_rope, want.storage.view(torch.uint8), slots, "fp8_ds_mla", one)
    assert same_bytes(cache, want)
