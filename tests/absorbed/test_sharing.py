"""Requests whose tables begin with the same pages read those once, and get the answers that they get apart."""

import itertools

import pytest
import torch

import mla_core as mla
from mla_core.absorbed import sharing
from mla_core.kernels.common.pieces import GROUP_ROW
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import JUNK_PAGE
from mla_core.testing.measures import same_bits
from mla_core.testing.plans import read_pieces
from mla_core.testing.sharing import SharingCase, groups_of
from mla_core.testing.variants import record_variants
from mla_core.tuning import decode as tuning

ON_GPU = torch.cuda.is_available()


def narrow(page_size=64, **options):
    """The interpreter is quicker on narrow keys. A GPU keeps DeepSeek's, which the Hopper kernel takes."""
    return mla.CacheSpec(page_size, *((512, 64) if ON_GPU else (32, 16)), **options)


def plan(prefixes, device, heads=16, query_len=1, page_size=64, **options):
    """Each request is a list of `(name, tiles)`: runs of pages, which are the same pages under the same name."""
    ids = {}
    rows = [
        [ids.setdefault((name, page), len(ids)) for name, tiles in runs for page in range(tiles * 64 // page_size)]
        for runs in prefixes
    ]
    table = torch.tensor(list(zip(*itertools.zip_longest(*rows, fillvalue=JUNK_PAGE), strict=True)), device=device)
    kv_lens = torch.tensor([len(row) * page_size for row in rows], device=device)
    starts, spec = torch.arange(len(rows) + 1, device=device) * query_len, mla.CacheSpec(page_size)
    builder = mla.MetadataBuilder(spec, heads, len(rows), len(rows) * query_len, device, share_prefixes=True)
    return builder.build(table, kv_lens, starts, query_len, **options)


@pytest.fixture(autouse=True)
def cheap_sharing(workers, monkeypatch):
    """So that short prefixes pay on a GPU too."""
    workers(3)
    monkeypatch.setattr(
        tuning, "SHARING_COSTS", dict.fromkeys(tuning.SHARING_COSTS, tuning.SHARING_COSTS["interpreter"])
    )


@pytest.mark.parametrize("page_size", [1, 64])
def test_a_short_common_start_does_not_hide_scattered_long_prefixes(page_size, device):
    requests = [[("system", 8), (f"group {i % 3}", 40 + i % 3), (i, 3)] for i in range(12)]
    groups = groups_of(plan([[("alone", 50)], *requests], device, page_size=page_size))
    assert groups == {(1, 4, 7, 10): 48, (2, 5, 8, 11): 49, (3, 6, 9, 12): 50}


def test_pairs_that_go_on_a_little_stay_in_the_large_group(device):
    requests = [[("document", 100), (f"pair {i // 2}", 20), (i, 1)] for i in range(8)]
    assert groups_of(plan(requests, device)) == {tuple(range(8)): 100}


def test_tables_that_agree_again_share_only_their_start(device):
    requests = [[("start", 21), (i, 1), ("again", 60), (f"end {i}", 1)] for i in range(4)]
    assert groups_of(plan(requests, device)) == {(0, 1, 2, 3): 21}


def test_no_tile_with_a_members_new_tokens_is_shared(device):
    requests = [[("prompt", 30)], [("prompt", 30), (1, 2)], [("prompt", 30), (2, 2)]]
    assert groups_of(plan(requests, device)) == {(0, 1, 2): 29}


@pytest.mark.parametrize(
    ("tiles", "query_len"), [(3, 1), (5, 1), (50, 3)], ids=["below any level", "too short to pay", "too many rows"]
)
def test_sharing_that_loses_is_not_used(tiles, query_len, device):
    assert not groups_of(plan([[("start", tiles), (i, 2)] for i in range(3)], device, query_len=query_len))


def test_each_tile_of_each_row_is_dealt_once_and_the_prefix_once_for_a_block(device, workers):
    workers(7)
    requests = [[(f"group {i % 2}", 90), (i, 1 + 9 * i)] for i in range(10)] + [[("alone", 200)]]
    step = plan(requests, device)
    pieces = list(itertools.chain(*read_pieces(step)))
    dealt = {}
    for piece in pieces:
        dealt.setdefault((piece.row, piece.rows), []).extend(range(piece.begin, piece.end))
    own = {(16 * i, 16): list(range(90, 91 + 9 * i)) for i in range(10)} | {(160, 16): list(range(200))}
    blocks = {(GROUP_ROW.value + row, rows): list(range(90)) for row, rows in [(0, 64), (64, 16), (80, 64), (144, 16)]}
    assert {block: sorted(tiles) for block, tiles in dealt.items()} == own | blocks
    partials = [piece.partial + row for piece in pieces if piece.partial >= 0 for row in range(piece.rows)]
    assert len(set(partials)) == len(partials) and max(partials) < step.builder.partial_rows


def test_past_the_limits_requests_go_alone(device, monkeypatch):
    requests = [[(f"group {i // 3}", 30), (i, 1)] for i in range(9)]
    monkeypatch.setattr(sharing, "MAX_SHARED_ROWS", 100)
    assert groups_of(plan(requests, device)) == {(0, 1, 2): 30, (3, 4, 5): 30}
    monkeypatch.setattr(sharing, "MAX_SHARERS", 5)
    assert groups_of(plan(requests, device)) == {(0, 1, 2): 30, (3, 4): 30}


@pytest.mark.parametrize(
    ("dtype", "query_dtype", "most"), [(torch.bfloat16, None, 32), (FP8, FP8, 32), (FP8, torch.bfloat16, 16)]
)
def test_sharing_pays_for_few_rows(dtype, query_dtype, most):
    pays = [mla.sharing_pays(mla.CacheSpec(dtype=dtype), 8, tokens, query_dtype) for tokens in range(1, 7)]
    assert pays == [8 * tokens <= most for tokens in range(1, 7)]


def test_rows_are_weighed_against_the_keys_that_they_would_share(device, monkeypatch):
    monkeypatch.setattr(tuning, "SHARING_COSTS", dict.fromkeys(tuning.SHARING_COSTS, (1.3, 0.28)))
    requests = [[("system", 24), (i, 1)] for i in range(8)]
    assert groups_of(plan(requests, device)) and not groups_of(plan(requests, device, query_len=2))


def test_the_workspace_has_a_bound(device):
    def size(requests, heads=16, **options):
        return mla.workspace_bytes(mla.CacheSpec(), heads, requests, requests, device, **options)

    assert size(4) < size(4, share_prefixes=True) < size(4096, share_prefixes=True) == size(10**6, share_prefixes=True)
    assert size(4, 64, share_prefixes=True) == size(4, 64)


def test_a_shard_or_batch_invariance_shares_nothing(device):
    assert not plan([[("a", 30)]] * 4, device, shard=mla.Shard(0, 2)).mode.sharing
    builder = mla.MetadataBuilder(mla.CacheSpec(), 8, 4, 4, device, batch_invariant=True, share_prefixes=True)
    assert not builder.shares_prefixes


LENGTHS, FORKS = [690, 130, 650, 592, 0, 620], [(2, 0, 630), (3, 0, 592), (5, 2, 600)]


@pytest.mark.parametrize(
    ("spec", "heads", "query_lens", "options"),
    [
        (narrow(), 16, [2, 1, 2, 1, 1, 1], {"padding_tokens": 2}),
        (narrow(7, dtype=FP8, layout="segmented"), 3, [4, 2, 1, 5, 0, 3], {"tree": True, "numerics": "sink first"}),
        (narrow(16, dtype=FP8, layout="shuffled"), 6, [1, 9, 1, 1, 0, 1], {"query_dtype": torch.bfloat16}),
    ],
    ids=["two blocks", "trees", "beside many rows"],
)
def test_answers(spec, heads, query_lens, options, device, kernels):
    case = SharingCase(spec, heads, LENGTHS, query_lens, device, FORKS, **options)
    step = case.build()
    assert groups_of(step) == {(0, 2, 3, 5): 9}
    case.verify(*case.decode(step))


def test_a_block_in_more_pieces_than_one_round_merges(device, workers, kernels):
    workers(12)
    case = SharingCase(narrow(), 4, [1100, 1030, 1090], 1, device, [(1, 0, 1024), (2, 0, 1024)])
    step = case.build(causal=False)
    assert sum(piece.row >= GROUP_ROW.value for piece in itertools.chain(*read_pieces(step))) >= 8
    case.verify(*case.decode(step), causal=False)


def test_a_step_follows_groups_that_come_and_go(device, kernels):
    """A captured `decode` is this call, with its step made once."""
    case = SharingCase(narrow(), 8, [460, 400, 420], 1, device, [(1, 0, 384), (2, 0, 384)])
    step, first = case.build(), case.decode()
    for lengths, groups in (([460, 70, 0], {}), ([460, 400, 420], {(0, 1, 2): 6})):
        case.kv_lens.copy_(torch.tensor(lengths))
        assert groups_of(case.build()) == groups
        case.verify(*(again := case.decode(step)))
    assert all(map(same_bits, first, again))


def test_values_out_of_range_harm_only_their_requests(device, kernels):
    forks = [(1, 0, 384), (2, 0, 384), (4, 3, 384), (5, 3, 384), (6, 3, 384)]
    case = SharingCase(narrow(), 4, [400] * 7, 1, device, forks)
    case.page_table[:3, 2], case.page_table[4, 6], case.kv_lens[5] = -1, JUNK_PAGE, -5
    step = case.build()
    assert groups_of(step) == {(0, 1, 2): 6, (3, 4, 6): 6}
    case.verify(*case.decode(step, out=case.empty_output().fill_(1)), invalid=[0, 1, 2, 4, 5])


def test_a_query_that_ends_early_gets_the_rows_that_it_has(device, kernels):
    case = SharingCase(narrow(), 4, [400] * 3, 2, device, [(1, 0, 384), (2, 0, 384)])
    out = case.empty_output().fill_(1)
    step = case.build()
    assert groups_of(step)
    case.decode(step, q=case.q[:3], out=out[:3])
    torch.testing.assert_close(out[:3].float(), case.expected()[0][:3], rtol=0.02, atol=0.02)
    assert (out[3:] == 1).all()


def test_the_checks_notice_a_table_that_changed_after_build(device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    case = SharingCase(narrow(), 4, [70, 70], 1, device, [(1, 0, 64)])
    step = case.build()
    case.page_table[1, 0] = case.page_table[1, 1]
    with pytest.raises(ValueError, match="page_table has changed since build"):
        case.decode(step)


def test_warming_up_compiles_and_names_what_a_sharing_projected_layer_runs(device):
    case = SharingCase(narrow(), 16, [3], 1, device, [])
    w_uk = torch.zeros(16, 16, case.spec.latent_dim, dtype=torch.bfloat16, device=device)
    with record_variants() as warmed:
        choice = mla.warm_up(case.cache, case.builder, torch.bfloat16, return_lse=True, w_uk=w_uk, w_uv=w_uk.mT)
    with record_variants() as served:
        case.decode(w_uv=w_uk.mT, out=None)
    assert "sharing prefixes" in choice.config and f"{case.builder.config.block_rows} rows" in choice.config
    assert served <= warmed and (ON_GPU or len(served) == 7)
