import pytest
import torch

from mla_core import page_table_from_slots

JUNK = 2**31 - 1


def slots_of(pages, page_size, positions, dtype=torch.int32):
    """Rows that are not contiguous, and whose length need not be whole pages."""
    slots = (pages[..., None] * page_size + torch.arange(page_size, device=pages.device)).flatten(1).to(dtype)
    return torch.cat([slots, slots], 1)[:, :positions]


def assert_live_pages(table, pages, rows, kv_lens, page_size):
    assert table.dtype == torch.int32
    assert table.shape == (len(rows), pages.shape[1])
    for found, row, length in zip(table, rows.tolist(), kv_lens.tolist(), strict=True):
        if length > 0:
            live = -(-length // page_size)
            assert found[:live].tolist() == pages[row, :live].tolist()


@pytest.mark.parametrize(("page_size", "width"), [(1, 1100), (3, 7), (64, 5), (480, 2)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_live_pages_are_found(page_size, width, dtype, kernel_and_reference, device):
    pages = torch.randperm(4 * width, generator=torch.Generator().manual_seed(0)).view(4, width).to(device)
    positions = width * page_size - page_size // 2
    rows = torch.tensor([3, JUNK, 0, 3, 1, 2, 1], dtype=dtype, device=device)
    lengths = [positions + 10_000, 0, 1, page_size, page_size + 1, positions, -1]
    kv_lens = torch.tensor(lengths, dtype=dtype, device=device)
    table = page_table_from_slots(slots_of(pages, page_size, positions, dtype), rows, kv_lens, page_size)
    assert_live_pages(table, pages, rows, kv_lens, page_size)


def test_slots_beyond_32_bits(device):
    pages, rows = torch.tensor([[2**30, 7]], device=device), torch.tensor([0], device=device)
    table = page_table_from_slots(slots_of(pages, 64, 128, torch.int64), rows, rows + 128, 64)
    assert table.tolist() == pages.tolist()


def test_an_empty_batch(device):
    none = torch.zeros(0, dtype=torch.int64, device=device)
    assert page_table_from_slots(none.new_zeros(2, 130), none, none, 64).shape == (0, 3)


@pytest.mark.gpu
def test_a_replay_follows_its_inputs(device):
    pages = torch.arange(12, device=device).view(3, 4)
    inputs = slots_of(pages, 16, 64), torch.tensor([0, 0], device=device), torch.tensor([1, 1], device=device)
    page_table_from_slots(*inputs, 16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        table = page_table_from_slots(*inputs, 16)
    inputs[1].copy_(torch.tensor([2, 1]))
    inputs[2].copy_(torch.tensor([64, 17]))
    graph.replay()
    assert_live_pages(table, pages, *inputs[1:], 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"slot_table": torch.zeros(2, 8)}, TypeError, "slot_table has dtype torch.float32"),
        ({"rows": [0]}, TypeError, "rows must be a tensor; got list"),
        ({"kv_lens": torch.tensor([1, 1])}, ValueError, r"kv_lens has shape \[2\]; it must be \[1\]"),
        ({"page_size": 0}, ValueError, "page_size is 0; it must be from 1"),
        ({"rows": torch.tensor([2])}, ValueError, "rows holds 2; each must be from 0 to 1"),
    ],
)
def test_bad_arguments(change, error, message, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    one = torch.tensor([1])
    with pytest.raises(error, match=message):
        page_table_from_slots(
            **{"slot_table": one.new_zeros(2, 8), "rows": one, "kv_lens": one, "page_size": 4} | change
        )
