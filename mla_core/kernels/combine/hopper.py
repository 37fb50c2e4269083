"""`splits.combine` with one layout for every tensor, which Triton by itself does not find."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.combine.splits import VECTOR, CombineConfig, Indices, combine
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pieces import Batch


@gluon.jit(do_not_specialize=Batch._fields)
def hopper_combine(
    plan: gl.tensor,
    heads: gl.tensor,
    total_rows: gl.tensor,
    out: Output,
    scale: gl.tensor,
    config: CombineConfig,
    SHARING: gl.constexpr,
) -> None:
    combine(plan, heads, total_rows, out, scale, config, _indices, SHARING)


@gluon.jit
def _indices(VECTORS: gl.constexpr, PIECES: gl.constexpr) -> Indices:
    """Threads spread over vectors first, so that as much as possible of a sum stays inside one."""
    LANES: gl.constexpr = min(VECTORS, 32)
    WARPS: gl.constexpr = min(VECTORS // LANES, gl.num_warps())
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, VECTOR], [LANES, 32 // LANES, 1], [WARPS, gl.num_warps() // WARPS, 1], [2, 0, 1]
    )
    vector = gl.arange(0, VECTORS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    piece = gl.arange(0, PIECES, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    column = gl.arange(0, VECTOR, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return Indices(vector[:, None], piece[None, :], column[None, :][:, None, :])
