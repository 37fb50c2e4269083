"""With `batch_invariant=True`, a row's bits depend only on its own query and keys."""

import collections
import itertools
import random

import pytest
import torch

import mla_core as mla
from mla_core.kernels.common.pieces import STRIPE, STRIPED
from mla_core.kernels.plan.invariant import MAX_SPLITS
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase
from mla_core.testing.measures import same_bits
from mla_core.testing.plans import read_fixed_splits
from mla_core.tuning import decode as tuning

pytestmark = pytest.mark.usefixtures("kernels")

ON_GPU = torch.cuda.is_available()
BF16 = torch.bfloat16
WIDTHS = (512, 64) if ON_GPU else (32, 16)
CACHES = {
    "bf16": (mla.CacheSpec(64, *WIDTHS), BF16),
    "fp8": (mla.CacheSpec(64, *WIDTHS, FP8), FP8),
    "fp8-shuffled": (mla.CacheSpec(16, *WIDTHS, FP8, "shuffled"), BF16),
}
each_cache = pytest.mark.parametrize("cache", CACHES if ON_GPU else ["fp8"])


def invariant_case(cache, heads, kv_lens, query_lens, device, **options):
    spec, dtype = CACHES[cache]
    return DecodeCase(spec, heads, kv_lens, query_lens, device, query_dtype=dtype, batch_invariant=True, **options)


@pytest.fixture
def small_waves(monkeypatch):
    monkeypatch.setattr(tuning, "WAVE_ROWS", 200 if ON_GPU else 5)


@pytest.mark.parametrize("options", [{}, {"tree": True, "shard": mla.Shard(1, 2, 4)}], ids=["causal", "tree-shard"])
@each_cache
def test_equals_the_reference(cache, options, device, small_waves):
    heads, longest = (48, 420_000) if ON_GPU else (2, 600)
    case = invariant_case(cache, heads, [longest, 0, 3, 257], [3, 1, 0, 2], device, padding_tokens=3, **options)
    case.verify(*case.decode())


@pytest.mark.parametrize("heads", [12, 128] if ON_GPU else [1])
@each_cache
def test_one_request_has_the_same_bits_in_any_batch(cache, heads, device, workers):
    """Its neighbours, its place among them, its pages and the device's size all change."""
    length, batches, crowd = (9000, 100, 40) if ON_GPU else (400, 2, 2)
    alone, rng = invariant_case(cache, heads, [length], 2, device), random.Random(0)
    want, keys = alone.decode(), alone.cache.storage.view(torch.uint8)[alone.page_table[0, :-1].long()]
    alone.verify(*want)
    for seed in range(batches):
        if seed == batches // 2:
            workers(7)
        size = rng.randint(1, crowd)
        kv_lens = [rng.choice((0, rng.randint(1, 70), rng.randint(1, 2 * length))) for _ in range(size)]
        query_lens, place = [rng.choice((0, 1, 1, 4)) for _ in range(size)], rng.randrange(size)
        kv_lens[place], query_lens[place], first = length, 2, sum(query_lens[:place])
        case = invariant_case(cache, heads, kv_lens, query_lens, device, seed=seed + 1)
        case.cache.storage.view(torch.uint8)[case.page_table[place, : len(keys)].long()] = keys
        case.q[first : first + 2] = alone.q
        assert all(same_bits(part[first : first + 2], own) for part, own in zip(case.decode(), want, strict=True))


@pytest.mark.parametrize("length", [5, 66, 386, 3074, 33795, 156_675, 279_555] if ON_GPU else [66, 386])
@each_cache
def test_a_draft_has_the_bits_of_a_token_decoded_alone(cache, length, device, small_waves):
    """The drafts cross the end of a tile, of a split, or of a round of stripes."""
    case = invariant_case(cache, 16 if ON_GPU else 1, [length], drafts := min(length, 20 if ON_GPU else 4), device)
    verified = case.decode()
    for token in range(drafts):
        kv_lens, starts = case.kv_lens - (drafts - 1 - token), case.query_starts.clamp(max=1)
        step = case.builder.build(case.page_table, kv_lens, starts, 1)
        alone = case.decode(step, q=case.q[token : token + 1], out=None)
        assert all(same_bits(part[token : token + 1], own) for part, own in zip(verified, alone, strict=True))


