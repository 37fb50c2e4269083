"""The plan of a batch-invariant sparse call: no list is split, so nothing about a token's sum depends on its batch."""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.common import pieces
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.pieces import Mode, Piece, Worker
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.requests import ALL, CHUNK, Requests, read


@triton.jit(do_not_specialize=[*Requests._fields, "width"])
def plan_whole(
    kv_lens: tl.tensor | None,
    size: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    mode: Mode,
    plan: tl.tensor,
    config: PlanConfig,
) -> None:
    """The blocks go round the workers, so those of one token run side by side, and share its keys in L2."""
    admit_next_kernel()
    await_previous_kernel()
    requests = Requests(kv_lens, None, size, heads, size, 1, width, ALL, 0, size, size)
    worker, per_token = tl.program_id(0), tl.cdiv(heads, config.block_rows)
    first = config.workers + worker * tl.cdiv(size * per_token, config.workers)
    count = tl.cdiv(size * per_token - worker, config.workers)
    for start in range(0, count, CHUNK):
        nth = start + tl.arange(0, CHUNK)
        block = nth * config.workers + worker
        token, skipped = block // per_token, block % per_token * config.block_rows
        row, rows, length, causal_offset, tiles, _ = read(requests, mode, token)
        rows = tl.minimum(rows - skipped, config.block_rows)
        piece = Piece(token, row + skipped, rows, 0, tiles, length, causal_offset, -1)
        pieces.write_piece(plan, first + nth, piece, nth < count)
    pieces.write_worker(plan, worker, Worker(first, first + count, 0, size * heads))
