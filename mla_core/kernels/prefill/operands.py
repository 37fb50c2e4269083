"""The tensors of a prefill, as the host hands them to any family's launch."""

from typing import NamedTuple

import torch


class Operands(NamedTuple):
    """Each is `[tokens, heads, width]`."""

    q: torch.Tensor
    k: torch.Tensor  # The columns of the keys that are each head's own.
    k_rope: torch.Tensor | None  # Those that the heads share, as one head.
    v: torch.Tensor
    out: torch.Tensor

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a whole key, of a head's own part of it, and of a value."""
        return self.q.shape[2], self.k.shape[2], self.v.shape[2]
