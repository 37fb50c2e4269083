"""What the loader and the attending warpgroups of a prefill have in common."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.prefill.schedule import QueryTile
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.ring import Turn

ROWS = gl.constexpr(128)
HALF = gl.constexpr(64)
STAGES = gl.constexpr(2)
ATTENDER_WARPS = gl.constexpr(4)  # A warpgroup, as wgmma needs.
LOADER_WARPS = gl.constexpr(1)
FIELDS = gl.constexpr(len(QueryTile._fields))


class HopperPrefillConfig(NamedTuple):
    keys: int  # For each step of the loop; divides `ROWS`.
    block_width: int  # Queries and keys are cut into blocks of this many columns.
    blocks: int
    own_blocks: int  # The blocks of `k`. The rest come from `k_rope`.
    attender_registers: int
    loader_registers: int

    @property
    def registers_at_entry(self) -> int:
        """The three warpgroups start with equal shares, which they then trade."""
        return (2 * self.attender_registers + self.loader_registers) // 3


class Channel(NamedTuple):
    """Two stages of blocks on their way from the loader. The queries' two stages are the two halves of a tile."""

    blocks: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Shared(NamedTuple):
    q: Channel
    k: Channel
    v: Channel
    tile_queue: gl.shared_memory_descriptor  # The `QueryTile` that goes with each half's queries.


@gluon.jit
def new_channel(
    dtype: gl.constexpr, BLOCKS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr
) -> Channel:
    return Channel(
        ring.tiles(dtype, STAGES * BLOCKS, HEIGHT, WIDTH), ring.barriers(STAGES), ring.barriers(STAGES, READERS)
    )


@gluon.jit
def block_of(channel: Channel, turn: Turn, index: gl.constexpr) -> gl.shared_memory_descriptor:
    return channel.blocks.index(turn.stage * (channel.blocks.shape[0] // STAGES) + index)
