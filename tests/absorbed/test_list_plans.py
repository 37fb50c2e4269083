"""The plan that the workers of a sparse call write for themselves."""

import random

import pytest
import torch
import triton
import triton.language as tl

from mla_core.kernels.common.pieces import RECORD, Mode, Piece, SplitBlock
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.lists import Lists, list_records, plan_lists
from mla_core.runtime.launch import constants

WIDTH, EXTRA_WIDTH, START_COST = 2048, 300, 2


@triton.jit
def only_plan(plan, heads, total_rows, mode, lengths, extra_lengths, config, WIDTHS: tl.constexpr):
    plan_lists(
        plan, heads, total_rows, mode, Lists(lengths, WIDTHS[0], extra_lengths, WIDTHS[1]), config, tl.arange(0, 16)
    )


def planned(workers, heads, lengths, device, extra=None, whole=False):
    """Each worker's pieces, and the block that it continues."""
    config, mode = PlanConfig(workers, 64, START_COST, 0.0, 0.0), Mode(sparse=True, extra=bool(extra), whole=whole)
    plan = torch.full((list_records(config, heads, len(lengths)), RECORD.value), -7, dtype=torch.int32, device=device)
    lists = [torch.tensor(own, device=device) for own in (lengths, extra or lengths)]
    only_plan[(workers,)](
        plan, heads, heads * len(lengths), constants(mode), *lists, constants(config), (WIDTH, EXTRA_WIDTH)
    )
    records = plan.tolist()
    assert all(own[2:4] == [0, heads * len(lengths)] for own in records[:workers])
    return [
        ([Piece(*piece[:8]) for piece in records[own[0] : own[1]]], SplitBlock(*own[4:9])) for own in records[:workers]
    ]


def tiles(length):
    return max(-(-length // 64), 1)


@pytest.mark.parametrize("seed", range(24))
def test_every_tile_of_every_block_is_dealt_once_and_merged(seed, device):
    rng, whole = random.Random(seed), seed % 4 == 0
    workers, heads = rng.choice([1, 3, 8, 13]), rng.choice([5, 64, 128, 130, 320])
    lengths = [rng.choice([0, 1, 64, 700, WIDTH]) for _ in range(rng.choice([1, 2, 5, 16, 37]))]
    extra = [rng.randint(0, EXTRA_WIDTH) for _ in lengths] if seed % 3 == 0 else None
    both = [-(-own // 64) * 64 + more for own, more in zip(lengths, extra, strict=True)] if extra else lengths

    blocks, merges = {}, {}
    for pieces, continued in planned(workers, heads, lengths, device, extra, whole):
        for piece in (piece for piece in pieces if piece.rows > 0):
            assert (piece.length, piece.causal_offset) == (both[piece.request], lengths[piece.request])
            blocks.setdefault((piece.row, piece.rows), []).append(piece)
        if continued.rows > 0:
            merges.setdefault((continued.row, continued.rows), []).append(continued)

    firsts = [(token, head) for token in range(len(lengths)) for head in range(0, heads, 64)]
    assert sorted(blocks) == [(token * heads + head, min(heads - head, 64)) for token, head in firsts]
    for block, own in blocks.items():
        assert [tile for piece in own for tile in range(piece.begin, piece.end)] == list(range(tiles(own[0].length)))
        assert len(own) == 1 or not whole
        shares = [SplitBlock(*block, own[0].partial, len(own), share) for share in range(len(own) - 1)]
        assert merges.get(block, []) == shares
        later = [own[0].partial + (2 * nth - 1) * 64 for nth in range(1, len(own))]
        assert [piece.partial for piece in own[1:]] == later and (own[0].partial < 0) == (len(own) == 1)
    partials = [piece.partial for own in blocks.values() for piece in own if piece.partial >= 0]
    assert len(set(partials)) == len(partials) and max(partials, default=0) < 2 * workers * 64


@pytest.mark.parametrize(
    ("lengths", "most_tiles"), [([WIDTH] * 2, 4), ([WIDTH] * 15, 32), ([WIDTH] + [0] * 7, 4), ([WIDTH] * 24, 49)]
)
def test_no_worker_gets_more_than_its_share(lengths, most_tiles, device):
    """Equal lists get whole workers, and a long one among short ones is spread over them all."""
    loads = [sum(piece.end - piece.begin for piece in pieces) for pieces, _ in planned(16, 16, lengths, device)]
    assert max(loads) <= most_tiles
