"""The reference of `page_table_from_slots`."""

import torch


def page_table_from_slots(
    slot_table: torch.Tensor, rows: torch.Tensor, kv_lens: torch.Tensor, page_size: int
) -> torch.Tensor:
    pages = slot_table[:, ::page_size].long() // page_size
    ends_unlisted = (kv_lens > slot_table.shape[1]) & (kv_lens.long() <= pages.shape[1] * page_size)
    known = (rows >= 0) & (rows < len(slot_table)) & ~ends_unlisted
    table = pages.new_full((len(rows), pages.shape[1]), -1)
    table[known] = pages[rows[known]]
    return table.where((table >= 0) & (table < 2**31), -1).int()
