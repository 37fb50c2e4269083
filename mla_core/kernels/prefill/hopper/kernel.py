"""Expanded attention on Hopper.

Each SM runs one program, which draws tiles until none is left. One warp loads; two warpgroups attend, with 64 of
the tile's rows each. A warpgroup scores the next keys and weighs the last values in one go, then takes its softmax
while the other has the tensor cores. They fall into that rhythm by themselves; a barrier to enforce it only costs.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_core.kernels.common.rows import Rows
from mla_core.kernels.prefill.hopper.attender import attend
from mla_core.kernels.prefill.hopper.loader import load
from mla_core.kernels.prefill.hopper.shared import (
    ATTENDER_WARPS,
    FIELDS,
    HALF,
    LOADER_WARPS,
    HopperPrefillConfig,
    Shared,
    new_channel,
)
from mla_core.kernels.prefill.schedule import PrefillBatch


@gluon.jit(do_not_specialize=PrefillBatch._fields)
def hopper_prefill(
    q: gl.base_value,
    k: gl.base_value,
    k_rope: gl.base_value | None,
    v: gl.base_value,
    out: Rows,
    lse: gl.tensor,
    scale: gl.tensor,
    records: gl.tensor,
    runs: gl.tensor,
    heads: gl.tensor,
    splits: gl.tensor,
    causal: gl.tensor,
    cached_keys: gl.tensor,
    config: HopperPrefillConfig,
) -> None:
    """`q`, `k` and `k_rope` describe `[heads, tokens, width]`, and `v` `[first key, heads, keys from it, width]`."""
    batch = PrefillBatch(records, runs, heads, splits, causal, cached_keys)
    shared = Shared(
        new_channel(q.dtype, config.blocks, HALF, config.block_width, 1),
        new_channel(k.dtype, config.blocks, config.keys, config.block_width, 2),
        new_channel(v.dtype, 1, config.keys, v.block_shape[3], 2),
        gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    gl.warp_specialize(
        [
            (attend, (shared, batch, out, lse, scale, 0)),
            (attend, (shared, batch, out, lse, scale, 1)),
            (load, (shared, batch, q, k, k_rope, v, config)),
        ],
        [ATTENDER_WARPS, LOADER_WARPS],
        [config.attender_registers, config.loader_registers],
    )
