"""How far a result is from its reference."""

import torch


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """`|got - want| / |want|` in the Euclidean norm; NaN if either holds one, so that no bound passes it."""
    want = want.double()
    return float((got.double() - want).norm() / want.norm().clamp(min=1e-300))


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `torch.equal`, tells 0 from -0 and finds a NaN equal to itself."""
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))
