"""Ends the absorbed path: multiplies each head's attended latents by its W_UV."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import narrow
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.projection import Matrices, ProjectionConfig, load_strip, multiply
from mla_core.kernels.common.rows import Rows, row_start


@triton.jit(do_not_specialize=["tokens"])
def project_values(latents: Rows, w_uv: Matrices, out: Rows, tokens: tl.tensor, config: ProjectionConfig) -> None:
    """The matrix is loaded while attention ends. Whatever wrote it came before that, which has waited for it."""
    strip = load_strip(w_uv, tl.program_id(0), config)
    admit_next_kernel()
    await_previous_kernel()
    for first in range(strip.first_token, tl.minimum(strip.first_token + config.run, tokens), config.tokens):
        token = first + tl.arange(0, config.tokens)[:, None]
        values = narrow(multiply(latents, token, token < tokens, strip, config), out.base.dtype.element_ty)
        live = (token < tokens) & (strip.column < config.width)
        tl.store(row_start(out, token, strip.head) + strip.column, values, live)
