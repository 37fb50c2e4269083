import pytest
import torch

from mla_core import pack_tree_mask


def assert_same_bits(packed, mask):
    assert packed.dtype == torch.int64
    words = [sum(seen << bit for bit, seen in enumerate(row)) for row in mask.tolist()]
    assert [word % 2**64 for word in packed.tolist()] == words


@pytest.mark.parametrize(("tokens", "width"), [(0, 4), (3, 0), (1, 1), (21, 7), (33, 33), (128, 64)])
def test_each_column_becomes_its_bit(tokens, width, device, seed, kernel_and_reference):
    mask = torch.ones(tokens + 2, width + 5, dtype=torch.bool, device=device)[1:-1, 3:-2]  # Set bits all around it.
    mask[1:] = torch.rand(mask[1:].shape) < 0.5
    assert_same_bits(pack_tree_mask(mask), mask)


def test_rows_may_share_memory(device, kernel_and_reference):
    row = torch.tensor([True, False, True], device=device)
    assert pack_tree_mask(row.expand(2, 3)).tolist() == [5, 5]


@pytest.mark.gpu
def test_a_replay_follows_its_input(device, seed):
    mask = torch.zeros(40, 8, dtype=torch.bool, device=device)
    pack_tree_mask(mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        packed = pack_tree_mask(mask)
    mask.copy_(torch.rand(mask.shape) < 0.5)
    graph.replay()
    assert_same_bits(packed, mask)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        ([[True]], TypeError, "mask must be a tensor; got list"),
        (torch.ones(2, 2), TypeError, "mask has dtype torch.float32; it must be torch.bool"),
        (torch.ones(1, 2, 2).bool(), ValueError, r"mask has shape \[1, 2, 2\]; it must be \[tokens, "),
        (torch.ones(2, 2).bool().T, ValueError, "its last stride must be 1"),
        (torch.ones(65, 65).bool(), ValueError, "mask has 65 columns; it must have at most 64"),
    ],
)
def test_bad_arguments(mask, error, message):
    with pytest.raises(error, match=message):
        pack_tree_mask(mask)
