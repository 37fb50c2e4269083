"""The two warpgroups that sum the weighted values, each for one half of the latent.

A finished piece leaves through the half tile that its warpgroup has just used up, which turns the accumulator's
layout into whole rows.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels import operands, pieces
from mla_core.kernels.hopper import ring
from mla_core.kernels.hopper.compat import reinterpret, sync_partition
from mla_core.kernels.hopper.decode.query import split_query
from mla_core.kernels.hopper.decode.shared import HALF, ROWS, Half, HopperConfig, QueryTiles, Weights, key_layout
from mla_core.kernels.hopper.registers import decay_rows
from mla_core.kernels.hopper.ring import Turn
from mla_core.kernels.operands import Output, Query
from mla_core.kernels.pieces import TILE, Batch, Piece, Worker

PAIRS = gl.constexpr(64)  # Pairs of FP8 columns in the M side of one wgmma.
KEYS = gl.constexpr(32)  # Keys whose values are widened at a time; a whole tile would not fit the registers.


@gluon.jit
def sum_values(
    batch: Batch,
    worker: Worker,
    query: Query,
    out: Output,
    scale: gl.tensor,
    q: QueryTiles,
    half: Half,
    weights: Weights,
    config: HopperConfig,
    COLUMN: gl.constexpr,
) -> None:
    step = 0
    for record in range(worker.first, worker.last):
        piece = pieces.read_piece(batch, record)
        if config.terms > 1:
            split_query(batch, piece, query, q, COLUMN // HALF * config.rows // 2, config.rows // 2)
        if config.fp8:
            sums = _zeros_fp8(config.rows)
        else:
            sums = gl.zeros([ROWS, HALF], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
        last = step + piece.end - piece.begin - 1
        for current in range(step, last + 1):
            turn = ring.turn_of(current, config.stages)
            if config.fp8:
                sums = _add_tile_fp8(sums, half, weights, turn, config)
            else:
                sums = _add_tile(sums, half, weights, turn, config.stagger and COLUMN > 0 and current < last, config)
            if current < last:
                ring.signal(half.emptied, turn)

        turn, step = ring.turn_of(last, config.stages), last + 1
        staging, norms = half.latents.index(turn.stage), weights.norms.index(turn.stage)
        piece = pieces.read_piece(batch, record)  # Again, so that it holds no registers during the loop.
        if config.fp8:
            means = _means_fp8(sums, norms, staging)
        else:
            means = _means(sums, norms, staging)
        fence_async_shared()
        ring.signal(half.emptied, turn)
        _store(out, batch, piece, means, COLUMN, scale)


@gluon.jit
def _add_tile(
    sums: gl.tensor, half: Half, weights: Weights, turn: Turn, stagger: gl.tensor, config: HopperConfig
) -> gl.tensor:
    ring.wait_ready(weights.scored, turn)
    matrix = weights.matrices.index(turn.stage).load(gl.DotOperandLayout(0, sums.type.layout, 2))
    decay = weights.decays.index(turn.stage).load(gl.SliceLayout(1, sums.type.layout))
    sums = decay_rows(sums, decay)
    if stagger:
        ring.wait_ready(weights.multiplied, ring.next_turn(turn, config.stages))
    return warpgroup_mma_wait(0, deps=[warpgroup_mma(matrix, half.latents.index(turn.stage), sums, is_async=True)])


@gluon.jit
def _means(sums: gl.tensor, norms: gl.shared_memory_descriptor, staging: gl.shared_memory_descriptor) -> gl.tuple:
    norm = norms.load(gl.SliceLayout(1, sums.type.layout))
    staging = reinterpret(staging, staging.dtype, [ROWS, HALF], gl.NVMMASharedLayout(128, 16))
    sync_partition()
    staging.store((sums * norm[:, None]).to(staging.dtype))
    sync_partition()
    return (staging.load(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])),)


@gluon.jit
def _zeros_fp8(N: gl.constexpr) -> gl.tuple:
    """The sums are transposed, `[columns, rows]`: the even and the odd columns of two strips."""
    zeros = gl.zeros([PAIRS, N], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16]))
    return zeros, zeros, zeros, zeros


@gluon.jit
def _add_tile_fp8(sums: gl.tuple, half: Half, weights: Weights, turn: Turn, config: HopperConfig) -> gl.tuple:
    """The weights stay float16, so the values are widened, and only a wgmma's A side can come from registers."""
    N: gl.constexpr = sums[0].shape[1]
    LAYOUT: gl.constexpr = sums[0].type.layout
    pairs = reinterpret(
        half.latents.index(turn.stage), gl.float16, [2, TILE, PAIRS], key_layout(PAIRS, 16, config.shuffled)
    )
    values = weights.matrices.index(turn.stage).slice(0, N, 0)
    early, late = values.slice(0, KEYS, 1).permute((1, 0)), values.slice(KEYS, KEYS, 1).permute((1, 0))
    decays = weights.decays.index(turn.stage).slice(0, N)
    a, b, c, d = sums

    ring.wait_ready(half.filled, turn)
    first, second = _load_strip(pairs.index(0), LAYOUT)
    even, odd = _widen(first)
    ring.wait_ready(weights.scored, turn)
    if gl.min(decays.load(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))), 0) < 1:
        decay = decays.load(gl.SliceLayout(0, LAYOUT))[None, :]
        a, b, c, d = a * decay, b * decay, c * decay, d * decay
    # Each pair of products runs while the values of the next are widened.
    a, b = warpgroup_mma(even, early, a, is_async=True), warpgroup_mma(odd, early, b, is_async=True)
    even, odd = _widen(second)
    a, b = warpgroup_mma(even, late, a, is_async=True), warpgroup_mma(odd, late, b, is_async=True)
    first, second = _load_strip(pairs.index(1), LAYOUT)
    c, d = warpgroup_mma_wait(2, deps=[c, d])
    even, odd = _widen(first)
    c, d = warpgroup_mma(even, early, c, is_async=True), warpgroup_mma(odd, early, d, is_async=True)
    a, b = warpgroup_mma_wait(2, deps=[a, b])
    even, odd = _widen(second)
    c, d = warpgroup_mma(even, late, c, is_async=True), warpgroup_mma(odd, late, d, is_async=True)
    return warpgroup_mma_wait(0, deps=[a, b, c, d])


