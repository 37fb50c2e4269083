"""Tiles for the products with W_UK and W_UV."""

from collections.abc import Sequence
from typing import NamedTuple

import triton

from mla_core.kernels.combine.project import Lanes
from mla_core.kernels.common.projection import ProjectionConfig
from mla_core.runtime.devices import Device

MAX_WIDTH = 512  # Of a head's nope part, or its value.
LEAST_TOKENS = (1, 2, 17)  # For which `w_uv` takes each of its kernels.
WARPS = 4
STRIP_VALUES = 16384


class MergeConfig(NamedTuple):
    projection: ProjectionConfig
    lanes: Lanes
    warps: int


def projection_config(matrices: Sequence[int], device: Device) -> ProjectionConfig:
    """It does not depend on the number of tokens, so neither do a row's bits.

    A small batch only waits for the matrices, so few heads take narrower strips, which spread over more SMs.
    """
    heads, depth, width = matrices
    values = STRIP_VALUES // 2 if heads <= 32 else STRIP_VALUES
    columns = min(values // max(triton.next_power_of_2(depth), 16), max(triton.next_power_of_2(width), 16), 128)
    return ProjectionConfig(heads, depth, width, columns, tokens=32 if device.is_nvidia else 16, run=128)


def merge_config(tokens: int, matrices: Sequence[int], device: Device) -> MergeConfig | None:
    """None where a merge of its own is faster."""
    if tokens >= LEAST_TOKENS[-1]:
        return None
    heads, depth, width = matrices
    tile, lanes = (1, Lanes(8, 9)) if tokens == 1 else (4, Lanes(2, 12))
    columns = min(64, max(triton.next_power_of_2(width), 16))
    return MergeConfig(ProjectionConfig(heads, depth, width, columns, tile, tile), lanes, 16)


def most_tokens(heads: int, device: Device) -> int:
    """See `mla-core bench projections`, which has been run only on Hopper. A CPU takes its paths, to test them."""
    return 64 if device.arch in ("sm90", "cpu") else 0
