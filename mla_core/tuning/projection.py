"""Tiles for the products with W_UK and W_UV. None depends on the number of tokens, so neither do a row's bits."""

import triton

from mla_core.kernels.common.projection import ProjectionConfig
from mla_core.runtime.devices import Device

MAX_WIDTH = 512  # Of a head's nope part, or its value.
WARPS = 4
STRIP_VALUES = 16384


def projection_config(heads: int, depth: int, width: int, device: Device) -> ProjectionConfig:
    """A small batch only waits for the matrices, so few heads take narrower strips, which spread over more SMs."""
    values = STRIP_VALUES // 2 if heads <= 32 else STRIP_VALUES
    columns = min(values // max(triton.next_power_of_2(depth), 16), max(triton.next_power_of_2(width), 16), 128)
    return ProjectionConfig(heads, depth, width, columns, tokens=32 if device.is_nvidia else 16, run=128)
