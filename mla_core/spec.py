"""The format of a cache's pages."""

from dataclasses import dataclass
from functools import cached_property

import torch

from mla_core import checks
from mla_core.layouts import CHUNK_BYTES, GROUP, LAYOUTS, Segment

CACHE_DTYPES = (*checks.FLOATS, checks.FP8)
LATENT_DIMS = (16, 32, 64, 128, 256, 512)
ROPE_DIMS = (0, 16, 32, 64, 128)
MAX_PAGE_SIZE = 1 << 20  # Keeps offsets inside a page within 32 bits.


@dataclass(frozen=True)
class CacheSpec:
    """All that is needed to read a page. The layouts have the same size, so a shape cannot reveal one."""

    page_size: int = 64
    latent_dim: int = 512
    rope_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    layout: str = "plain"

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", checks.choice("layout", self.layout, LAYOUTS))
        checks.integer("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        for name, widths in (("latent_dim", LATENT_DIMS), ("rope_dim", ROPE_DIMS)):
            checks.integer(name, width := getattr(self, name), 0)
            if width not in widths:
                raise ValueError(f"{name} is {width}; it must be one of {', '.join(map(str, widths))}")
        if self.dtype not in CACHE_DTYPES:
            raise TypeError(f"dtype is {self.dtype!r}; it must be one of {', '.join(map(str, CACHE_DTYPES))}")
        if self.layout == "shuffled" and self.page_size % GROUP:
            raise ValueError(f"page_size is {self.page_size}; the shuffled layout needs a multiple of {GROUP}")

    def __hash__(self) -> int:
        return self._hash  # Every call of an op looks its config up by the spec.

    @cached_property
    def _hash(self) -> int:
        return hash((self.page_size, self.latent_dim, self.rope_dim, self.dtype.itemsize))

    @property
    def width(self) -> int:
        """Values per token."""
        return self.latent_dim + self.rope_dim

    @property
    def is_fp8(self) -> bool:
        return self.dtype == checks.FP8

    @cached_property
    def segments(self) -> tuple[Segment, Segment]:
        """Where a page keeps its latents and its rope parts."""
        chunk = CHUNK_BYTES // self.dtype.itemsize
        return LAYOUTS[self.layout](self.page_size, self.latent_dim, self.rope_dim, chunk)
