"""Values out of range, scratch, graphs and compilation."""

import functools
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

import mla_core as mla
from mla_core.indexer import batch, select
from mla_core.runtime import binding, devices, launch
from mla_core.runtime.checks import FP8
from mla_core.testing.indexer import IndexerCase
from mla_core.testing.offline import GPUS
from mla_core.tuning import indexer as tuning


def test_a_bad_length_or_page_leaves_its_own_tokens_no_answer(device):
    case = IndexerCase(2, [3, 3, 3, 3, 3, 5, 3, 3], [1, 1, 1, 1, 1, 2, 3, 1], device, page_size=4)
    want, case.max_query_len = trusted_selection(case), 2
    case.kv_lens, case.page_table = case.kv_lens.long(), case.page_table.long()
    case.kv_lens[:3] = torch.tensor([-1, 13, 2**32 + 3])
    case.page_table[3, 0], case.page_table[4, 0] = -1, 2**32 + 1
    case.page_table[5, 1] = len(case.index_cache)  # Only its second token sees that page.
    want[:5] = want[6:10] = -2
    assert torch.equal(mla.select_keys(*case.arguments, top_k=2), want)
    assert torch.equal(trusted_selection(case), want)
    case.verify_scores(mla.score_keys(*case.arguments))


@pytest.mark.parametrize(("index", "offset", "first_spoiled"), [(0, -1, 0), (2, 0, 1), (3, 2**32 + 3, 2)])
def test_a_bad_offset_spoils_every_token_from_its_request_on(index, offset, first_spoiled, device):
    case = IndexerCase(2, [3] * 3, [1] * 3, device, padding_tokens=1)
    want, case.query_starts = trusted_selection(case), case.query_starts.long()
    case.query_starts[index], want[first_spoiled:] = offset, -2
    assert torch.equal(mla.select_keys(*case.arguments, top_k=2), want)
    assert torch.equal(trusted_selection(case), want)


