"""What the packed format `fp8_ds_mla` adds to the FP8 kernel at up to 32 rows. Its latents stay bytes.

Each *group* of 128 columns has a scale for each key, which neither product can take inside. So `scores_widened`
rescales between groups, and here each group's values get probabilities of their own, with the scales folded in.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from mla_core.kernels.common.keys import Keys
from mla_core.kernels.common.paging import Pool, address
from mla_core.kernels.common.pieces import TILE
from mla_core.kernels.decode.hopper import sums_fp8
from mla_core.kernels.decode.hopper.shared import (
    HALF,
    ROPE,
    WHOLE_ROWS,
    Half,
    Probabilities,
    Tiles,
    scales_of,
)
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import copy_async, reinterpret, sync_partition
from mla_core.kernels.sm90.ring import Turn

# In bfloat16's fields the bits of an FP8 value read 2^120 too small. The probabilities and the output make that up.
PROBS_BOOST, OUTPUT_BOOST = gl.constexpr(2.0**48), gl.constexpr(2.0**72)


@gluon.jit
def gather_half(pool: Pool, keys: Keys, paired: Keys, tiles: Tiles, turn: Turn, SIDE: gl.constexpr) -> None:
    """Latents and rope are addressed from the token's first byte, since the loader has no registers for more pointers.

    `paired` are the same keys with two threads to each, one for each of the half's scales.
    """
    half, start = tiles.halves[SIDE], address(pool, pool.latent, keys.page, keys.token, 0)
    STAGES: gl.constexpr = half.latents.shape[0]
    _copy(half.latents.index(turn.stage), start, HALF * SIDE, keys.live)
    if SIDE == 1 and pool.rope.width > 0:
        ropes = reinterpret(tiles.ropes, half.latents.dtype, [STAGES, TILE, 2 * ROPE], half.latents.layout)
        _copy(ropes.index(turn.stage), start, 2 * pool.rope.start, keys.live)

    # Scales go one by one, which transposes them: a group's are read together.
    scales = address(pool, pool.scales, paired.page, paired.token, 0)
    _copy(ring.as_columns(half.scales).index(turn.stage), scales, 2 * SIDE, paired.live)


@gluon.jit
def add_tile(sums: gl.tuple, half: Half, probs: Probabilities, turn: Turn) -> gl.tuple:
    return sums_fp8.add_strips(sums, half, probs, turn, _to_bfloat16, _fold_scales)


@gluon.jit
def output(sums: gl.tuple, norms: gl.shared_memory_descriptor, staging: gl.shared_memory_descriptor) -> gl.tuple:
    a, b, c, d = sums
    boosted = a * OUTPUT_BOOST, b * OUTPUT_BOOST, c * OUTPUT_BOOST, d * OUTPUT_BOOST
    return sums_fp8.output(boosted, norms, staging, gl.bfloat16)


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
    """The probabilities for each of the half's groups. They are bfloat16, since a scale may be of any size."""
    probs = matrix.load(WHOLE_ROWS).to(gl.float32)
    for group in gl.static_range(2):
        factors = scales_of(half, turn, group, gl.SliceLayout(0, WHOLE_ROWS)) * PROBS_BOOST
        half.folded.index(group).store((probs * factors[None, :]).to(gl.bfloat16))
    fence_async_shared()
    sync_partition()
    return half.folded.index(0), half.folded.index(1)


@gluon.jit
def _copy(target: gl.shared_memory_descriptor, start: gl.tensor, FIRST: gl.constexpr, live: gl.tensor) -> None:
    column = gl.arange(0, target.shape[1], gl.SliceLayout(0, live.type.layout))[None, :]
    copy_async(target, (start + column + FIRST).to(gl.pointer_type(target.dtype)), live)
