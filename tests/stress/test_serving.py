"""What only a server's life brings: endless replays, huge pools, and streams side by side."""

import gc
import resource

import pytest
import torch

import mla_core as mla
from mla_core.testing.cases import DecodeCase, SparseCase
from mla_core.testing.expanded import ExtendCase, PrefillCase
from mla_core.testing.features import PACKED, PLAIN, QUANTISED, SHUFFLED_FP8
from mla_core.testing.measures import same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("kernels")]


def differ(results, others):
    """On the device, so that nothing waits."""
    return torch.stack([(result != other).any() for result, other in zip(results, others, strict=True)]).any()


@pytest.mark.parametrize(
    ("spec", "batch_invariant"), [(PLAIN, False), (QUANTISED, False), (PLAIN, True)], ids=["bf16", "fp8", "invariant"]
)
def test_ten_thousand_replays_equal_eager_calls_in_flat_memory(spec, batch_invariant, device):
    """The workspace is never cleaned, and a quarter of the requests are padding at each step."""
    room = [20_000, 3000, 70, *[700] * 9]
    case = DecodeCase(spec, 16, room, [4, 1, 3] * 4, device, batch_invariant=batch_invariant)
    options = {"scale": case.scale, "q_scale": case.q_scale, "return_lse": True}
    other = mla.MetadataBuilder(spec, 16, len(room), len(case.q), device, batch_invariant=batch_invariant)
    shares = torch.rand(10_000, len(room), generator=torch.Generator().manual_seed(0)) * 4 / 3 - 1 / 3
    all_lengths = (shares.clamp(min=0) * torch.tensor(room)).to(device, torch.int32)
    case.decode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = mla.decode(case.q, case.cache, case.build(), workspace=case.workspace, **options)

    gc.collect()  # Or what earlier tests left could be freed halfway, and pass for a change.
    wrong, memory = torch.zeros((), dtype=torch.int64, device=device), []
    for block in all_lengths.split(1000):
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


def test_two_streams_with_a_builder_each(device):
    """Both are held back until their queues are full, so that their kernels do run side by side."""

    def work(heads, kv_lens, seed):
        dense = DecodeCase(PLAIN, heads, kv_lens, 2, device, seed=seed)
        sparse = SparseCase(PLAIN, heads, 3, 700, device, ragged=True, seed=seed)
        prefill = PrefillCase.make([(300, 500 + seed)], device, seed=seed)
        return lambda: (*dense.decode(), *sparse.attend(), *prefill.run())

    works = work(64, [9000, 70, 1], 0), work(48, [300] * 20, 1)
    wanted, streams = [run() for run in works], [torch.cuda.Stream() for _ in works]
    for _ in range(10):
        torch.cuda.synchronize()
        results = []
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000_000)
        for run, want, stream in [*zip(works, wanted, streams, strict=True)] * 20:
            with torch.cuda.stream(stream):
                results.append(differ(run(), want))
        torch.cuda.synchronize()
        assert not torch.stack(results).any()
