"""The indexer's key: 128 FP8 values and a float32 scale. A page holds its keys' values, and then their scales."""

import torch

from mla_core.formats.layouts import Segments, segmented
from mla_core.formats.tokens import Field, Fields, power_of_two_scales
from mla_core.runtime.checks import FP8

WIDTH = 128
FIELDS = Fields(Field(WIDTH, WIDTH, FP8), Field(1, 1, torch.float32), Field(0, 0, FP8), Field(0, 0, FP8))
KEY_BYTES = sum(field.nbytes for field in FIELDS)
LEAST_EXPONENT = -22  # Of a scale: the model takes a vector's largest value for at least 1e-4.

PADDING, NO_ANSWER = -1, -2
"""In a list of selected keys: what follows the last position, and what fills a row that would be NaN if it could."""


def segments(page_size: int) -> Segments:
    """The values are the `latent` segment."""
    return segmented(page_size, FIELDS, ())


def encode(real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 `[..., 128]` and scales `[..., 1]`, each the least power of two that keeps its values in range.

    A vector that is not finite is NaN throughout.
    """
    real = real.float()
    scales = power_of_two_scales(real, LEAST_EXPONENT)[..., None]
    finite = real.isfinite().all(-1, keepdim=True)
    return (real / scales).where(finite, torch.nan).to(FP8), scales.where(finite, torch.nan)
