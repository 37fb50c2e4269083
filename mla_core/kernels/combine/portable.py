"""`splits.combine` for any GPU."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.combine.splits import VECTOR, CombineConfig, Indices, combine
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pieces import Batch


@triton.jit(do_not_specialize=Batch._fields)
def portable_combine(
    plan: tl.tensor,
    heads: tl.tensor,
    total_rows: tl.tensor,
    out: Output,
    scale: tl.tensor,
    config: CombineConfig,
    SHARING: tl.constexpr,
) -> None:
    combine(plan, heads, total_rows, out, scale, config, _indices, SHARING)


@triton.jit
def _indices(VECTORS: tl.constexpr, PIECES: tl.constexpr) -> Indices:
    vector, piece, column = tl.arange(0, VECTORS), tl.arange(0, PIECES), tl.arange(0, VECTOR)
    return Indices(vector[:, None], piece[None, :], column[None, None, :])
