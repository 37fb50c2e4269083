"""What only a server's life brings: endless replays, huge pools, and streams side by side."""

import gc
import resource

import pytest
import torch

import mla_core as mla
from mla_core.testing.cases import DecodeCase, SparseCase
from mla_core.testing.expanded import ExtendCase, PrefillCase
from mla_core.testing.features import BF16, PACKED, PLAIN, QUANTISED, SHUFFLED_FP8
from mla_core.testing.indexer import IndexerCase
from mla_core.testing.measures import same_bits
from mla_core.testing.sharing import SharingCase
from mla_core.testing.sparse import TwoCacheCase
from tests.stress.calls import CALLS, FOUR_BITS, V4, V41, V41_FOUR_BITS, differ

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("kernels")]


def shrinking(room, steps, device):
    """Lengths for each step. A quarter of the requests are padding."""
    shares = torch.rand(steps, len(room), generator=torch.Generator().manual_seed(0)) * 4 / 3 - 1 / 3
    return (shares.clamp(min=0) * torch.tensor(room)).to(device, torch.int32)


def moved_far(pages):
    """A pool that has a copy of `pages` past its first four gigabytes, and the page at which that begins."""
    first = 2**32 // (pages.stride(0) * pages.itemsize) + 1
    pool = pages.new_empty_strided((first + len(pages), *pages.shape[1:]), pages.stride())
    pool[first:] = pages
    return pool, first


