"""`probs @ values` for half of a 16-bit tile and up to 32 rows.

A wgmma pads its M side to 64, so the product is transposed: the sums are `[columns, rows]`.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.decode.hopper.shared import HALF, WHOLE_ROWS, Half, Probabilities
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import sync_partition
from mla_core.kernels.sm90.ring import Turn


@gluon.jit
def zeros(ROWS: gl.constexpr) -> gl.tensor:
    return gl.zeros([HALF, ROWS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16]))


@gluon.jit
def add_tile(sums: gl.tensor, half: Half, probs: Probabilities, turn: Turn) -> gl.tensor:
    ROWS: gl.constexpr = sums.shape[1]
    values, matrix = half.latents.index(turn.stage), probs.matrices.index(turn.stage).slice(0, ROWS)
    ring.wait_ready(probs.scored, turn)
    sums *= probs.decays.index(turn.stage).slice(0, ROWS).load(gl.SliceLayout(0, sums.type.layout))[None, :]
    sums = warpgroup_mma(values.permute((1, 0)), matrix.permute((1, 0)), sums, is_async=True)
    return warpgroup_mma_wait(0, deps=[sums])


@gluon.jit
def output(sums: gl.tensor, norms: gl.shared_memory_descriptor, staging: gl.shared_memory_descriptor) -> gl.tuple:
    """One strip of `[rows, columns]`."""
    ROWS: gl.constexpr = sums.shape[1]
    norm, staging = norms.slice(0, ROWS).load(gl.SliceLayout(0, sums.type.layout))[None, :], staging.slice(0, ROWS)
    sync_partition()
    staging.store((sums * norm).to(staging.dtype).permute((1, 0)))
    sync_partition()
    return (staging.load(WHOLE_ROWS),)
