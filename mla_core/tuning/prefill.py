"""Tiles for `prefill`, chunks for `extend`, and the costs by which an extend takes one path or the other."""

import functools
import math
from typing import NamedTuple

import triton

from mla_core.formats.spec import CacheSpec
from mla_core.kernels.prefill.hopper.shared import HopperPrefillConfig
from mla_core.kernels.prefill.portable import PortablePrefillConfig
from mla_core.runtime.devices import Device

CACHED_BYTES = 20 << 20  # Of keys and values. An H100's L2 is two halves of 25 MB, and each may hold a copy.
MAX_SPLITS = 16


class PrefillPlanConfig(NamedTuple):
    workers: int
    rows: int  # Of a tile.


def cached_keys(key_width: int, value_width: int) -> int:
    return CACHED_BYTES // (2 * (key_width + value_width))


@functools.cache
def hopper(key_width: int, own_width: int, value_width: int) -> HopperPrefillConfig | None:
    """None for head sizes that the Hopper kernel does not take."""
    block = math.gcd(key_width, own_width, 64)
    if block < 32 or key_width > 256 or value_width not in (64, 128, 256):
        return None
    keys = 128 if key_width <= 192 and value_width <= 128 else 64
    return HopperPrefillConfig(keys, block, key_width // block, own_width // block)


@functools.cache
def portable(device: Device, key_width: int, own_width: int, value_width: int) -> PortablePrefillConfig:
    """The largest tile whose queries, and two stages of keys and values, fit the shared memory."""
    padded = triton.next_power_of_2(value_width)
    stages = 2 if device.is_nvidia else 1

    def fits(rows: int, keys: int) -> bool:
        return 2 * (rows * key_width + stages * keys * (key_width + padded) + rows * keys) <= device.shared_bytes

    rows, keys = next(tile for tile in ((128, 64), (128, 32), (64, 32), (32, 32), (32, 16)) if fits(*tile))
    edges = [0]
    for end in (own_width, key_width):
        while edges[-1] < end:
            edges.append(edges[-1] + (1 << (end - edges[-1]).bit_length() - 1))
    warps = 8 if device.is_nvidia and rows * max(padded, 128) >= 128 * 128 else 4
    return PortablePrefillConfig(rows, keys, warps, stages, tuple(edges), own_width, value_width)


def chunk_tokens(heads: int) -> int:
    """At most 512 MB of DeepSeek's expanded keys and values. The GPU would outrun the host on a smaller chunk."""
    return max(min((1 << 20) // heads, 1 << 15) // 128, 1) * 128


def splits(device: Device, heads: int, query_lens: list[int], keys: int) -> int:
    """Into how many parts to cut `keys` keys, so that the queries' tiles keep every processor busy."""
    tiles = heads * sum(triton.cdiv(length, 128) for length in query_lens)

    def cost(parts: int) -> float:  # In keys: a tile starts for about 256, and a merge takes as long.
        return triton.cdiv(tiles * parts, device.processors) * (keys / parts + 256) + 256 * parts

    return min(range(1, MAX_SPLITS + 1), key=cost) if tiles < 4 * device.processors else 1


# Rates on an H100, per microsecond. `mla-core bench extend-paths` times both paths on each side of the break-even.
DECODE_FLOPS, PREFILL_FLOPS, PROJECTION_FLOPS, MEMORY_BYTES = 675e6, 680e6, 600e6, 2.5e6
EXTEND_START = 30.0


def absorbed_time(spec: CacheSpec, query_len: int, prefix_len: int, heads: int) -> float:
    """Of `decode`. Both paths project the new tokens at the same cost, which is left out."""
    pairs = query_len * (prefix_len + query_len / 2)
    attend = 2 * heads * pairs * (spec.width + spec.latent_dim) / DECODE_FLOPS
    return attend + 3 * 2 * query_len * heads * spec.latent_dim / MEMORY_BYTES  # Its wider rows, about three times.


def expanded_time(spec: CacheSpec, query_len: int, prefix_len: int, heads: int, head_width: int) -> float:
    """Of `extend`, where a latent expands to `head_width` columns of key and value for each head."""
    pairs = triton.cdiv(query_len, 128) * 128 * (prefix_len + query_len / 2)
    attend = 2 * heads * pairs * (head_width + spec.rope_dim) / PREFILL_FLOPS
    gather = prefix_len * (spec.stored_width * spec.dtype.itemsize + 2 * spec.width) / MEMORY_BYTES
    project = 2 * prefix_len * heads * head_width * spec.latent_dim / PROJECTION_FLOPS
    return attend + gather + project + EXTEND_START * (prefix_len > 0)
