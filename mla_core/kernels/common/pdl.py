"""Programmatic dependent launch: a kernel starts while the one before it drains. No-ops below SM90."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from mla_core.kernels.common.numerics import INTERPRETED


@triton.jit
def await_previous_kernel() -> None:
    """Under `launch_pdl`, this comes before any write, and any read of what an earlier kernel may write."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_next_kernel() -> None:
    """Lets the next kernel run up to its own `await_previous_kernel`."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def publish() -> None:
    """Comes before a kernel admits anybody, so that later ones may read what it has written before they wait."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
