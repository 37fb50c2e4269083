"""From an engine's table of token slots to the table of pages that the other ops take."""

import torch
import triton

from mla_core.formats.spec import MAX_PAGE_SIZE
from mla_core.kernels.cache.indices import find_pages
from mla_core.reference import page_table as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate, launch
from mla_core.tuning import copying


def _empty_table(slot_table: torch.Tensor, rows: torch.Tensor, page_size: int, **_: object) -> torch.Tensor:
    pages = (slot_table.shape[1] + page_size - 1) // page_size
    return allocate((rows.shape[0], pages), torch.int32, slot_table.device)


@opaque(_empty_table)
@bound
def page_table_from_slots(
    slot_table: torch.Tensor, rows: torch.Tensor, kv_lens: torch.Tensor, page_size: int
) -> torch.Tensor:
    """A new int32 page table, `[requests, pages]`, as wide as a row of `slot_table` needs. One launch and no sync.

    `slot_table[rows[i], position]` is the slot of that position of request i, and each run of `page_size` positions
    fills one page from its start. Only the pages under `kv_lens[i]` are looked up; the other entries hold anything.
    """
    checks.tensor("slot_table", slot_table, ("rows", "positions"), checks.INDICES)
    device = slot_table.device
    checks.tensor("rows", rows, ("requests",), checks.INDICES, device)
    checks.tensor("kv_lens", kv_lens, rows.shape, checks.INDICES, device)
    checks.integer("page_size", page_size, 1, MAX_PAGE_SIZE)
    if checks.values_wanted(device):
        _check_values(slot_table, rows, kv_lens, page_size)

    if devices.uses_reference(device):
        return reference.page_table_from_slots(slot_table, rows, kv_lens, page_size)
    table = _empty_table(slot_table, rows, page_size)
    width = table.shape[1]
    if table.numel():
        grid = (len(rows), triton.cdiv(width, copying.TABLE_PAGES))
        operands = (slot_table, slot_table.stride(0), *slot_table.shape, rows, kv_lens, table, width)
        launch(find_pages, grid, device, *operands, page_size, copying.TABLE_PAGES)
    return table


def _check_values(slot_table: torch.Tensor, rows: torch.Tensor, kv_lens: torch.Tensor, page_size: int) -> None:
    rows, lengths = rows[kv_lens > 0], kv_lens[kv_lens > 0]
    checks.within("rows", rows, 0, len(slot_table) - 1)
    checks.within("kv_lens", kv_lens, 0, slot_table.shape[1])
    for row, length in zip(rows.tolist(), lengths.tolist(), strict=True):
        slots = slot_table[row, :length].long()
        checks.within("slot_table", slots, 0, 2**31 * page_size - 1)
        pages = slots // page_size
        if len(strays := (pages != pages[::page_size].repeat_interleave(page_size)[:length]).nonzero()):
            raise ValueError(
                f"slot_table[{row}, {int(strays[0])}] is in another page than the position before it; "
                f"each run of {page_size} positions must lie in one page"
            )
        last_run = slots[length - length % page_size :]
        if len(late := last_run[last_run % page_size >= len(last_run)]):
            raise ValueError(
                f"slot_table[{row}] holds {int(late[0])}, which is past the {len(last_run)} tokens of its last page; "
                "a page must be filled from its start"
            )
