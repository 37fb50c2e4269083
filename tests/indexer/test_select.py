"""`select_keys` is exact and ordered, whatever the scores and however its work is cut."""

import math

import pytest
import torch

import mla_core as mla
from mla_core.testing import indexer as trials
from mla_core.testing.indexer import IndexerCase
from mla_core.testing.trials import Draw

LENGTH, TOP_K = 300, 50
TINY, HUGE = 2.0**-149, torch.finfo(torch.float32).max


def best(scores, top_k):
    """The contract, in plain Python."""
    taken = sorted(sorted(range(len(scores)), key=lambda position: (-scores[position], position))[:top_k])
    return taken + [-1] * (top_k - len(taken))


def among(values, weights=None):
    return lambda draw: torch.tensor(draw.choices(values, weights, k=LENGTH))


def neighbours(bits):
    """Floats that differ only in their last two bytes, on each side of a carry."""
    return lambda draw: torch.tensor([bits + draw.randint(-3, 3) for _ in range(LENGTH)]).int().view(torch.float32)


SCORES = {
    "all equal": among([1.5]),
    "both zeros": among([0.0, -0.0, TINY, -TINY], [10, 10, 1, 5]),
    "infinities": among([math.inf, HUGE, 0.0, -HUGE, -math.inf], [1, 1, 1, 1, 50]),
    "mostly infinite": among([math.inf, HUGE]),
    "negative": lambda draw: -draw.normal(LENGTH, dtype=torch.float32).exp(),
    "rising": lambda draw: torch.arange(LENGTH) - 270.0,
    "last bits": neighbours(0x40000000 - 2),
    "last bits, negative": neighbours(0xC0000000 + 2 - 2**32),
}


@pytest.mark.parametrize("name", SCORES)
def test_awkward_scores(name, device, tiles, monkeypatch):
    """Two parts, the first of which is thinned."""
    tiles(lists=2, keys=128, least_part=128)
    scores, case = SCORES[name](Draw(0, device)), IndexerCase(2, [LENGTH], [1], device, page_size=128)
    case.plant(0, scores)
    for kernels in ("auto", "torch"):
        monkeypatch.setenv("MLA_KERNELS", kernels)
        assert mla.select_keys(*case.arguments, top_k=TOP_K).tolist() == [best(scores.tolist(), TOP_K)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lists", "top_k"),
    [
        pytest.param(3, 128, id="two waves"),
        pytest.param(12, 1, id="three parts"),
    ],
)
def test_any_cut_of_the_work_selects_the_same(lists, top_k, device, tiles):
    """The tokens' keys end on each side of a segment's end."""
    tiles(lists)
    case = IndexerCase(2, [258], [4], device)
    case.plant(0, (Draw(0, device).normal(258, dtype=torch.float32) + torch.arange(258, device=device) / 99).round())
    case.verify(mla.select_keys(*case.arguments, top_k=top_k))


@pytest.mark.usefixtures("kernel_and_reference")
def test_a_token_with_few_keys_takes_all_and_padding_takes_none(device):
    case = IndexerCase(3, [5, 0, 9, 1], [3, 1, 0, 2], device, padding_tokens=2)
    case.plant(0, torch.tensor([3.0, -1, 2, 2, 2]))
    case.q, case.weights = case.q.view(torch.uint8).roll(1, 0).view(case.q.dtype), case.weights.roll(1, 0)
    case.query_starts += 1
    none = [-1] * 4
    want = [none, [0, 1, 2, -1], [0, 1, 2, 3], [0, 2, 3, 4], none, none, [0, -1, -1, -1], none]
    assert mla.select_keys(*case.arguments, top_k=4).tolist() == want


@pytest.mark.usefixtures("kernel_and_reference")
@pytest.mark.parametrize(("requests", "tokens", "pages"), [(0, 0, 1), (0, 2, 1), (2, 0, 1), (2, 2, 0)])
def test_empty_batches(requests, tokens, pages, device):
    case = IndexerCase(3, [0] * requests, [0] * requests, device, padding_tokens=tokens)
    case.page_table = case.page_table[:, :pages]
    assert mla.select_keys(*case.arguments, top_k=3).tolist() == [[-1] * 3] * tokens
    assert mla.score_keys(*case.arguments).tolist() == [[-math.inf] * 64 * pages] * tokens


def test_each_token_finds_its_request_among_hundreds(device):
    query_lens = [int(request in (0, 1, 511, 512, 599)) for request in range(600)]
    case = IndexerCase(2, [3 + request % 7 for request in range(600)], query_lens, device, page_size=16)
    case.page_table, case.kv_lens, case.query_starts = (tensor.long() for tensor in case.arguments[3:6])
    case.verify(mla.select_keys(*case.arguments, top_k=2))


def test_thousands_of_equal_scores_at_the_models_top_k(device, tiles):
    if device.type == "cpu":
        tiles(lists=3, segment=2048, chunk=1024, keys=1024, least_part=1024)
    case = IndexerCase(2, [9000], [1], device)
    case.plant(0, (torch.arange(9000) % 9 == 8).float())
    got = mla.select_keys(*case.arguments, top_k=2048)
    assert got.tolist() == [[position for position in range(9000) if position < 1178 or position % 9 == 8]]


@pytest.mark.slow
def test_a_context_of_a_million_keys(device, tiles):
    """A few pages are listed many times, and so each score has 256 equals. The last page holds the best."""
    if device.type == "cpu":
        tiles(lists=3, segment=1 << 14, chunk=1 << 14, keys=1 << 13, least_part=1 << 13)
    case = IndexerCase(1, [4096 + 64], [1], device)
    scores = Draw(0, device).normal(4096 + 64, dtype=torch.float32)
    scores[4096:] = 9
    case.plant(0, scores)
    case.page_table = torch.cat([case.page_table[:, :64].repeat(1, 256), case.page_table[:, 64:]], 1)
    case.kv_lens.fill_(2**20 + 5)
    want = best(scores[:4096].tolist() * 256 + [9] * 5, 2048)
    assert mla.select_keys(*case.arguments, top_k=2048).tolist() == [want]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_batches(seed, device):
    trials.select(Draw(seed, device), heads=(64, 5)[seed], page_size=(64, 7)[seed], top_k=8)


@pytest.mark.slow
def test_a_token_alone_selects_what_it_does_in_a_prompt(device):
    trials.prompt(Draw(1, device), heads=32, top_k=16)
