"""The narrow types that a token's numbers have. torch names them all, but computes with few of them."""

import torch

FP4 = torch.float4_e2m1fn_x2
"""Two e2m1 values in a byte, the even column's in the low half. It has no NaN and no infinity."""
EXPONENT = torch.float8_e8m0fnu
"""The byte e is 2^(e - 127), and 255 is NaN."""

FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By code. The fourth bit is the sign.


def to_fp4(real: torch.Tensor) -> torch.Tensor:
    """From float32 `[T, 2n]` to `[T, n]` pairs. It rounds to nearest even, and saturates."""
    sizes = real.new_tensor(FP4_SIZES)
    ties, size = (sizes[:-1] + sizes[1:]) / 2, real.abs().contiguous()
    down, up = (torch.bucketize(size, ties, right=right) for right in (False, True))
    codes = (down.where(down % 2 == 0, up) + 8 * real.signbit()).to(torch.uint8)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(FP4)


def to_float(stored: torch.Tensor) -> torch.Tensor:
    """`[T, elements]` of any type as float32 columns, exactly."""
    if stored.dtype != FP4:
        return stored.float()
    pairs, sizes = stored.view(torch.uint8).int(), torch.tensor(FP4_SIZES, dtype=torch.float32, device=stored.device)
    return torch.cat([sizes, -sizes])[torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)]
