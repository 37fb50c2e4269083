"""`probs @ values` for half of a 16-bit tile. The values go to the tensor cores straight from shared memory."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from mla_core.kernels.decode.hopper.shared import HALF, WHOLE_ROWS, Half, Probabilities
from mla_core.kernels.sm90 import ring
from mla_core.kernels.sm90.compat import sync_partition
from mla_core.kernels.sm90.registers import decay_rows
from mla_core.kernels.sm90.ring import Turn

# ptxas refuses a wgmma of 256 columns in a kernel that starts with 128 registers a thread.
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


@gluon.jit
def zeros(ROWS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, HALF], gl.float32, SUMS)


@gluon.jit
def add_tile(sums: gl.tensor, half: Half, probs: Probabilities, turn: Turn, LEAN: gl.constexpr) -> gl.tensor:
    """With `LEAN` the probabilities stay in shared memory, which leaves 16 registers to a loader that needs them."""
    ring.wait_ready(probs.scored, turn)
    matrix = probs.matrices.index(turn.stage)
    if not LEAN:
        matrix = matrix.load(gl.DotOperandLayout(0, SUMS, 2))
    sums = decay_rows(sums, probs.decays.index(turn.stage).load(gl.SliceLayout(1, SUMS)))
    return warpgroup_mma_wait(0, deps=[warpgroup_mma(matrix, half.latents.index(turn.stage), sums, is_async=True)])


@gluon.jit
def output(sums: gl.tensor, norms: gl.shared_memory_descriptor, staging: gl.shared_memory_descriptor) -> gl.tuple:
    """One strip of `[rows, columns]`."""
    norm = norms.load(gl.SliceLayout(1, SUMS))[:, None]
    sync_partition()
    staging.store((sums * norm).to(staging.dtype))
    sync_partition()
    return (staging.load(WHOLE_ROWS),)