@pytest.mark.gpu
@each_cache
def test_a_graph_has_the_bits_of_an_eager_call(cache, device):
    case = invariant_case(cache, 128, [3000] * 20, 4, device)
    step, graph = case.build(), torch.cuda.CUDAGraph()
    case.decode(step)
    with torch.cuda.graph(graph):
        replayed = case.decode(step)
    for length, tokens in ((3000, 4), (1, 1), (700, 2)):
        case.kv_lens.fill_(length)
        case.query_starts.copy_(torch.arange(21) * tokens)
        step = case.build(max_query_len=tokens)
        graph.replay()
        assert all(map(same_bits, replayed, case.decode(step)))
        case.verify(*replayed)


def tiles_of(pieces):
    skipped = (STRIPED.value - 1) * STRIPE.value
    return sorted(p.begin + n + n // STRIPE.value * skipped for p in pieces for n in range(p.end - p.begin))


def test_a_long_request_spreads_over_the_gpu(device, workers):
    workers(132)
    builder = mla.MetadataBuilder(mla.CacheSpec(1024), 16, 1, 1, device, batch_invariant=True)
    inputs = (torch.tensor(values, device=device) for values in ([[0] * 2000], [2_000_001], [0, 1]))
    [wave] = read_fixed_splits(builder.build(*inputs, 1))
    assert tiles_of(itertools.chain(*wave)) == list(range(31251))
    assert max(sum(piece.end - piece.begin for piece in own) for own in wave) < 31251 / 75


@pytest.mark.gpu
def test_a_bad_page_in_a_later_stripe_gives_nan(device):
    case = invariant_case("bf16", 16, [400_000, 70], 1, device)
    case.page_table[0, 6000] = -1
    case.verify(*case.decode(), invalid=[0])


@pytest.mark.parametrize("seed", range(20 if ON_GPU else 2))
def test_each_fixed_split_of_each_row_is_dealt_once(seed, device, workers):
    rng = random.Random(seed)
    workers(rng.choice((5, 132, 304)))
    heads, size = rng.choice((1, 12, 96)), rng.choice((3, 300))
    lengths = (0, 1, 384, 385, rng.randint(1, 3000), *[10**6] * ON_GPU)
    kv_lens, query_lens = zip(*((rng.choice(lengths), rng.choice((0, 0, 0, 1, 2))) for _ in range(size)), strict=True)
    builder = mla.MetadataBuilder(mla.CacheSpec(1024), heads, size, sum(query_lens) + 1, device, batch_invariant=True)
    inputs = [torch.tensor(values, device=device) for values in (kv_lens, [0, *itertools.accumulate(query_lens)])]
    step = builder.build(torch.zeros(size, 1 + max(kv_lens) // 1024, device=device).int(), *inputs, 2, causal=False)

    rows, cuts, wave_rows = [], {}, builder.wave_tokens * heads
    for index, wave in enumerate(read_fixed_splits(step)):
        assert max(map(len, wave)) - min(map(len, wave)) <= 1
        blocks = collections.defaultdict(list)
        for piece in sorted(itertools.chain(*wave), key=lambda piece: piece.begin):
            blocks[piece.row, piece.rows, piece.request].append(piece)
        for (row, count, request), pieces in sorted(blocks.items()):
            rows += [(row + i, request) for i in range(count)]
            assert tiles_of(pieces) == list(range(max(1, -(-kv_lens[request] // 64))))
            assert builder.split_counts[row // heads] == len(pieces) <= MAX_SPLITS.value
            for split, piece in enumerate(pieces):
                assert piece.begin == cuts.setdefault(split, piece.begin)
                assert piece.partial == (split - index) * wave_rows + row
    assert rows == list(enumerate(request for request, tokens in enumerate(query_lens) for _ in range(tokens * heads)))


def test_a_request_with_too_many_tokens_harms_no_other(device):
    case = invariant_case("bf16", 1, [70, 5], [3, 2], device)
    want, got = case.decode(), invariant_case("bf16", 1, [70, 5], [3, 2], device)
    parts = got.decode(got.build(max_query_len=2))
    assert all(same_bits(part[3:], own[3:]) for part, own in zip(parts, want, strict=True))
    assert all(part[:3].isnan().all() for part in parts)


@pytest.mark.hopper
def test_strides_that_would_change_the_kernel_are_refused(device, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "auto")
    case = invariant_case("bf16", 1, [70], 2, device)
    with pytest.raises(ValueError, match="with batch_invariant=True, the Hopper kernel needs"):
        case.decode(q=case.q.new_zeros(2, 1, 584)[..., :576])


def test_the_scratch_has_a_bound_whatever_the_batch(device):
    sizes = [mla.workspace_bytes(mla.CacheSpec(), 128, 1024, n, device, batch_invariant=True) for n in (1, 32, 1 << 20)]
    assert 32 * sizes[0] == sizes[1] == sizes[2] == 4096 * 128 * (512 * (2 if ON_GPU else 4) + 4)
