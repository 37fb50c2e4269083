"""The reference of `merge`."""

from collections.abc import Sequence

import torch

from mla_core.reference import as_a_kernel


@as_a_kernel()
def merge(outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The merged output and LSE, in float32."""
    part_outs, part_lses = torch.stack([out.float() for out in outs]), torch.stack(list(lses))
    present = ~part_lses.isinf()
    part_lses = part_lses.where(present, -torch.inf)
    weighted = part_lses.softmax(0)[..., None] * part_outs
    return weighted.where(present[..., None], 0).sum(0), part_lses.logsumexp(0)
