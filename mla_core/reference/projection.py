"""The products with W_UK and W_UV."""

import torch

from mla_core.reference import as_a_kernel


@as_a_kernel()
def per_head(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """`[T, H, K]` by `[H, K, N]`, in float32."""
    return torch.einsum("thk,hkn->thn", x.float(), matrices.float())
