"""Which numbers a cached token holds, and how real values become them. `layouts` says where in a page they lie.

A format is one `Format` record in `FORMATS`. Storage, addresses and the references follow from it. So do the kernels,
for a format that is uniform or has a `Scaling`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from mla_core.formats.elements import EXPONENT, FP4, FP4_SIZES, to_float, to_fp4
from mla_core.runtime.checks import FP8, Scale

FP8_MAX = torch.finfo(FP8).max


class Field(NamedTuple):
    """`width` columns of each token, for which it holds `elements` of one type."""

    width: int
    elements: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


class Fields(NamedTuple):
    """A token's parts."""

    latent: Field
    scales: Field  # Each serves an equal share of the latent's columns.
    rope: Field  # If it has elements and no columns, they are zeros.
    tail: Field  # The latent's last columns, if they are not quantised. `latent` has no elements for them.


Numbers = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
"""`[T, elements]` for each of the `Fields`."""

Blocks = tuple[tuple[str, ...], ...]
"""The order of a plain page. It is these blocks, and a block has a row of the named fields for each token."""


class Scaling(NamedTuple):
    """How a token's own scales are chosen and kept. Kernels take it as it is.

    For FP8 values, a scale is the least power of two that brings its group within 448. For FP4 values, it is the FP8
    number nearest to a sixth of the group's largest magnitude.
    """

    least_exponent: int  # No scale that is written is below this power of two.
    turns: int = 1  # The scales are dealt to this many runs in turn, and the runs are kept one after another.
    by_inverse: bool = False  # Whether FP4 values are `real * (1 / scale)`, which moves ties of `real / scale`.


@dataclass(frozen=True)
class Format:
    """One way to store a token."""

    fields: Callable[[int, int, torch.dtype], Fields]  # From a spec's `latent_dim`, `rope_dim` and `dtype`.
    encode: Callable[[Fields, torch.Tensor, torch.Tensor, Scale], Numbers]  # From a real latent and rope part.
    decode: Callable[[Fields, Numbers, Scale], tuple[torch.Tensor, torch.Tensor]]  # Back to them, in float32.
    requires: Mapping[str, tuple[Any, ...]]  # The values that it leaves to attributes of a spec.
    scaling: Scaling | None = None
    blocks: Blocks = (Fields._fields,)
    page_multiple: int = 1  # In elements of storage. A new cache's pages are padded to it.
    query_dtype: torch.dtype | None = None  # The usual one, if not the cache's.


def quantise(real: torch.Tensor, scale: Scale) -> torch.Tensor:
    """`real / scale` in FP8, saturating."""
    return (real.float() / _on(real.device, scale)).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _on(device: torch.device, scale: Scale) -> torch.Tensor:
    """On a GPU, torch divides by a plain number by multiplying with its inverse, which rounds differently."""
    return torch.as_tensor(scale, dtype=torch.float32, device=device).reshape(())


def _uniform_fields(latent_dim: int, rope_dim: int, dtype: torch.dtype) -> Fields:
    return Fields(*(Field(width, width, dtype) for width in (latent_dim, 0, rope_dim, 0)))


def _encode_uniform(fields: Fields, latent: torch.Tensor, rope: torch.Tensor, scale: Scale) -> Numbers:
    dtype = fields.latent.dtype
    latent, rope = (quantise(part, scale) if dtype == FP8 else part.to(dtype) for part in (latent, rope))
    return latent, latent[:, :0], rope, latent[:, :0]


def _decode_uniform(_: Fields, numbers: Numbers, scale: Scale) -> tuple[torch.Tensor, torch.Tensor]:
    latent, rope = numbers[0], numbers[2]
    factor = _on(latent.device, scale if latent.dtype == FP8 else 1.0)
    return latent.float() * factor, rope.float() * factor


