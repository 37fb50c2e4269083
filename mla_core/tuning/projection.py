"""Tiles for the products with W_UK and W_UV.

Those of `absorbing` and `projecting` vary with the batch only on Hopper, where all of them give a row the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton

from mla_core.kernels.common.projection import ProjectionConfig
from mla_core.runtime.devices import Device

MAX_WIDTH = 512  # Of a head's nope part, or its value.
FEW_TOKENS = 16  # Up to here, a launch only waits for the matrices.
MERGED_TOKENS = 4  # With 8, one long request among short ones would leave its partials to a single lane.
BATCHES = (1, 2, 4, 8, 16, 32, 64, 129)  # Of tokens. Between them, they meet every config.


class Tiling(NamedTuple):
    config: ProjectionConfig
    run: int  # The tokens of a program.
    warps: int
    stages: int  # Triton's; or in a launch that merges, the partials that a lane has in flight.
    registers: int | None = None  # Left to itself, ptxas makes room for more programs, and so loads in several rounds.


def absorbing(tokens: int, matrices: Sequence[int], device: Device) -> Tiling:
    """A program holds a strip of W_UK, and takes a run of tokens past it. Four programs hide one another's waits."""
    heads, depth, width = matrices
    many = tokens > FEW_TOKENS and device.arch == "sm90"
    columns = _fit(min(128 if many or heads > 32 else 64, 16384 // _padded(depth)), width)
    tile = 64 if many else 16 if device.arch == "sm90" or not device.is_nvidia else 32
    runs = max(4 * device.processors // (heads * triton.cdiv(width, columns)), 1)
    config = ProjectionConfig(heads, depth, width, columns, tile)
    return Tiling(config, tile * triton.cdiv(tokens, tile * runs), warps=4, stages=1, registers=128 if many else 168)


def projecting(tokens: int, matrices: Sequence[int], device: Device) -> Tiling:
    """For latents that are merged already. A program takes one tile."""
    heads, depth, width = matrices

    def tiles(columns: int, tile: int, step: int, warps: int, stages: int, registers: int | None = None) -> Tiling:
        config = ProjectionConfig(heads, depth, width, _fit(columns, width), tile, min(step, depth))
        return Tiling(config, tile, warps, stages, registers)

    if device.arch != "sm90":
        return tiles(columns=64, tile=32, step=64, warps=4, stages=2)
    if tokens <= FEW_TOKENS:
        return tiles(columns=64, tile=16, step=0, warps=4, stages=1, registers=200)
    if tokens <= (128 if heads <= 32 else 64):
        return tiles(columns=64, tile=64, step=128, warps=4, stages=4)
    return tiles(columns=128, tile=128, step=64, warps=8, stages=3)


def merging(tokens: int, requests: int, matrices: Sequence[int], device: Device, wide_strips: bool) -> Tiling | None:
    """For a launch that also merges; or None if it would take more than one wave, where two launches are faster.

    A program takes more tokens, up to `MERGED_TOKENS`, until half of the SMs are free for the next kernel. But not more
    than there are requests: the tokens of few requests have many partials each. `wide_strips` says that the kernel
    has the registers for 128 columns.
    """
    heads, depth, width = matrices
    room = 64 if device.arch == "cpu" else device.processors
    crowded = heads * triton.cdiv(width, 64) > room
    columns = _fit(128 if wide_strips and crowded else 64 if device.is_nvidia else 32, width)
    strips, tile = heads * triton.cdiv(width, columns), 1
    while tile < min(requests, MERGED_TOKENS) and 2 * strips * triton.cdiv(tokens, tile) > room:
        tile *= 2
    if strips * triton.cdiv(tokens, tile) > room or tokens > 2 * FEW_TOKENS:
        return None
    loads = (3 if tile == 1 else 5) if columns == 128 else 9
    return Tiling(ProjectionConfig(heads, depth, width, columns, tile), tile, warps=8, stages=loads, registers=255)


def most_tokens(heads: int, device: Device) -> int:
    """See `mla-core bench projections`, which has been run only on Hopper. The references lose nothing either way."""
    return min(4096 // heads, 128) if device.arch == "sm90" or device.uses_reference else 0


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


def _fit(columns: int, width: int) -> int:
    return min(columns, _padded(width))
