"""Every op takes more than 65,535 rows, which is as far as a grid's second and third dimensions go."""

import pytest
import torch

import mla_core as mla
from mla_core.reference import prefill as prefill_reference
from mla_core.reference import update as update_reference
from mla_core.testing.cases import BOUND
from mla_core.testing.expanded import ExtendCase

pytestmark = pytest.mark.usefixtures("kernels", "seed")

MANY, SPEC = 70_000, mla.CacheSpec()


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def assert_each_row_is_close(got, want):
    assert ((got.float() - want).norm(dim=-1) <= 2 * BOUND * want.norm(dim=-1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["decode", "invariant", "sparse_attention"])
def test_absorbed_attention(op):
    cache, q = mla.KVCache(SPEC, normal(50, 64, 576)), normal(MANY, 1, 576)
    pages = torch.randint(50, (MANY, 1), dtype=torch.int32, device="cuda")
    if op == "sparse_attention":
        out = mla.sparse_attention(q, cache, 64 * pages + torch.arange(5, device="cuda").int(), scale=0.1)
    else:
        builder = mla.MetadataBuilder(SPEC, 1, MANY, MANY, batch_invariant=op == "invariant")
        starts = torch.arange(MANY + 1, dtype=torch.int32, device="cuda")
        out = mla.decode(q, cache, builder.build(pages, 5 * starts.diff(), starts, 1), scale=0.1)
    keys = cache.storage[:, :5][pages[:, 0]].float()
    assert_each_row_is_close(out, (0.1 * q.float() @ keys.mT).softmax(-1) @ keys[..., :512])


@pytest.mark.gpu
def test_the_ops_that_move_rows():
    cache, slots = mla.KVCache.allocate(SPEC, 2 * MANY // 64 + 1), torch.randperm(MANY, device="cuda")
    latent, k_rope, q_latent, q_rope = normal(MANY, 512), normal(MANY, 64), normal(MANY, 2, 512), normal(MANY, 2, 64)
    rotation = {"rotary": mla.Rotary(normal(MANY, 64)), "positions": slots}
    want = update_reference.query(q_latent, q_rope, **rotation).bfloat16()
    assert torch.equal(mla.update_cache(cache, slots, latent, k_rope, q_latent, q_rope, **rotation), want)
    mla.update_cache_(cache, slots, latent, k_rope, q_rope, **rotation)
    assert torch.equal(q_rope, want[..., 512:])
    cache.copy(slots, slots + MANY)
    assert all(map(torch.equal, cache.read(slots + MANY), (latent, k_rope)))
    cache.write(slots, -latent, -k_rope)
    assert torch.equal(cache.read(slots)[0], -latent)

    merged, _ = mla.merge([q_latent, 3 * q_latent], torch.zeros(2, MANY, 2, device="cuda"))
    assert_each_row_is_close(merged, 2 * q_latent.float())
    assert torch.equal(mla.page_table_from_slots(slots[:, None], slots, slots + 1, 1)[:, 0], slots[slots].int())
    assert torch.equal(mla.pack_tree_mask(slots[:, None] >> torch.arange(20, device="cuda") & 1 == 1), slots)


@pytest.mark.gpu
def test_a_prefill_of_many_requests():
    q, k, v = normal(MANY, 2, 192), normal(2 * MANY, 2, 192), normal(2 * MANY, 2, 128)
    starts = torch.arange(MANY + 1, dtype=torch.int32, device="cuda")
    keys, values = (part.float().unflatten(0, (MANY, 2)).transpose(1, 2) for part in (k, v))
    want = (0.1 * q.float()[:, :, None] @ keys.mT).softmax(-1) @ values
    assert_each_row_is_close(mla.prefill(q, k, v, starts, 2 * starts, scale=0.1), want[:, :, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[(MANY, 300)], [(2, MANY)]], ids=["new", "cached"])
def test_extend(lengths, device):
    case = ExtendCase(SPEC, lengths, device, heads=1)
    case.verify(*case.run(case.plan(chunk_tokens=MANY)))


def test_the_reference_needs_memory_in_proportion_to_the_tokens(monkeypatch):
    """All scores at once would be 17 GB at 32k tokens and 4 heads."""
    q, starts, sizes = torch.randn(3000, 4, 16), torch.tensor([0, 3000]), []
    softmax = prefill_reference.softmax
    monkeypatch.setattr(prefill_reference, "softmax", lambda *both: sizes.append(both[0].numel()) or softmax(*both))
    out, _ = prefill_reference.prefill(q, q, q, starts, starts, scale=0.25)
    by_head = q.transpose(0, 1)
    want = torch.nn.functional.scaled_dot_product_attention(by_head, by_head, by_head, is_causal=True)
    torch.testing.assert_close(out, want.transpose(0, 1))
    assert max(sizes) <= 1 << 24 < sum(sizes)
