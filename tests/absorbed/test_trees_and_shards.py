"""The masks beyond causal: draft trees, and keys that are spread over ranks."""

import random

import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import BOUND, DecodeCase
from mla_core.testing.measures import relative_error, same_bits

pytestmark = pytest.mark.usefixtures("kernels")

ON_GPU = torch.cuda.is_available()
BF16 = torch.bfloat16
WIDTHS = (512, 64) if ON_GPU else (32, 16)
# TMA in whole tiles, TMA in small boxes, and the gather.
CACHES = [
    (mla.CacheSpec(64, *WIDTHS), BF16),
    (mla.CacheSpec(16, *WIDTHS, FP8, "segmented"), BF16),
    (mla.CacheSpec(3, *WIDTHS, FP8), FP8),
]
SEEDS = range(30 if ON_GPU else 3)


def random_batch(rng, most_tokens):
    """The new tokens begin anywhere in a tile. Some requests are padding, or shorter than their queries."""
    query_lens = [rng.choice((0, 1, 2, 5, rng.randint(1, most_tokens), most_tokens)) for _ in range(4)]
    older = (0, 1, 63, 64, rng.randint(0, 200), rng.randint(0, 5000 if ON_GPU else 300))
    return [rng.choice((0, new // 2, *[new + rng.choice(older)] * 6)) for new in query_lens], query_lens


@pytest.mark.parametrize("seed", SEEDS)
def test_random_trees(seed, device):
    rng, (spec, dtype) = random.Random(seed), CACHES[seed % 3]
    heads = rng.choice((3, 16, 96) if ON_GPU else (1, 3))
    case = DecodeCase(spec, heads, *random_batch(rng, 64), device, query_dtype=dtype, seed=seed, tree=True)
    case.verify(*case.decode())
    case.tree_mask.random_(-(2**63), 2**63 - 1)  # Not a tree: a token may see later ones, and not itself.
    case.verify(*case.decode())


def test_a_tree_token_equals_the_chain_of_its_ancestors(device):
    """This holds the reference too: the chain needs no tree mask."""
    case = DecodeCase(mla.CacheSpec(64, *WIDTHS), 3, [70], 8, device, tree=True)
    out, _ = case.decode()
    for token, bits in enumerate(case.tree_mask.tolist()):
        slots = case.slots[0][[*range(62), *(62 + j for j in range(8) if bits >> j & 1)]]
        keys = torch.cat(case.cache.read(slots, torch.float32), 1)
        want = (case.q[token].float() @ keys.T * case.scale).softmax(-1) @ keys[:, : WIDTHS[0]]
        assert relative_error(out[token], want) < BOUND


def test_a_chain_as_a_tree_is_the_causal_mask(device):
    case = DecodeCase(mla.CacheSpec(64, *WIDTHS), 2, [100, 64], 64, device, padding_tokens=3)
    chain = (-2 << torch.arange(64, device=device).repeat(2)).bitwise_not()
    assert all(map(same_bits, case.decode(), case.decode(case.build(tree_mask=chain))))


@pytest.mark.parametrize("seed", SEEDS)
def test_shards_merge_to_the_single_rank_result(seed, device):
    rng, (spec, dtype) = random.Random(seed), CACHES[seed % 3]
    world, interleave, mask = [(2, 1, "causal"), (3, 16, "tree"), (3, 5, "none")][(seed // 3 + seed) % 3]
    batch, causal = (spec, 48 if ON_GPU else 2, *random_batch(rng, 8), device), mask != "none"
    options = {"query_dtype": dtype, "seed": seed, "tree": mask == "tree"}
    parts = []
    for rank in range(world):
        case = DecodeCase(*batch, **options, shard=mla.Shard(rank, world, interleave))
        parts.append(case.decode(case.build(causal=causal)))
        case.verify(*parts[-1], causal)
    outs, lses = zip(*parts, strict=True)
    DecodeCase(*batch, **options).verify(*mla.merge(outs, lses, out=torch.empty_like(outs[0]).float()), causal)


def test_the_causal_bound_goes_by_global_position(device):
    """Of five keys on two ranks, the first query token sees 0 and 2 here, and the second also 4."""
    case = DecodeCase(mla.CacheSpec(64, *WIDTHS), 1, [5], 2, device, shard=mla.Shard(0, 2))
    case.q.zero_()
    assert case.decode()[1].exp().round().flatten().tolist() == [2, 3]


def test_a_rank_that_holds_no_key_reads_no_page(device):
    case = DecodeCase(mla.CacheSpec(64, *WIDTHS), 3, [16, 1, 0], 1, device, shard=mla.Shard(1, 3, 16))
    out, lse = case.decode()
    assert not out.any()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda c: {"tree_mask": c.tree_mask.int()}, TypeError, "tree_mask has dtype torch.int32"),
        (lambda c: {"tree_mask": c.tree_mask[None]}, ValueError, "tree_mask has shape"),
        (lambda c: {"max_query_len": 65}, ValueError, "with a tree_mask, is 65; it must be from 0 to 64"),
        (lambda c: {"causal": False}, ValueError, "give only one"),
        (lambda c: {"shard": (0, 2)}, TypeError, "shard must be a Shard"),
        (lambda c: {"shard": mla.Shard(2, 2)}, ValueError, "rank is 2; it must be from 0 to 1"),
        (lambda c: {"shard": mla.Shard(0, 2, 0)}, ValueError, "interleave is 0"),
        # These are on the device, so only MLA_CHECK finds them.
        (lambda c: {"tree_mask": c.tree_mask[:3]}, ValueError, "bounded by tree_mask's tokens"),
        (lambda c: {"shard": mla.Shard(0, 2, 400)}, ValueError, "this rank's share of kv_lens holds 400"),
    ],
)
def test_refusals(options, error, message, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    case = DecodeCase(mla.CacheSpec(64, *WIDTHS), 1, [500], 4, device, tree=True, shard=mla.Shard(0, 2))
    case.build()
    with pytest.raises(error, match=message):
        case.build(**options(case))
