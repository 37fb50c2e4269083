"""What the partitions of a decode program have in common."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.hopper import ring
from mla_core.kernels.pieces import TILE

ROWS = gl.constexpr(64)  # The M side of a wgmma.
HALF = gl.constexpr(256)  # Latent columns for each value warpgroup.
ROPE = gl.constexpr(64)


class HopperConfig(NamedTuple):
    fp8: bool
    rows: int  # The most that a piece can have. Only the FP8 value product gets cheaper with fewer.
    stages: int
    terms: int  # How many FP8 matrices add up to a 16-bit query over an FP8 cache; otherwise 1.
    box: int  # Tokens for each TMA copy; 0 to gather with cp.async.
    slack: int  # See `softmax.update`.
    value_registers: int
    loader_registers: int
    prefetch: int = 1
    stagger: int = 0
    chains: int = 1
    early: int = 1
    held: int = 1


class Half(NamedTuple):
    """A ring of half tiles. The halves travel apart, so that scoring starts on one while the other loads."""

    latents: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Tiles(NamedTuple):
    left: Half
    right: Half
    ropes: gl.shared_memory_descriptor  # They travel with the right half.


class Weights(NamedTuple):
    """What the scorer hands to the value warpgroups for each stage. It is free again when the tile is."""

    matrices: gl.shared_memory_descriptor
    decays: gl.shared_memory_descriptor
    norms: gl.shared_memory_descriptor
    scored: gl.shared_memory_descriptor
    multiplied: gl.shared_memory_descriptor


@gluon.jit
def allocate(dtype: gl.constexpr, config: HopperConfig) -> tuple[Tiles, Weights]:
    STAGES: gl.constexpr = config.stages
    ropes = ring.tiles(dtype, STAGES, TILE, ROPE)
    # A 16-bit cache leaves no room for the weights, but they are the size of the rope tile, which is dead by then.
    matrices = ring.tiles(gl.float16, STAGES, ROWS, TILE) if config.fp8 else ropes
    weights = Weights(
        matrices, ring.vectors(STAGES, ROWS), ring.vectors(STAGES, ROWS), ring.barriers(STAGES), ring.barriers(STAGES)
    )
    return Tiles(_half(dtype, config), _half(dtype, config), ropes), weights


@gluon.jit
def _half(dtype: gl.constexpr, config: HopperConfig) -> Half:
    FILLERS: gl.constexpr = 1 if config.box > 0 else 128  # Each thread of a gather arrives for its own copies.
    latents = ring.tiles(dtype, config.stages, TILE, HALF)
    return Half(latents, ring.barriers(config.stages, FILLERS), ring.barriers(config.stages))