def _scaled(
    values: torch.dtype,
    scales: torch.dtype,
    group: int,
    scaling: Scaling,
    *,
    rope: torch.dtype | None = None,
    rope_dims: tuple[int, ...] = (0,),
    tail: int = 0,
    blocks: Blocks = Format.blocks,
    page_multiple: int = 1,
) -> Format:
    """A latent of 512 `values`, with a scale for each `group` of them. Its last `tail` columns stay bfloat16.

    The rope part has no scale, and takes the room of the widest of `rope_dims`.
    """

    def fields(latent_dim: int, rope_dim: int, _: torch.dtype) -> Fields:
        return Fields(
            Field(latent_dim, (latent_dim - tail) // (2 if values == FP4 else 1), values),
            Field(latent_dim // group, latent_dim // group, scales),
            Field(rope_dim, max(rope_dims), rope or FP8),
            Field(tail, tail, torch.bfloat16 if tail else FP8),
        )

    requires = {"dtype": (FP8,), "latent_dim": (512,), "rope_dim": rope_dims, "layout": ("plain",)}
    encode, decode = partial(_encode_scaled, scaling), partial(_decode_scaled, scaling)
    return Format(fields, encode, decode, requires, scaling, blocks, page_multiple, query_dtype=torch.bfloat16)


def _encode_scaled(scaling: Scaling, fields: Fields, latent: torch.Tensor, rope: torch.Tensor, _: Scale) -> Numbers:
    groups, scaled = latent.float().unflatten(1, (fields.scales.width, -1)), fields.latent.width - fields.tail.width
    values, scales = (_fp4_groups if fields.latent.dtype == FP4 else _fp8_groups)(groups, scaling)
    scales[:, scaled // groups.shape[2] :] = 0  # The tail's.
    scales = scales.unflatten(1, (-1, scaling.turns)).mT.flatten(1)
    rope = torch.nn.functional.pad(rope.float(), (0, fields.rope.elements - fields.rope.width))
    if fields.rope.dtype == FP8:
        rope = quantise(rope.where(rope.isfinite(), torch.nan), 1.0)
    parts = values[:, : fields.latent.elements], scales, rope, latent[:, scaled:]
    values, scales, rope, tail = (part.to(field.dtype) for part, field in zip(parts, fields, strict=True))
    return values, scales, rope, tail


def power_of_two_scales(groups: torch.Tensor, least_exponent: int) -> torch.Tensor:
    """For each group along the last axis, the least power of two from 2^least_exponent that brings it within 448."""
    powers = groups.new_tensor([2.0**exponent for exponent in range(least_exponent, 121)])
    return powers[torch.searchsorted(powers * FP8_MAX, groups.nan_to_num().abs().amax(-1).contiguous())]


def _fp8_groups(groups: torch.Tensor, scaling: Scaling) -> tuple[torch.Tensor, torch.Tensor]:
    """An infinity gets the scale 2^120, and so is read as one. A NaN stays one, and has no say in the scale."""
    scales = power_of_two_scales(groups, scaling.least_exponent)
    return quantise(groups / scales[..., None], 1.0).flatten(1), scales


def _fp4_groups(groups: torch.Tensor, scaling: Scaling) -> tuple[torch.Tensor, torch.Tensor]:
    """Only the scale can say that a group held a NaN or an infinity. It is then NaN, and the values are 0."""
    largest = groups.abs().amax(2, keepdim=True)
    scales = quantise((largest * (1 / FP4_SIZES[-1])).clamp(min=2.0**scaling.least_exponent), 1.0).float()
    values = groups * scales.reciprocal() if scaling.by_inverse else groups / scales
    finite = largest.isfinite()
    return to_fp4(values.where(finite, 0).flatten(1)), scales.where(finite, torch.nan).flatten(1)


def _decode_scaled(scaling: Scaling, fields: Fields, numbers: Numbers, _: Scale) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales, rope, tail = map(to_float, numbers)
    scales = scales.unflatten(1, (scaling.turns, -1)).mT.flatten(1)
    scales = scales.repeat_interleave(fields.latent.width // fields.scales.width, 1)
    return torch.cat([values * scales[:, : values.shape[1]], tail], 1), rope[:, : fields.rope.width]


FORMATS = {
    # Every number has the spec's dtype. An FP8 cache has one scale for all of them.
    "uniform": Format(_uniform_fields, _encode_uniform, _decode_uniform, requires={}),
    # DeepSeek-V3.2's 656 bytes. GLM-5.3-Flash has no rope part, and keeps zeros in its place.
    "fp8_ds_mla": _scaled(FP8, torch.float32, 128, Scaling(-13), rope=torch.bfloat16, rope_dims=(0, 64)),
    # 352 bytes, for DeepSeek-V3.2 and GLM-5.
    "nvfp4_ds_mla": _scaled(
        FP4,
        FP8,
        16,
        Scaling(-9, turns=4, by_inverse=True),
        rope=FP8,
        rope_dims=(64,),
        blocks=(("latent", "rope", "scales", "tail"),),
    ),
    # DeepSeek-V4's 584 bytes. Its rotated columns are part of the value, so they are the latent's tail.
    "fp8_ds_mla_v4": _scaled(
        FP8, EXPONENT, 64, Scaling(-22), tail=64, blocks=(("latent", "tail", "rope"), ("scales",)), page_multiple=576
    ),
    # DeepSeek-V4.1's 528 bytes, and the 288 of its compressed cache.
    "fp8_ds_mla_v41": _scaled(FP8, EXPONENT, 32, Scaling(-22)),
    "nvfp4_ds_mla_v41": _scaled(FP4, FP8, 16, Scaling(-9)),
}
