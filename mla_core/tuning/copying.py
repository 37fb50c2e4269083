"""Tiles for the kernels that only move rows or indices.

None depends on the number of tokens by itself, so none of them compiles again for another batch.
"""

from typing import NamedTuple

import triton

from mla_core.formats.spec import CacheSpec

# For each program of `find_pages`, `find_slots` and `pack_rows`.
TABLE_PAGES, RUN_SLOTS, MASK_TOKENS = 512, 1024, 16


class StoreConfig(NamedTuple):
    keys: int  # Per program, as are the query rows.
    rows: int
    warps: int


class GatherConfig(NamedTuple):
    keys: int
    warps: int


class MergePairConfig(NamedTuple):
    rows: int
    columns: int
    warps: int


def store(spec: CacheSpec, in_place: bool) -> StoreConfig:
    """One or two 16-byte loads a thread: more make a small batch wait, and fewer leave a large one short of bandwidth.

    A row rotated in place is only a rope part. At one load a thread, each pair meets its angle with no shuffle.
    """
    widest = max(spec.latent_dim, spec.rope_dim)
    return StoreConfig(keys=1024 // widest, rows=1024 // spec.rope_dim if in_place else 2048 // widest, warps=4)


def store_beside_product(spec: CacheSpec, tile: int) -> StoreConfig:
    """Rows are rope parts here too. Fewer programs fit beside a larger `tile` of tokens, so each takes more."""
    times = tile // 16
    return StoreConfig(store(spec, False).keys * times, 1024 // max(spec.rope_dim, 16) * times, warps=4)


def gather(spec: CacheSpec) -> GatherConfig:
    return GatherConfig(keys=4096 // spec.latent_dim, warps=4)


def merge(width: int) -> MergePairConfig:
    columns = min(max(triton.next_power_of_2(width), 16), 1024)
    return MergePairConfig(rows=2048 // columns, columns=columns, warps=4)
