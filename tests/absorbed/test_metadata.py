import collections
import itertools
import random

import pytest
import torch

import mla_core as mla
from mla_core.testing.plans import read_pieces, read_split_blocks

SPEC = mla.CacheSpec()


def plan(heads, kv_lens, query_lens, device):
    builder = mla.MetadataBuilder(SPEC, heads, len(kv_lens), max(sum(query_lens), 1), device)
    starts = torch.tensor([0, *itertools.accumulate(query_lens)], device=device)
    table = torch.empty(len(kv_lens), 1 + max(kv_lens) // 64, dtype=torch.int32, device=device)
    return builder.build(table, torch.tensor(kv_lens, device=device), starts, max(query_lens))


@pytest.mark.parametrize("seed", range(60 if torch.cuda.is_available() else 10))
def test_each_tile_of_each_row_is_dealt_once_and_merged(seed, device, workers):
    rng = random.Random(seed)
    workers(rng.choice((1, 5, 13, 132) if device.type == "cuda" else (1, 5, 13)))
    heads, size = rng.choice((1, 12, 64, 96, 128)), rng.choice((1, 3, 20, 300))
    query_lens = [rng.choice((0, 1, 1, 1, 1, 2, 7)) for _ in range(size)]
    kv_lens = [rng.choice((0, 1, 64, 65, rng.randint(1, 500), rng.randint(1, 50_000))) for _ in range(size)]
    step = plan(heads, kv_lens, query_lens, device)

    blocks = collections.defaultdict(list)
    for piece in itertools.chain(*read_pieces(step)):
        blocks[piece.row, piece.rows, piece.request].append(piece)
    owners = [request for request, tokens in enumerate(query_lens) for _ in range(tokens * heads)]
    assert [(row + i, request) for row, rows, request in sorted(blocks) for i in range(rows)] == list(enumerate(owners))
    shares, size = [], step.builder.config.block_rows
    for (row, rows, request), pieces in blocks.items():
        assert [piece.begin for piece in pieces] == [0] + [piece.end for piece in pieces[:-1]]
        assert pieces[-1].end == max(1, -(-kv_lens[request] // 64))
        first = pieces[0].partial
        assert [piece.partial for piece in pieces[1:]] == [first + (2 * i - 1) * size for i in range(1, len(pieces))]
        assert (first == -1) == (len(pieces) == 1)
        shares += [(row, rows, first, len(pieces), share) for share in range(len(pieces) - 1)]
    assert sorted(read_split_blocks(step)) == sorted(shares)
    partials = [piece.partial for pieces in blocks.values() for piece in pieces if piece.partial >= 0]
    assert len(set(partials)) == len(partials)
    assert max(partials, default=0) + size <= step.builder.partial_rows


@pytest.mark.parametrize("seed", range(40 if torch.cuda.is_available() else 6))
def test_a_prompts_blocks_leave_out_the_tiles_that_they_cannot_see(seed, device, workers):
    rng = random.Random(seed)
    workers(rng.choice((1, 5, 13, 132) if device.type == "cuda" else (1, 5, 13)))
    heads = rng.choice((4, 6, 16, 20, 96) if device.type == "cuda" else (4, 6))
    query_lens = [1000, *(rng.choice((0, 1, 65, 128, 300)) for _ in range(3))]
    kv_lens = [1000, *(max(new + rng.choice((-70, 0, 1, 63, 500)), 0) for new in query_lens[1:])]
    ends, blocks = list(itertools.accumulate(query_lens)), collections.defaultdict(list)
    for piece in itertools.chain(*read_pieces(plan(heads, kv_lens, query_lens, device))):
        blocks[piece.row, piece.rows, piece.request] += range(piece.begin, piece.end)

    assert [row + i for row, rows, _ in sorted(blocks) for i in range(rows)] == list(range(heads * ends[-1]))
    for (row, rows, request), tiles in blocks.items():
        seen = kv_lens[request] - (ends[request] - 1 - (row + rows - 1) // heads)
        assert sorted(tiles) == list(range(len(tiles))) and 64 * len(tiles) >= seen
    first = [len(tiles) for (*_, request), tiles in blocks.items() if request == 0]
    assert sum(first) < 0.85 * 16 * len(first)


def test_five_blocks_make_one_team(device, workers):
    workers(20)
    pieces = read_pieces(plan(64, [9000, 300, 4000], [5] * 3, device))
    runs = [[(piece.request, piece.begin, piece.end) for piece in own] for own in pieces]
    assert all(runs[worker] == runs[worker - worker % 5] != [] for worker in range(20))


@pytest.mark.parametrize(("heads", "query_len"), [(64, 1), (96, 1), (96, 2), (128, 2)])
def test_shares_are_equal_on_skewed_traffic(heads, query_len, device, workers):
    workers(12)
    step = plan(heads, [100_000] + [500] * 20, [query_len] * 21, device)
    start = step.builder.config.start_cost
    costs = [sum(piece.end - piece.begin + start for piece in pieces) for pieces in read_pieces(step)]
    assert max(costs) < 1.05 * sum(costs) / len(costs)


@pytest.mark.parametrize(("length", "is_cut"), [(2048, False), (20_000, True)])
def test_equal_requests_that_nearly_fit_the_workers_stay_whole(length, is_cut, device, workers):
    workers(12)
    assert bool(read_split_blocks(plan(16, [length] * 11, [1] * 11, device))) == is_cut


def test_the_blocks_of_a_request_read_its_tiles_side_by_side(device, workers):
    workers(12)
    pieces = read_pieces(plan(128, [9000, 300, 4000], [2] * 3, device))
    runs = [[(piece.request, piece.begin, piece.end) for piece in own] for own in pieces]
    assert all(runs[worker] == runs[worker - worker % 4] for worker in range(12))


def test_build_keeps_its_buffer(device):
    step = plan(16, [300, 5], [1, 1], device)
    address = step.builder.plan.data_ptr()
    step.builder.build(step.page_table[:1], step.kv_lens[:1], step.query_starts[:2], 1)
    assert step.builder.plan.data_ptr() == address


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"page_table": a["page_table"].float()}, TypeError, "page_table has dtype"),
        (lambda a: {"page_table": a["page_table"][:, ::2]}, ValueError, "page_table has strides"),
        (lambda a: {"kv_lens": a["kv_lens"][:1]}, ValueError, r"kv_lens has shape \[1\]; it must be \[2\]"),
        (lambda a: {"kv_lens": [300, 5]}, TypeError, "kv_lens must be a tensor"),
        (lambda a: {"query_starts": a["query_starts"][1:]}, ValueError, "query_starts has shape"),
        (lambda a: {"max_query_len": -1}, ValueError, "max_query_len is -1"),
        (lambda a: {"max_query_len": a["kv_lens"].max()}, TypeError, "max_query_len must be an integer"),
        # These are on the device, so only MLA_CHECK finds them.
        (lambda a: {"kv_lens": a["kv_lens"] + 100}, ValueError, "kv_lens holds 400; each must be from 0 to 320"),
        (lambda a: {"query_starts": a["query_starts"] * 2}, ValueError, "max_tokens"),
        (lambda a: {"max_query_len": 1}, ValueError, "max_query_len"),
        (lambda a: {"query_starts": a["query_starts"].flip(0)}, ValueError, "holds -2"),
    ],
)
def test_refusals(change, error, message, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    step = plan(16, [300, 5], [1, 2], device)
    arguments = {name: getattr(step, name) for name in ("page_table", "kv_lens", "query_starts", "max_query_len")}
    with pytest.raises(error, match=message):
        step.builder.build(**arguments | change(arguments))


def test_too_many_requests(device):
    step = plan(16, [300, 5], [1, 1], device)
    small = mla.MetadataBuilder(SPEC, heads=16, max_requests=1, max_tokens=2, device=device)
    with pytest.raises(ValueError, match="2 requests; the builder's max_requests is 1"):
        small.build(step.page_table, step.kv_lens, step.query_starts, max_query_len=1)
