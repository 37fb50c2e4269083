"""Checks the lists of slots through which ops write and read a pool."""

import torch

from mla_core.runtime import checks

NO_SLOT = -1


def check_slots(name: str, slots: torch.Tensor, capacity: int, device: torch.device, skip_slot: int | None) -> int:
    """Returns `skip_slot` as kernels and references take it."""
    checks.tensor(name, slots, ("tokens",), checks.INDICES, device)
    skip_slot = NO_SLOT if skip_slot is None else skip_slot
    checks.integer("skip_slot", skip_slot, -(2**63), 2**63 - 1)
    if checks.values_wanted(device):
        checks.within(name, slots[_is_kept(slots, skip_slot)], 0, capacity - 1)
    return skip_slot


def check_targets(name: str, targets: torch.Tensor, skip_slot: int, sources: torch.Tensor | None = None) -> None:
    """Refuses two writes to one slot, which would race. A pair whose source is skipped writes nothing."""
    if checks.values_wanted(targets.device):
        targets = targets if sources is None else targets[_is_kept(sources, skip_slot)]
        slots, counts = targets[_is_kept(targets, skip_slot)].unique(return_counts=True)
        if len(repeated := slots[counts > 1]):
            raise ValueError(f"{name} holds {int(repeated[0])} more than once; a call may write a slot only once")


def check_new_slots(
    slots: torch.Tensor, tokens: int, capacity: int, device: torch.device, skip_slot: int | None
) -> int:
    """As `check_slots`, for a call that stores up to `tokens` keys."""
    skip_slot = check_slots("slots", slots, capacity, device, skip_slot)
    if slots.shape[0] > tokens:
        raise ValueError(f"slots has {len(slots)} entries; it must have at most one for each of the {tokens} tokens")
    check_targets("slots", slots, skip_slot)
    return skip_slot


def _is_kept(slots: torch.Tensor, skip_slot: int) -> torch.Tensor:
    return (slots >= 0) & (slots.long() != skip_slot)
