"""`store_kernel` for a query that is not yet absorbed: a third kind of program multiplies it by W_UK.

Those come first, since they have the most to load. They never meet the rope parts, so no program waits for another.
"""

from __future__ import annotations

import triton
import triton.language as tl

from mla_core.kernels.cache.store import (
    NewKeys,
    Positions,
    Queries,
    Rotation,
    load_slots,
    put,
    rotate,
    store_keys,
    weigh,
)
from mla_core.kernels.common.numerics import nan_unless, scalar
from mla_core.kernels.common.paging import Pool
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.common.projection import Matrices, ProjectionConfig, load_strip, multiply
from mla_core.kernels.common.rows import row_start


@triton.jit(
    do_not_specialize=["tokens", "slot_count", "skip_slot", "capacity", "max_positions", "absorbers"],
    do_not_specialize_on_alignment=["slots", "positions", "q_factor"],
)
def absorb_kernel(
    pool: Pool,
    keys: NewKeys,
    queries: Queries,
    w_uk: Matrices,
    rotation: Rotation | None,
    slots: tl.tensor,
    positions: tl.tensor | None,
    q_factor: tl.tensor | None,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    skip_slot: tl.tensor,
    capacity: tl.tensor,
    max_positions: tl.tensor,
    absorbers: tl.tensor,
    config: ProjectionConfig,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    await_previous_kernel()  # Before W_UK too: the kernel in front is the caller's, and may have written it.
    admit_next_kernel()

    where, program, key_programs = Positions(positions, max_positions), tl.program_id(0), tl.cdiv(tokens, KEYS)
    if program < absorbers:
        strip = load_strip(w_uk, program, config)
        for first in range(strip.first_token, tl.minimum(strip.first_token + config.run, tokens), config.tokens):
            token = first + tl.arange(0, config.tokens)[:, None]
            latent = weigh(
                multiply(queries.latent, token, token < tokens, strip, config), q_factor, token, token < tokens
            )
            latent = nan_unless(load_slots(slots, token, slot_count, skip_slot) < capacity, latent)
            put(row_start(queries.out, token, strip.head) + strip.column, latent, scalar(queries.scale), token < tokens)
    elif program < absorbers + key_programs:
        key = (program - absorbers) * KEYS + tl.arange(0, KEYS)[:, None]
        slot = load_slots(slots, key, slot_count, skip_slot)
        store_keys(pool, keys, rotation, where, key, key < tokens, tl.where(slot < capacity, slot, -1), False)
    elif pool.rope.width > 0:
        row = (program - absorbers - key_programs) * ROWS + tl.arange(0, ROWS)[:, None]
        owner, head, column = row // config.heads, row % config.heads, tl.arange(0, pool.rope.width)[None, :]
        live = owner < tokens
        rope = rotate(tl.load(row_start(queries.rope, owner, head) + column, live), rotation, where, owner, live)
        rope = nan_unless(
            load_slots(slots, owner, slot_count, skip_slot) < capacity, weigh(rope, q_factor, owner, live)
        )
        put(row_start(queries.out, owner, head) + pool.latent.width + column, rope, scalar(queries.scale), live)