@gluon.jit
def _load_strip(pairs: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """`[pairs, keys]` for the early and the late keys. ldmatrix cannot transpose bytes, but pairs of them it can."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    early, late = pairs.permute((1, 0)).load(OPERAND).reshape([PAIRS, 2, KEYS]).permute((0, 2, 1)).split()
    return gl.convert_layout(early, OPERAND, assert_trivial=True), gl.convert_layout(late, OPERAND, assert_trivial=True)


@gluon.jit
def _widen(packed: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The even and the odd columns, as float16."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $2, 0, 0x3120; mov.b32 {even, odd}, t;"
        " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }",
        "=r,=r,r", [packed], (gl.float16, gl.float16), is_pure=True, pack=2,
    )  # fmt: skip


@gluon.jit
def _means_fp8(sums: gl.tuple, norms: gl.shared_memory_descriptor, staging: gl.shared_memory_descriptor) -> gl.tuple:
    """An FP8 half tile has room for one strip of float16 means at a time."""
    N: gl.constexpr = sums[0].shape[1]
    norm = norms.slice(0, N).load(gl.SliceLayout(0, sums[0].type.layout))[None, :]
    staging = reinterpret(staging, gl.float16, [ROWS, 2 * PAIRS], gl.NVMMASharedLayout(128, 16)).slice(0, N)
    means = ()
    for strip in gl.static_range(2):
        pairs = gl.join((sums[2 * strip] * norm).to(gl.float16), (sums[2 * strip + 1] * norm).to(gl.float16))
        sync_partition()
        staging.store(pairs.permute((1, 0, 2)).reshape([N, 2 * PAIRS]))
        sync_partition()
        means = means + (staging.load(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])),)
    return means


@gluon.jit
def _store(out: Output, batch: Batch, piece: Piece, strips: gl.tuple, COLUMN: gl.constexpr, scale: gl.tensor) -> None:
    LAYOUT: gl.constexpr = strips[0].type.layout
    WIDTH: gl.constexpr = strips[0].shape[1]
    row = gl.arange(0, strips[0].shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    for index in gl.static_range(len(strips)):
        operands.store_values(out, batch, piece, row, column + (COLUMN + index * WIDTH), strips[index], scale)
