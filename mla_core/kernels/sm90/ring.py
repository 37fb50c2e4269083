"""Rings of shared-memory buffers, and the barriers that pass them between partitions."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_core.kernels.sm90.compat import reinterpret, sync_partition


class Turn(NamedTuple):
    """A place in a ring: which stage, and the parity of the lap."""

    stage: gl.tensor
    phase: gl.tensor


@gluon.jit
def turn_of(step: gl.tensor, STAGES: gl.constexpr) -> Turn:
    step = step.to(gl.uint32)
    if STAGES & STAGES - 1:  # Hidden from LLVM, which would give each address in a stage a running counter of its own.
        step = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [step], gl.uint32, True, 1)
    return Turn((step % STAGES).to(gl.int32), (step // STAGES & 1).to(gl.int32))


@gluon.jit
def tiles(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """`COUNT` matrices in the swizzled layout that TMA writes and wgmma reads."""
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], dtype)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], layout)


@gluon.jit
def vectors(COUNT: gl.constexpr, LENGTH: gl.constexpr, dtype: gl.constexpr = gl.float32) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    """The partitions must use them. Triton lends out the memory of an unused barrier, but the SM still holds it in a
    cache, and writes it back over the borrower when the kernel is preempted.
    """
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(ring.index(index), ARRIVALS)
    return ring


@gluon.jit
def as_block(buffer: gl.shared_memory_descriptor, descriptor: gl.base_value) -> gl.shared_memory_descriptor:
    """A matrix as the target of a TMA descriptor whose block has extra dimensions of size 1."""
    return reinterpret(buffer, descriptor.dtype, descriptor.block_shape, descriptor.layout)


@gluon.jit
def as_columns(pairs: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Two `vectors` for each stage, as the columns of one matrix."""
    SHAPE: gl.constexpr = [pairs.shape[0] // 2, pairs.shape[1], 2]
    return reinterpret(pairs, pairs.dtype, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0, 1]))


@gluon.jit
def wait_ready(ring: gl.shared_memory_descriptor, turn: Turn) -> None:
    """Until this lap's contents have been signalled."""
    mbarrier.wait(ring.index(turn.stage), turn.phase)


@gluon.jit
def wait_free(ring: gl.shared_memory_descriptor, turn: Turn) -> None:
    """Until the last lap's readers have signalled; on the first lap, not at all."""
    mbarrier.wait(ring.index(turn.stage), turn.phase ^ 1)


@gluon.jit
def signal(ring: gl.shared_memory_descriptor, turn: Turn, pred: gl.tensor = True) -> None:
    """One arrival, once every warp of this partition has come this far."""
    sync_partition()
    mbarrier.arrive(ring.index(turn.stage), pred=pred)
