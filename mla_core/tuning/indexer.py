"""Tiles and grids for the indexer. They were chosen by arithmetic and from the machine code, and not timed."""

from typing import NamedTuple

import triton

from mla_core.kernels.indexer.plan import ScoreConfig
from mla_core.kernels.indexer.select import MAX_PARTS, SelectConfig
from mla_core.runtime.devices import Device

QUANTISED_ROWS, PLANNED_TOKENS = 16, 128  # For each program.
SEGMENT = MAX_TOP_K = 1 << 14
MAX_LISTS = 2048  # Of a wave. These bound the scratch.


class Grid(NamedTuple):
    """A wave has up to `rows` tokens, and a program for each of the `parts` of each one's keys."""

    rows: int
    parts: int


def scoring(device: Device, heads: int) -> ScoreConfig:
    """It knows nothing of the batch, so a token gets the same bits in a decode as in a prefill."""
    group = min(max(triton.next_power_of_2(heads), 16), 64)
    # Tokens share keys only where a product has one layout. For other instructions than Hopper's, Triton lays out
    # neighbouring products differently, which would sum a token's heads in an order that depends on its place.
    shares = device.arch in ("sm90", "cpu") and heads <= group
    tokens = min(128 // group, 4) if shares else 1
    # Three programs to an SM, but for four tokens, whose loop Triton 3.6 would spill.
    registers = (168 if tokens < 4 else 255) if device.arch == "sm90" else None
    stages = 5 if device.is_nvidia else 2  # A tile waits for its page's number, so each one in flight takes two.
    return ScoreConfig(heads, group, 64, tokens, least_part=512, warps=4, stages=stages, registers=registers)


def selection(top_k: int) -> SelectConfig:
    chunk = 1024  # Two 16-byte loads a thread.
    return SelectConfig(top_k, chunk, triton.cdiv(top_k, chunk) * chunk, SEGMENT, warps=4)


def grid(device: Device, config: ScoreConfig, tokens: int, max_length: int) -> Grid:
    """Equal waves of several programs for each processor: the fewer the tokens, the more parts each one's keys have."""
    lists = min(16 * device.processors, MAX_LISTS)
    rows = triton.cdiv(tokens, triton.cdiv(tokens, lists))
    return Grid(rows, max(min(lists // rows, triton.cdiv(max_length, config.least_part), MAX_PARTS.value), 1))
