"""The reference of `pack_tree_mask`."""

import torch


def pack_tree_mask(mask: torch.Tensor) -> torch.Tensor:
    return (mask.long() << torch.arange(mask.shape[1], device=mask.device)).sum(1)
