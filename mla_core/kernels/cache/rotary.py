"""Rotary position embedding, from a table of cosines and sines."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import in_range, nan_unless
from mla_core.kernels.common.rows import Rows, row_start


class Rotation(NamedTuple):
    """A `Rotary` as kernels take it."""

    cos_sin: Rows
    is_neox: tl.constexpr


class Positions(NamedTuple):
    """Each token's row of a `Rotation`'s table, and how many rows that has."""

    rows: tl.tensor | None
    limit: tl.tensor


@triton.jit
def rotate(
    x: tl.tensor, rotation: Rotation | None, positions: Positions, token: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Each row of `x` turned by its token's angles, in float32; NaN if the table has none for its position."""
    if rotation is not None:
        ROWS: tl.constexpr = x.shape[0]
        PAIRS: tl.constexpr = x.shape[1] // 2
        position = tl.load(positions.rows + token, live, 0)
        known = in_range(position, positions.limit)
        cosines = row_start(rotation.cos_sin, position, tl.zeros_like(token)) + tl.arange(0, PAIRS)[None, :]
        cos, sin = nan_unless(known, tl.load(cosines, known)), tl.load(cosines + PAIRS, known).to(tl.float32)

        if rotation.is_neox:
            pairs = x.reshape(ROWS, 2, PAIRS).permute(0, 2, 1)
        else:
            pairs = x.reshape(ROWS, PAIRS, 2)
        a, b = pairs.to(tl.float32).split()
        turned = tl.join(a * cos - b * sin, b * cos + a * sin)
        if rotation.is_neox:
            turned = turned.permute(0, 2, 1)
        x = turned.reshape(ROWS, 2 * PAIRS)
    return x
