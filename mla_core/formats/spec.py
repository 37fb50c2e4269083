"""`CacheSpec`: a token's format and a page's layout, chosen together."""

from dataclasses import dataclass
from functools import cached_property

import torch

from mla_core.formats.layouts import GROUP, LAYOUTS, Segments
from mla_core.formats.tokens import FORMATS, Fields, Format
from mla_core.runtime import checks
from mla_core.runtime.composite import Composite

CACHE_DTYPES = (*checks.FLOATS, checks.FP8)
LATENT_DIMS = (16, 32, 64, 128, 256, 512)
ROPE_DIMS = (0, 16, 32, 64, 128)
MAX_PAGE_SIZE = 1 << 20  # Keeps offsets inside a page within 32 bits.


@dataclass(frozen=True)
class CacheSpec(Composite):
    """How a cache's pages hold tokens: their widths, dtype, format and layout. A tensor's shape reveals too little.

    In the "uniform" format every value has `dtype`. The others are packed: their tokens are bytes, with an FP8 or
    FP4 latent and scales of its own. They take `dtype=torch.float8_e4m3fn`, and DeepSeek-V4's take `rope_dim=0`.
    """

    page_size: int = 64
    latent_dim: int = 512
    rope_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    layout: str = "plain"
    format: str = "uniform"

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", checks.choice("layout", self.layout, LAYOUTS))
        object.__setattr__(self, "format", checks.choice("format", self.format, FORMATS))
        checks.integer("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        for name, widths in (("latent_dim", LATENT_DIMS), ("rope_dim", ROPE_DIMS)):
            checks.integer(name, width := getattr(self, name), 0)
            if width not in widths:
                raise ValueError(f"{name} is {width}; it must be one of {', '.join(map(str, widths))}")
        if self.dtype not in CACHE_DTYPES:
            raise TypeError(f"dtype is {self.dtype!r}; it must be one of {', '.join(map(str, CACHE_DTYPES))}")
        if self.layout == "shuffled" and self.page_size % GROUP:
            raise ValueError(f"page_size is {self.page_size}; the shuffled layout needs a multiple of {GROUP}")
        for name, allowed in self.codec.requires.items():
            if (value := getattr(self, name)) not in allowed:
                needed = " or ".join(map(repr, allowed))
                raise ValueError(f"{name} is {value!r}; the {self.format} format needs {needed}")

    @property
    def codec(self) -> Format:
        """The record that `format` names."""
        return FORMATS[self.format]

    @cached_property
    def fields(self) -> Fields:
        return self.codec.fields(self.latent_dim, self.rope_dim, self.dtype)

    @cached_property
    def segments(self) -> Segments:
        """Where a page keeps each field."""
        return LAYOUTS[self.layout](self.page_size, self.fields, self.codec.blocks)

    @property
    def width(self) -> int:
        """Of a key, and so of a query."""
        return self.latent_dim + self.rope_dim

    @property
    def value_width(self) -> int:
        """The width of a value, and so of attention's output. DeepSeek-V4's rotated columns are in its latent."""
        return self.latent_dim

    @property
    def stored_width(self) -> int:
        """Elements of storage per token."""
        return sum(field.nbytes for field in self.fields) // self.dtype.itemsize

    @property
    def query_dtype(self) -> torch.dtype:
        """The query dtype to assume when none is given."""
        return self.codec.query_dtype or self.dtype

    @property
    def is_fp8(self) -> bool:
        return self.dtype == checks.FP8

    @property
    def is_packed(self) -> bool:
        """Whether storage is just bytes, which only the format can read."""
        return self.format != "uniform"

    @property
    def takes_scale(self) -> bool:
        """Whether a cache's one scale applies: its values are FP8, and have none of their own."""
        return self.is_fp8 and not self.fields.scales.width
