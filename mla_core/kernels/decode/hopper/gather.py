"""Loads a tile with cp.async, through the address formula: so for any layout, page size and list of slots."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from mla_core.formats.layouts import Segment
from mla_core.kernels.common import masks
from mla_core.kernels.common.keys import Keys, find_keys
from mla_core.kernels.common.paging import Pool, address
from mla_core.kernels.common.pieces import TILE, Batch, Piece
from mla_core.kernels.decode.hopper import packed
from mla_core.kernels.decode.hopper.shared import HALF, HopperDecodeConfig, Tiles, await_turn
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import copy_async, sync_partition


@gluon.jit
def gather_tile(
    batch: Batch, piece: Piece, pool: Pool, start: gl.tensor, tiles: Tiles, step: gl.tensor, config: HopperDecodeConfig
) -> None:
    CHUNK: gl.constexpr = pool.latent.chunk
    ALONG_ROWS: gl.constexpr = gl.BlockedLayout([1, CHUNK], [32 // config.lanes, config.lanes], [4, 1], [1, 0])
    # A shuffled sector holds chunks of two keys. Copies of 16 bytes bypass L1, and would each fetch it from L2.
    ACROSS_KEYS: gl.constexpr = gl.BlockedLayout([1, CHUNK // 2], [16, 2], [4, 1], [1, 0])
    TWO_TO_A_KEY: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])  # For scales and validity.
    keys = _find(batch, piece, pool, start, ALONG_ROWS if pool.latent.chunk_stride == CHUNK else ACROSS_KEYS)
    paired = _find(batch, piece, pool, start, TWO_TO_A_KEY)
    turn = await_turn(tiles, step, config)
    for side in gl.static_range(config.halves):
        half = tiles.halves[side]
        ring.wait_free(half.emptied, turn)
        if config.packed:
            packed.gather_half(pool, keys, paired, tiles, turn, side)
        else:
            _gather(pool, pool.latent, keys, HALF * side, half.latents.index(turn.stage))
            if config.rope and side == config.halves - 1:
                _gather(pool, pool.rope, keys, 0, tiles.ropes.index(turn.stage))
        if batch.mode.sparse and side == config.halves - 1:
            ring.as_columns(tiles.validity).index(turn.stage).store(masks.validity(paired.live).broadcast_to(TILE, 2))
            sync_partition()
        if config.box == 0:
            async_copy.mbarrier_arrive(half.filled.index(turn.stage), increment_count=False)
    if config.box > 0:  # A request's last tile. It is waited for here, so that the scorer can take it for one of TMA's.
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        for side in gl.static_range(config.halves):
            ring.signal(tiles.halves[side].filled, turn)


@gluon.jit
def _find(batch: Batch, piece: Piece, pool: Pool, start: gl.tensor, LAYOUT: gl.constexpr) -> Keys:
    return find_keys(batch, piece, pool, start, gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))[:, None])


@gluon.jit
def _gather(pool: Pool, segment: Segment, keys: Keys, first: gl.constexpr, target: gl.shared_memory_descriptor) -> None:
    column = first + gl.arange(0, target.shape[1], gl.SliceLayout(0, keys.live.type.layout))[None, :]
    source = address(pool, segment, keys.page, keys.token, column)
    copy_async(target, source.to(gl.pointer_type(target.dtype)), keys.live)
