"""What the packed format adds to the FP8 kernel. Its latents stay bytes in shared memory, as any FP8 cache's do.

Each *group* of 128 columns has a scale for each key, which neither product can take inside. So the scorer sums
each group apart and scales the sum, and each group's values get weights of their own, with the scales folded in.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.common.keys import Keys
from mla_core.kernels.common.paging import Pool, address
from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper import sums_fp8
from mla_core.kernels.decode.hopper.shared import (
    GROUP,
    HALF,
    ROPE,
    ROWS,
    WHOLE_ROWS,
    Half,
    HopperConfig,
    QueryTiles,
    Tiles,
    Weights,
)
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import copy_async, reinterpret, sync_partition
from mla_core.kernels.sm90.ring import Turn

FEW_ROWS = gl.constexpr(16)  # For more, shared memory has no room to turn the scores round.
# In bfloat16's fields the bits of an FP8 value read 2^120 too small. The weights and the means make up half each.
BOOST = gl.constexpr(2.0**60)


@gluon.jit
def gather_half(pool: Pool, keys: Keys, paired: Keys, tiles: Tiles, turn: Turn, SIDE: gl.constexpr) -> None:
    """Latents and rope are addressed from the token's first byte, since the loader has no registers for more pointers.

    `paired` are the same keys with two threads to each, one for each of the half's scales.
    """
    half, start = tiles[SIDE], address(pool, pool.latent, keys.page, keys.token, 0)
    STAGES: gl.constexpr = half.latents.shape[0]
    _copy(half.latents.index(turn.stage), start, HALF * SIDE, keys.live)
    if SIDE == 1:
        ropes = reinterpret(tiles.ropes, half.latents.dtype, [STAGES, TILE, 2 * ROPE], half.latents.layout)
        _copy(ropes.index(turn.stage), start, 2 * pool.rope.start, keys.live)

    # Scales go one by one, which transposes them: a group's are read together.
    scales = address(pool, pool.scales, paired.page, paired.token, 0)
    _copy(ring.as_columns(half.scales).index(turn.stage), scales, 2 * SIDE, paired.live)


@gluon.jit
def multiply(
    q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr, config: HopperConfig
) -> gl.tensor:
    """As `scores.multiply`."""
    if config.rows == FEW_ROWS:
        # The rows that are not written hold junk, as they do in the query.
        turned = gl.allocate_shared_memory(gl.float32, [ROWS, TILE], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
        turned.slice(0, FEW_ROWS).store(_multiply_transposed(q, zero, tiles, turn).permute((1, 0)))
        sync_partition()  # Also because the weights will overwrite the rope tile, which every warp reads.
        scores = turned.load(SCORES)
    else:
        scores = _multiply_in_turn(q, zero, tiles, turn, SCORES)
        sync_partition()
    return scores


@gluon.jit
def _multiply_in_turn(q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn, SCORES: gl.constexpr) -> gl.tensor:
    scores = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    for side in gl.static_range(2):
        ring.wait_ready(tiles[side].filled, turn)
        fence_async_shared()
        for group in range(2 + zero):  # Unrolled, it would spill.
            large, small, keys = _operands(q[side], zero, tiles[side], turn, group)
            sums = warpgroup_mma(small, keys.permute((1, 0)), gl.zeros_like(scores), use_acc=False, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[warpgroup_mma(large, keys.permute((1, 0)), sums, is_async=True)])
            scores += sums * _scales(tiles[side], turn, group, gl.SliceLayout(0, SCORES))[None, :]
    scores = gl.convert_layout(scores, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16]), assert_trivial=True)
    scores = warpgroup_mma(q.rope.index(zero), tiles.ropes.index(turn.stage).permute((1, 0)), scores, is_async=True)
    return gl.convert_layout(warpgroup_mma_wait(0, deps=[scores]), SCORES, assert_trivial=True)


@gluon.jit
def _multiply_transposed(q: QueryTiles, zero: gl.tensor, tiles: Tiles, turn: Turn) -> gl.tensor:
    """`[keys, FEW_ROWS]`. No row is padding, so the sums are small enough to run all at once, and quick to scale."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, FEW_ROWS, 32])
    nothing = gl.zeros([TILE, FEW_ROWS], gl.float32, SUMS)
    ring.wait_ready(tiles.left.filled, turn)
    ring.wait_ready(tiles.right.filled, turn)
    fence_async_shared()
    sums: gl.tuple = ()
    for group in gl.static_range(4):
        large, small, keys = _operands(q[group // 2], zero, tiles[group // 2], turn, group % 2)
        started = warpgroup_mma(keys, _few(small), nothing, use_acc=False, is_async=True)
        sums = sums + (warpgroup_mma(keys, _few(large), started, is_async=True),)
    rope = gl.zeros([TILE, FEW_ROWS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, FEW_ROWS, 16]))
    rope = warpgroup_mma(tiles.ropes.index(turn.stage), _few(q.rope.index(zero)), rope, use_acc=False, is_async=True)
    scales: gl.tuple = ()
    for group in gl.static_range(4):
        scales = scales + (_scales(tiles[group // 2], turn, group % 2, gl.SliceLayout(1, SUMS))[:, None],)
    a, b, c, d, rope = warpgroup_mma_wait(0, deps=[sums[0], sums[1], sums[2], sums[3], rope])
    rope = gl.convert_layout(rope, SUMS, assert_trivial=True)
    return rope + a * scales[0] + b * scales[1] + c * scales[2] + d * scales[3]


@gluon.jit
def add_tile(sums: gl.tuple, half: Half, weights: Weights, turn: Turn) -> gl.tuple:
    return sums_fp8.add_strips(sums, half, weights, turn, _to_bfloat16, _fold_scales)


@gluon.jit
def means(sums: gl.tuple, norms: gl.shared_memory_descriptor, staging: gl.shared_memory_descriptor) -> gl.tuple:
    a, b, c, d = sums
    return sums_fp8.means((a * BOOST, b * BOOST, c * BOOST, d * BOOST), norms, staging, gl.bfloat16)


@gluon.jit
def _to_bfloat16(pairs: gl.tensor) -> gl.tuple:
    """No instruction converts to it. So each byte is sign-extended, and moved under the exponent's top four bits."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $2, 0, 0xA280; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87F087F0;"
        " prmt.b32 $1, $2, 0, 0xB391; shl.b32 $1, $1, 4; and.b32 $1, $1, 0x87F087F0;",
        "=&r,=r,r", [pairs], (gl.bfloat16, gl.bfloat16), is_pure=True, pack=2,
    )  # fmt: skip


@gluon.jit
def _fold_scales(matrix: gl.shared_memory_descriptor, half: Half, turn: Turn) -> gl.tuple:
    """The weights for each of the half's groups. They are bfloat16, since a scale may be of any size."""
    weights = matrix.load(WHOLE_ROWS).to(gl.float32)
    for group in gl.static_range(2):
        factors = _scales(half, turn, group, gl.SliceLayout(0, WHOLE_ROWS)) * BOOST
        half.folded.index(group).store((weights * factors[None, :]).to(gl.bfloat16))
    fence_async_shared()
    sync_partition()
    return half.folded.index(0), half.folded.index(1)


@gluon.jit
def _copy(target: gl.shared_memory_descriptor, start: gl.tensor, FIRST: gl.constexpr, live: gl.tensor) -> None:
    column = gl.arange(0, target.shape[1], gl.SliceLayout(0, live.type.layout))[None, :]
    copy_async(target, (start + column + FIRST).to(gl.pointer_type(target.dtype)), live)


@gluon.jit
def _scales(half: Half, turn: Turn, group: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return half.scales.index(2 * turn.stage + group).load(LAYOUT)


@gluon.jit
def _operands(
    terms: gl.shared_memory_descriptor, zero: gl.tensor, half: Half, turn: Turn, group: gl.tensor
) -> gl.tuple:
    """One of the half's groups: the query's two terms, and the keys."""
    terms = reinterpret(terms, terms.dtype, [4, ROWS, GROUP], terms.layout)
    keys = reinterpret(half.latents.index(turn.stage), terms.dtype, [2, TILE, GROUP], terms.layout)
    return terms.index(zero + group), terms.index(zero + 2 + group), keys.index(group)


@gluon.jit
def _few(rows: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return rows.slice(0, FEW_ROWS).permute((1, 0))
