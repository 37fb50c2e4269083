"""Tiles and grids for the indexer. They were timed on Hopper, with its own PTX and with SM80's."""

from typing import NamedTuple

import triton

from mla_core.kernels.indexer.plan import ScoreConfig
from mla_core.kernels.indexer.select import MAX_PARTS, SelectConfig
from mla_core.runtime.devices import Device

QUANTISED_ROWS = 16  # For each program.
SEGMENT = MAX_TOP_K = 1 << 14
MAX_LISTS = 2048  # Of a wave. These bound the scratch.
MAX_ROUNDS, FULL = 8, 0.9  # See `score_grid`.


class Grid(NamedTuple):
    """A wave has up to `rows` tokens. A program has a `share` of them, and one of the `parts` of their keys."""

    rows: int
    share: int
    parts: int


def scoring(device: Device, heads: int) -> ScoreConfig:
    """It knows nothing of the batch, so a token gets the same bits in a decode as in a prefill."""
    group = min(max(triton.next_power_of_2(heads), 16), 64)
    usual = ScoreConfig(
        heads, group, tokens=1, keys=64, columns=group, strip=group, least_part=256, warps=4, stages=5,
        prompt_stages=5, registers=None, resident=4 * device.processors,
    )  # fmt: skip
    if device.arch in ("sm90", "cpu"):
        # Four tokens' weights and one product fill the registers of three programs, which hide each other's sums.
        tokens, resident = 4 if heads <= group else 1, 3 * device.processors
        return usual._replace(tokens=tokens, columns=128, strip=8, stages=7, registers=168, resident=resident)
    if device.is_nvidia and device.arch != "sm100":
        # With no more columns than this, each warp has keys of its own to widen. It reads all of the queries from
        # shared memory, and so two warps are better than four.
        shared_bytes = 256 * group + (19 << 10)  # The queries, and two tiles.
        resident = min(device.shared_bytes // shared_bytes, 6) * device.processors
        return usual._replace(columns=16, strip=8, warps=2, registers=255, resident=resident)
    return usual if device.is_nvidia else usual._replace(stages=2)


def selection(top_k: int) -> SelectConfig:
    chunk = 1024  # Two 16-byte loads a thread.
    return SelectConfig(top_k, chunk, triton.cdiv(top_k, chunk) * chunk, SEGMENT, warps=4)


def score_grid(device: Device, heads: int, tokens: int, max_query_len: int, max_length: int) -> Grid:
    """The fewest parts with which the programs nearly fill the GPU a whole number of times.

    A program takes microseconds to start, and a last round of a few takes almost as long as a full one.
    """
    config = scoring(device, heads)
    share = min(max(max_query_len, 1), config.tokens)
    shares = triton.cdiv(tokens, share)
    for rounds in range(1, MAX_ROUNDS + 1):
        parts = rounds * config.resident // shares
        if parts * shares >= FULL * rounds * config.resident:
            break
    return Grid(tokens, share, max(min(parts, triton.cdiv(max_length, config.least_part)), 1))


def select_grid(device: Device, heads: int, tokens: int, max_query_len: int, max_length: int) -> Grid:
    """Equal waves, with a list for each part of each token."""
    rows = triton.cdiv(tokens, triton.cdiv(tokens, MAX_LISTS))
    grid = score_grid(device, heads, rows, max_query_len, max_length)
    return grid._replace(parts=min(grid.parts, MAX_LISTS // rows, MAX_PARTS.value))