@pytest.mark.parametrize("op", [mla.score_keys, functools.partial(mla.select_keys, top_k=2)], ids=["score", "select"])
@pytest.mark.parametrize(
    ("name", "where", "value"),
    [
        ("kv_lens", 1, -1),
        ("kv_lens", 1, 129),
        ("page_table", (1, 0), 3),
        ("query_starts", 2, 3),
        ("query_starts", 1, 0),
    ],
)
def test_mla_check_names_a_value_out_of_range(op, name, where, value, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    case = IndexerCase(2, [3, 3], [1, 1], device)
    getattr(case, name)[where] = value
    with pytest.raises(ValueError, match=f"{name}.* holds"):
        op(*case.arguments)


def test_a_cache_whose_scales_cannot_be_addressed_is_refused(device):
    case, memory = IndexerCase(2, [3], [1], device, page_size=4), torch.zeros(2000, dtype=torch.uint8, device=device)
    for strides, start, message in [
        ((528, 132, 1), 2, "must be multiples of 4"),
        ((530, 132, 1), 0, "must be multiples of 4"),
        ((600, 136, 1), 0, r"must be \(528 or more, 132, 1\)"),
        ((132, 132, 1), 0, r"must be \(528 or more, 132, 1\)"),
    ]:
        case.index_cache = memory.as_strided((2, 4, 132), strides, start)
        with pytest.raises(ValueError, match=message):
            mla.select_keys(*case.arguments, top_k=2)


def trusted_selection(case):
    with mock.patch.dict("os.environ", MLA_KERNELS="torch"):
        return mla.select_keys(*case.arguments, top_k=2)


@pytest.mark.parametrize("nan", [0x7FC00000, -1], ids=["positive", "negative"])
def test_a_nan_score_is_noticed_after_its_list_was_thinned(nan, device, tiles):
    tiles(lists=1)
    case, scores = IndexerCase(2, [200], [1], device), torch.full((200,), torch.inf)
    scores.view(torch.int32)[100] = nan
    case.plant(0, scores)
    assert mla.select_keys(*case.arguments, top_k=3).tolist() == [[-2] * 3]


@pytest.mark.usefixtures("kernel_and_reference")
def test_a_nan_in_a_query_a_weight_or_a_key_leaves_no_answer(device):
    """The ReLU must not turn it into 0."""
    case = IndexerCase(2, [3] * 4, [1] * 4, device)
    case.q.view(torch.uint8)[0, 1, 7] = case.index_cache[case.page_table[2, 0], 0, 7] = 0x7F
    case.weights[1, 0] = torch.nan
    assert mla.select_keys(*case.arguments, top_k=4).tolist() == [[-2] * 4] * 3 + [[0, 1, 2, -1]]


def test_scratch_may_hold_anything(device, tiles, monkeypatch):
    """These bytes are a large count, and the rank of a score that would win."""

    def dirty(*arguments):
        (tensor := launch.allocate(*arguments)).view(torch.uint8).fill_(0x01)
        return tensor

    tiles(lists=4)
    monkeypatch.setattr(select, "allocate", dirty)
    case = IndexerCase(2, [301], [1], device, padding_tokens=1)
    case.verify(mla.select_keys(*case.arguments, top_k=5))


def test_a_replay_on_other_tensors_selects_from_those(device):
    first, second = (IndexerCase(2, [20], [1], device, seed=seed) for seed in range(2))
    with mock.patch.object(InterpretedFunction, "run"):
        mla.select_keys(*first.arguments, top_k=5)
    with mock.patch.object(binding, "Recording", side_effect=AssertionError("it was not replayed")):
        positions = mla.select_keys(*second.arguments, top_k=5)
    second.verify(positions)


def recorded_call(gpu, tokens, pages, top_k):
    """What a call would allocate and launch. Its tensors have no memory."""

    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    query = empty(tokens, 64, 128, dtype=FP8), empty(tokens, 64, dtype=torch.float32)
    rest = empty(9, 64, 132, dtype=torch.uint8), empty(1, pages), empty(1), empty(2), tokens
    record = launch.Recording([], [], [])
    with (
        mock.patch.object(devices, "describe", lambda _: gpu),
        mock.patch.object(batch, "launch", lambda kernel, grid, *_, **__: record.launches.append(grid)),
        mock.patch.object(select, "launch", batch.launch),
    ):
        token = launch.recording.set(record)
        try:
            mla.select_keys(*query, *rest, top_k=top_k)
        finally:
            launch.recording.reset(token)
    return sum(tensor.nbytes for tensor in record.allocations[1:]), record.launches


@pytest.mark.parametrize(("top_k", "megabytes"), [(2048, 185), (tuning.MAX_TOP_K, 420)])
def test_scratch_is_bounded_and_a_wider_table_costs_nothing(top_k, megabytes):
    for gpu in GPUS.values():
        fewer = 1  # An engine measures only its largest batch.
        for tokens in (1, 9, 256, 2048, 2049, 100_000):
            scratch, launches = recorded_call(gpu, tokens, 2**11, top_k)
            assert fewer <= scratch <= megabytes * 10**6
            assert recorded_call(gpu, tokens, 2**24, top_k) == (scratch, launches)
            fewer = scratch


def test_no_batch_compiles_a_kernel_again(device):
    if not devices.INTERPRETED:
        pytest.skip("the compile matrix holds a GPU's kernels to this")
    from mla_core.testing.variants import record_variants

    def calls(size):
        case = IndexerCase(6, [40 * size] * size, [size] * size, device, padding_tokens=size // 2)
        keys = torch.zeros(size + 1, 128)[1:]
        mla.write_index_keys(case.index_cache, case.query_starts[1:], keys, skip_slot=size)
        mla.quantise_index_query(case.q.float()[size // 2 :], case.weights[size // 2 :])
        mla.score_keys(*case.arguments)
        mla.select_keys(*case.arguments, top_k=8)

    binding.forget()
    with mock.patch.object(InterpretedFunction, "run"), record_variants() as variants:
        calls(1)
        first = set(variants)
        for size in (2, 3, 16):
            calls(size)
    assert variants == first and len(first) == 9


@pytest.mark.gpu
def test_a_captured_call_follows_new_lengths_and_offsets_without_a_sync(device):
    case = IndexerCase(64, [300_000, 70, 9000], [4, 4, 4], device)
    case.kv_lens.fill_(1)

    def calls():
        return mla.select_keys(*case.arguments, top_k=2048), mla.score_keys(*case.arguments)

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # A sync would end the capture with an error.
        positions, scores = calls()
    for kv_lens, starts in (([2049, 70, 0], [0, 1, 2, 3]), ([300_000, 1, 9000], [0, 4, 4, 7])) * 2:
        case.kv_lens.copy_(torch.tensor(kv_lens))
        case.query_starts.copy_(torch.tensor(starts))
        graph.replay()
        case.verify(positions)
        case.verify_scores(scores)


@pytest.mark.gpu
def test_calls_that_follow_each_other_in_the_same_scratch_do_not_overtake(device):
    cases = [IndexerCase(32, [60_000, 3000], [2500, 1], device, exact=False, seed=seed) for seed in range(2)]
    first = [mla.select_keys(*case.arguments, top_k=2048) for case in cases]
    cases[0].verify(first[0])
    later = [mla.select_keys(*case.arguments, top_k=2048) for case in cases * 20]
    assert all(map(torch.equal, later, first * 20))


def test_pages_past_four_gigabytes(device):
    """On a CPU, the memory between the two pages is never touched."""
    case = IndexerCase(2, [64], [1], device)
    stride = 2**31 + 16 * 132
    far = torch.empty(2 * stride + 64 * 132, dtype=torch.uint8, device=device).as_strided(
        (3, 64, 132), (stride, 132, 1)
    )
    keys, slots = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)), torch.arange(64, device=device)
    near, scores = case.index_cache, []
    for cache, page in ((near, 1), (far, 2)):
        mla.write_index_keys(cache, 64 * page + slots, keys.to(device))
        case.index_cache, case.page_table[0, 0] = cache, page
        scores.append(mla.score_keys(*case.arguments))
    assert torch.equal(*scores) and torch.equal(far[2], near[1])
