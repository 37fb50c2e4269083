"""One program for each worker of the plan, in four partitions that meet only at barriers:

    loader  --tiles-->  scorer  --probabilities-->  values (left half), values (right half)  --free stages-->  loader

The sums of 64 rows fill half of an SM's registers, which is why two warpgroups hold them and a third scores. A latent
of 256 is a single half, and leaves one of the two idle.

Registers are so short that nothing may be hoisted out of a partition's loop over pieces, hence `disable_licm`. The
loader is the default partition, because what LLVM still hoists to the entry stays alive through all the others.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import await_previous_kernel
from mla_core.kernels.common.pieces import Batch, Mode
from mla_core.kernels.decode.hopper.boxes import Descriptors
from mla_core.kernels.decode.hopper.loader import load_tiles
from mla_core.kernels.decode.hopper.scorer import score_tiles
from mla_core.kernels.decode.hopper.shared import HopperDecodeConfig, allocate
from mla_core.kernels.decode.hopper.values import sum_values


@gluon.jit(do_not_specialize=Batch._fields)
def hopper_decode(
    plan: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    heads: gl.tensor,
    total_rows: gl.tensor,
    tree: gl.tensor | None,
    capacity: gl.tensor,
    mode: Mode,
    query: Query,
    pool: Pool,
    out: Output,
    config: HopperDecodeConfig,
    latent_descriptor: gl.base_value | None,
    rope_descriptor: gl.base_value | None,
) -> None:
    descriptors = Descriptors(latent_descriptor, rope_descriptor)
    # Assigned to a name, a tuple would lose its compile-time constants.
    _run(
        Batch(plan, page_table, table_stride, heads, total_rows, tree, capacity, mode),
        query,
        pool,
        out,
        descriptors,
        config,
    )


@gluon.jit
def _run(
    batch: Batch, query: Query, pool: Pool, out: Output, descriptors: Descriptors, config: HopperDecodeConfig
) -> None:
    q, tiles, probs = allocate(batch, gl.float8e4nv if config.fp8 else pool.base.dtype.element_ty, config)
    VALUES: gl.constexpr = config.value_registers
    LEFT: gl.constexpr = 0
    RIGHT: gl.constexpr = 1
    gl.warp_specialize(
        [
            (load_tiles, (batch, pool, descriptors, tiles, config)),
            (score_tiles, (batch, query, pool, out, q, tiles, probs, config)),
            (sum_values, (batch, query, out, pool.scale, q, tiles.halves[0], probs, config, LEFT)),
            (sum_values, (batch, query, out, pool.scale, q, tiles.halves[config.halves - 1], probs, config, RIGHT)),
        ],
        [4, 4, 4],
        [512 - 2 * VALUES - config.loader_registers, VALUES, VALUES],
    )
    await_previous_kernel()  # Even with no piece: this kernel must not end before the last.
