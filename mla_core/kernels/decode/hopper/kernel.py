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
from mla_core.kernels.decode.hopper.shared import HopperDecodeConfig, allocate, registers_at_entry
from mla_core.kernels.decode.hopper.values import sum_values
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.lists import Lists, plan_lists
from mla_core.kernels.sm90.compat import sync_partition


@gluon.jit(do_not_specialize=Batch._fields + Lists._fields[:-1])
def hopper_decode(
    plan: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    heads: gl.tensor,
    total_rows: gl.tensor,
    tree: gl.tensor | None,
    capacity: gl.tensor,
    mode: Mode,
    lengths: gl.tensor | None,
    width: gl.tensor | None,
    extra_lengths: gl.tensor | None,
    extra_width: gl.tensor | None,
    extra_slots: gl.tensor | None,
    extra_stride: gl.tensor | None,
    extra_capacity: gl.tensor | None,
    sinks: gl.tensor | None,
    extra_pool: Pool | None,
    planning: PlanConfig | None,
    query: Query,
    pool: Pool,
    out: Output,
    config: HopperDecodeConfig,
    latent_descriptor: gl.base_value | None,
    rope_descriptor: gl.base_value | None,
) -> None:
    descriptors = Descriptors(latent_descriptor, rope_descriptor)
    if mode.sparse:
        lane = gl.arange(0, 256, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        plan_lists(plan, heads, total_rows, mode, Lists(lengths, width, extra_lengths, extra_width), planning, lane)
        sync_partition()
    # Assigned to a name, a tuple would lose its compile-time constants.
    _run(
        Batch(plan, page_table, table_stride, heads, total_rows, tree, capacity, mode),
        Batch(plan, extra_slots, extra_stride, heads, total_rows, None, extra_capacity, mode),
        query,
        sinks,
        pool,
        extra_pool,
        out,
        descriptors,
        config,
    )


@gluon.jit
def _run(
    batch: Batch,
    extra: Batch,
    query: Query,
    sinks: gl.tensor | None,
    pool: Pool,
    extra_pool: Pool | None,
    out: Output,
    descriptors: Descriptors,
    config: HopperDecodeConfig,
) -> None:
    q, tiles, probs = allocate(batch, gl.float8e4nv if config.fp8 else out.partials.dtype.element_ty, config)
    VALUES: gl.constexpr = config.value_registers
    ALL: gl.constexpr = (3 + config.loaders) * registers_at_entry(config.loaders)
    LEFT: gl.constexpr = 0
    RIGHT: gl.constexpr = 1
    gl.warp_specialize(
        [
            (load_tiles, (batch, pool, extra, extra_pool, descriptors, tiles, config)),
            (score_tiles, (batch, query, sinks, pool, out, q, tiles, probs, config)),
            (sum_values, (batch, query, out, pool.scale, q, tiles.halves[0], probs, config, LEFT)),
            (sum_values, (batch, query, out, pool.scale, q, tiles.halves[config.halves - 1], probs, config, RIGHT)),
        ],
        [4, 4, 4],
        [ALL - 2 * VALUES - config.loaders * config.loader_registers, VALUES, VALUES],
    )
    await_previous_kernel()  # Even with no piece: this kernel must not end before the last.
