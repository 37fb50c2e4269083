"""The torch references: each op as its plain formula in float32. They specify the kernels and serve the CPU."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def as_a_kernel() -> Iterator[None]:
    """A kernel records no gradient and knows nothing of autocast."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