@pytest.mark.parametrize(
    ("spec", "modes"),
    [(PLAIN, {}), (QUANTISED, {}), (PACKED, {}), (PLAIN, {"batch_invariant": True}), (PLAIN, {"share_prefixes": True})],
    ids=["bf16", "fp8", "fp8_ds_mla", "invariant", "sharing"],
)
def test_ten_thousand_replays_equal_eager_calls_in_flat_memory(spec, modes, device):
    """The workspace is never cleaned."""
    room = [20_000, 3000, 70, *[700] * 9]
    if "share_prefixes" in modes:
        room = [3000] * len(room)
        case = SharingCase(spec, 16, room, [4, 1, 3] * 4, device, [(child, 0, 2500) for child in range(1, 9)])
    else:
        case = DecodeCase(spec, 16, room, [4, 1, 3] * 4, device, query_dtype=spec.query_dtype, **modes)
    options = {"scale": case.scale, "q_scale": case.q_scale, "return_lse": True}
    other = mla.MetadataBuilder(spec, 16, len(room), len(case.q), device, **modes)
    case.decode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = mla.decode(case.q, case.cache, case.build(), workspace=case.workspace, **options)

    gc.collect()  # Or what earlier tests left could be freed halfway, and pass for a change.
    wrong, memory = torch.zeros((), dtype=torch.int64, device=device), []
    for block in shrinking(room, 10_000, device).split(1000):
        for lengths in block:
            case.kv_lens.copy_(lengths)
            graph.replay()
            step = other.build(case.page_table, lengths, case.query_starts, 4)
            wrong += differ(replayed, mla.decode(case.q, case.cache, step, **options))
        case.verify(*replayed)
        memory.append((torch.cuda.memory_allocated(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    assert int(wrong) == 0
    assert memory[-1][0] == memory[1][0]
    assert memory[-1][1] - memory[1][1] < 8 << 10  # Kilobytes on the host: less than one a replay.


def test_the_indexers_replays_equal_eager_calls(device):
    room = [60_000, 9000, 70, 2500]
    case = IndexerCase(64, room, [1, 2, 1, 4], device, exact=False)
    mla.select_keys(*case.arguments, top_k=2048)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = mla.select_keys(*case.arguments, top_k=2048)
    wrong = torch.zeros((), dtype=torch.int64, device=device)
    for lengths in shrinking(room, 2000, device):
        case.kv_lens.copy_(lengths)
        graph.replay()
        wrong += differ([replayed], [mla.select_keys(*case.arguments, top_k=2048)])
    case.verify(replayed)
    assert int(wrong) == 0


@pytest.mark.parametrize("spec", [PLAIN, SHUFFLED_FP8, PACKED], ids=["bf16", "fp8-shuffled", "fp8_ds_mla"])
def test_pages_past_four_gigabytes_give_the_bits_of_the_first(spec, device):
    """That is 2^31 elements of bfloat16, and 2^32 of FP8."""
    first_page = 2**32 // (spec.page_size * spec.stored_width * spec.dtype.itemsize) + 1
    first_slot = first_page * spec.page_size
    pool = torch.empty(first_page + 400, spec.page_size, spec.stored_width, dtype=spec.dtype, device=device)

    def far(cache):
        pool[first_page:][: len(cache.storage)] = cache.storage
        return mla.KVCache(spec, pool, cache.scale)

    options = {"query_dtype": torch.bfloat16} if spec is not SHUFFLED_FP8 else {}
    heads = 16 if spec is SHUFFLED_FP8 else 64
    case = DecodeCase(spec, heads, [3000, 70], 1, device, **options)
    want = case.decode()
    case.page_table += first_page
    assert not differ(case.decode(cache=far(case.cache)), want)

    case = SparseCase(spec, heads, 3, 500, device, holes=0, ragged=spec is PLAIN, **options)
    assert not differ(case.attend(cache=far(case.cache), indices=case.indices + first_slot), case.attend())

    case = ExtendCase(spec, [(40, 3000)], device, 2, (128, 128))
    assert not differ(
        case.run(case.plan(page_table=case.table + first_page), cache=far(case.cache)), case.run(case.plan())
    )

    near, cache, slots = case.cache, far(case.cache), torch.arange(40, device=device)
    for target, start in ((near, 0), (cache, first_slot)):
        target.write(start + 3 * slots, case.latent, case.k_rope)
        target.copy(start + 3 * slots, start + 200 + slots)
    assert same_bits(pool[first_page:][: len(near.storage)], near.storage)


@pytest.mark.parametrize(
    "specs", [(V4, V4), (V41, V41_FOUR_BITS), (PACKED, FOUR_BITS)], ids=["584", "528 and 288", "656 and 352"]
)
def test_a_second_cache_past_four_gigabytes_gives_the_same_bits(specs, device):
    case = TwoCacheCase(*specs, 16, 3, (70, 200), device, query_dtype=BF16, holes=0)
    near, indices, lengths = case.extra
    pool, first = moved_far(near.storage)
    far = mla.KVCache(near.spec, pool, near.scale), indices + first * near.spec.page_size, lengths
    assert not differ(case.attend(extra=far), case.attend())


def test_index_keys_past_four_gigabytes_select_the_same(device):
    q, weights, near, table, *rest = IndexerCase(64, [9024, 9024], [1, 3], device, exact=False).arguments
    pool, first = moved_far(near)
    keys, slots = torch.randn(64, 128, dtype=BF16, device=device), 64 * table[0, 0] + torch.arange(64, device=device)
    mla.write_index_keys(near, slots, keys)
    mla.write_index_keys(pool, slots + 64 * first, keys)
    assert torch.equal(pool[first:], near)
    want = mla.select_keys(q, weights, near, table, *rest, top_k=2048)
    assert torch.equal(mla.select_keys(q, weights, pool, table + first, *rest, top_k=2048), want)


def test_two_streams_with_a_builder_each(device):
    """Both are held back until their queues are full, so that their kernels do run side by side."""

    def work(heads, kv_lens, seed):
        dense = DecodeCase(PLAIN, heads, kv_lens, 2, device, seed=seed)
        sparse = SparseCase(PLAIN, heads, 3, 700, device, ragged=True, seed=seed)
        prefill = PrefillCase.make([(300, 500 + seed)], device, seed=seed)
        others = [CALLS[name](device) for name in ("shared prefixes", "two caches", "projections", "indexer")]
        calls = dense.decode, sparse.attend, prefill.run, *others
        return lambda: [result for call in calls for result in call()]

    works = work(64, [9000, 70, 1], 0), work(48, [300] * 20, 1)
    wanted, streams = [run() for run in works], [torch.cuda.Stream() for _ in works]
    for _ in range(25):
        torch.cuda.synchronize()
        results = []
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000_000)
        for run, want, stream in [*zip(works, wanted, streams, strict=True)] * 8:
            with torch.cuda.stream(stream):
                results.append(differ(run(), want))
        torch.cuda.synchronize()
        assert not torch.stack(results).any()
