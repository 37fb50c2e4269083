"""Brings a piece's query rows into shared memory, ready for the product with the keys."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from mla_core.kernels.common.operands import Query, query_addresses, score_scale
from mla_core.kernels.common.pdl import await_previous_kernel
from mla_core.kernels.common.pieces import Batch, Piece
from mla_core.kernels.decode.hopper.shared import HALF, ROPE, WHOLE_ROWS, HopperDecodeConfig, QueryTiles
from mla_core.kernels.sm90.compat import copy_async, sync_partition


@gluon.jit
def start_query(batch: Batch, piece: Piece, query: Query, target: QueryTiles, config: HopperDecodeConfig) -> None:
    """For a query of the cache's dtype. Rows past the piece's become zeros. `await_query` ends it."""
    CHUNK: gl.constexpr = 128 // target.halves[0].dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, CHUNK], [CHUNK // 2, 64 // CHUNK], [4, 1], [1, 0])
    POINTER: gl.constexpr = gl.pointer_type(target.halves[0].dtype)
    left, rope, live = _addresses(batch, piece, query, 0, target.halves[0].shape[1], LAYOUT)
    await_previous_kernel()
    for side in gl.static_range(config.halves):
        copy_async(target.halves[side].index(0), (left + HALF * side).to(POINTER), live)
    if config.rope:
        copy_async(target.rope.index(0), rope.to(POINTER), live)
    async_copy.commit_group()


@gluon.jit
def await_query() -> None:
    async_copy.wait_group(0)
    fence_async_shared()
    sync_partition()


@gluon.jit
def convert_query(
    batch: Batch,
    piece: Piece,
    query: Query,
    cache_scale: gl.tensor,
    target: QueryTiles,
    config: HopperDecodeConfig,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
) -> None:
    """Writes 16-bit rows as `scores_widened` takes them: in float16, each scaled to the top of its range.

    That is exact for every value down to 2^-28 of its row's largest, so an outlier costs the others nothing.
    The value warpgroups do this, half of the rows each: between pieces they have the registers to load them at once.
    """
    left, rope, live = _addresses(batch, piece, query, FIRST, COUNT, WHOLE_ROWS)
    await_previous_kernel()
    halves: gl.tuple = ()
    for side in gl.static_range(config.halves):
        halves = halves + (gl.load(left + HALF * side, live, 0.0),)
    if config.rope:
        rope = gl.load(rope, live, 0.0)
    largest = gl.max(gl.maximum(gl.abs(halves[0]), gl.abs(halves[config.halves - 1])), 1)
    if config.rope:
        largest = gl.maximum(largest, gl.max(gl.abs(rope), 1))
    # A power of two scales exactly. This one puts the largest value in [2^14, 2^15).
    exponent = gl.maximum(largest.to(gl.float32), 1e-30).to(gl.int32, bitcast=True) & 0x7F800000
    factor = exponent.to(gl.float32, bitcast=True) * (1 / 16384)
    target.scales.slice(FIRST, COUNT).store(factor * score_scale(query, cache_scale))
    inverse = (1 / factor)[:, None]
    for side in gl.static_range(config.halves):
        _store(target.halves[side], FIRST, halves[side].to(gl.float32) * inverse)
    if config.rope:
        _store(target.rope, FIRST, rope.to(gl.float32) * inverse)
    fence_async_shared()
    sync_partition()
    mbarrier.arrive(target.converted)


@gluon.jit
def _store(target: gl.shared_memory_descriptor, FIRST: gl.constexpr, scaled: gl.tensor) -> None:
    COUNT: gl.constexpr = scaled.shape[0]
    values = scaled.to(target.dtype)
    if target.shape[0] == 1:  # The keys' columns are not widened.
        target.index(0).slice(FIRST, COUNT).store(values)
    else:
        parts = values.reshape([COUNT, values.shape[1] // 4, 2, 2]).permute((0, 1, 3, 2)).split()
        for index in gl.static_range(2):
            target.index(index).slice(FIRST, COUNT).store(parts[index].reshape([COUNT, values.shape[1] // 2]))


@gluon.jit
def _addresses(
    batch: Batch, piece: Piece, query: Query, FIRST: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Of the left half and of the rope part, and which rows exist."""
    row = FIRST + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
    latent, rope = query_addresses(query, batch, piece.row + row)
    left = latent + gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))[None, :]
    return left, rope + gl.arange(0, ROPE, gl.SliceLayout(0, LAYOUT))[None, :], (row < piece.rows)[:, None]
