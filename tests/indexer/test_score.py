"""`score_keys` against the formula."""

import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.indexer import IndexerCase, blank_cache
from mla_core.testing.measures import relative_error, same_bits


@pytest.mark.usefixtures("kernel_and_reference")
def test_the_three_ops_together_give_the_models_formula(device, seed):
    """Each vector is small integers times a power of two of its own, and so FP8 loses nothing."""
    q, keys = (torch.randint(-7, 8, (*n, 128)) * 2.0 ** torch.randint(-6, 6, (*n, 1)) for n in ((2, 5), (70,)))
    q, keys, weights = q.to(device), keys.to(device), torch.randn(2, 5, device=device)
    cache, position = blank_cache(3, 64, device), torch.arange(70, device=device)
    table, kv_lens, starts = (torch.tensor(x, device=device) for x in ([[2, 0]], [70], [0, 2]))
    mla.write_index_keys(cache, table[0, position // 64] * 64 + position % 64, keys)
    scores = mla.score_keys(*mla.quantise_index_query(q, weights, scale=0.5), cache, table, kv_lens, starts, 2)

    want = 0.5 * torch.einsum("th,ths->ts", weights, (q @ keys.T).relu())
    assert relative_error(scores[:, :69], want[:, :69]) < 1e-6
    assert scores.shape == (2, 128) and scores.isfinite().sum(1).tolist() == [69, 70]
    assert (scores[0, 69:] == -torch.inf).all()


@pytest.mark.parametrize(
    ("heads", "page_size", "exact"), [(64, 64, False), (32, 16, True), (1, 1, True), (6, 7, False), (130, 128, True)]
)
def test_decodes_drafts_and_prompts_in_one_batch(heads, page_size, exact, device, tiles):
    tiles(lists=20)
    kv_lens, query_lens = [129, 0, 66, 9, 1], [1, 1, 5, 0, 2]  # The last has more tokens than keys.
    case = IndexerCase(heads, kv_lens, query_lens, device, page_size=page_size, exact=exact, padding_tokens=1)
    case.verify_scores(mla.score_keys(*case.arguments))


@pytest.mark.usefixtures("kernel_and_reference")
def test_out_keeps_what_no_token_sees_and_bounds_the_lengths(device):
    case = IndexerCase(4, [10, 21, 20], [2, 1, 1], device, padding_tokens=1)
    whole = torch.full((5, 23), 7.0, device=device)
    out = whole[:, 1:21]
    assert mla.score_keys(*case.arguments, out=out) is out
    want = torch.nn.functional.pad(case.expected_scores()[:, :20], (1, 2), value=7).nan_to_num(neginf=7)
    want[2, 1:21] = torch.nan
    torch.testing.assert_close(whole, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("kernel_and_reference")
def test_the_keys_of_a_page_outside_the_pool_score_nan(device):
    case = IndexerCase(4, [40], [1], device, page_size=16)
    want = case.expected_scores()
    case.page_table[0, 1], want[0, 16:32] = len(case.index_cache), torch.nan
    torch.testing.assert_close(mla.score_keys(*case.arguments), want, rtol=0, atol=0, equal_nan=True)


def test_every_code_of_a_key_is_read_exactly(device):
    """Subnormals and both NaNs too, at each place in a word. Two heads see a value and its negative."""
    case, code = IndexerCase(2, [256] * 4, [1] * 4, device), torch.arange(256, device=device)
    values = case.index_cache.flatten(1)[:, : 64 * 128].unflatten(1, (64, 128))
    for request in range(4):
        case.plant(request, torch.ones(256))
        pages = case.page_table[request, code // 64]
        values[pages, code % 64] = torch.eye(128, device=device)[request].byte() * code.byte()[:, None]
    signs = torch.tensor([1.0, -1.0], device=device)
    case.q, case.weights = (torch.eye(4, 128, device=device)[:, None] * signs[:, None]).to(FP8), signs.repeat(4, 1)
    want = code.byte().view(FP8).float().expand(4, -1)
    torch.testing.assert_close(mla.score_keys(*case.arguments)[:, :256], want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [2, 5])
@pytest.mark.parametrize("heads", [32, 64])
def test_a_token_has_the_same_bits_alone_as_anywhere_in_a_prompt(heads, tokens, device):
    case = IndexerCase(heads, [70], [tokens], device, exact=False)
    together = mla.score_keys(*case.arguments)
    table, kv_lens = case.page_table.expand(tokens, -1), torch.arange(71 - tokens, 71, device=device)
    starts = torch.arange(tokens + 1, device=device)
    assert same_bits(together, mla.score_keys(case.q, case.weights, case.index_cache, table, kv_lens, starts, 1))
