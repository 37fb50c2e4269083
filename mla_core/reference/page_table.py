"""The reference of `page_table_from_slots`."""

import torch


def page_table_from_slots(
    slot_table: torch.Tensor, rows: torch.Tensor, kv_lens: torch.Tensor, page_size: int
) -> torch.Tensor:
    first_slots = slot_table[:, ::page_size]
    table = slot_table.new_zeros(len(rows), first_slots.shape[1], dtype=torch.int32)
    table[kv_lens > 0] = (first_slots[rows[kv_lens > 0]] // page_size).int()
    return table
