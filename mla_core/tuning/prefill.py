"""Tiles for `prefill`, chunks for `extend`, and the costs by which an extend takes one path or the other."""

import functools
import math
import operator
from typing import Any, NamedTuple

import triton

from mla_core.formats.spec import CacheSpec
from mla_core.kernels.prefill.hopper.shared import HopperPrefillConfig
from mla_core.kernels.prefill.portable import PortablePrefillConfig
from mla_core.runtime.devices import Device

CACHED_BYTES = 20 << 20  # Of keys and values. An H100's L2 is two halves of 25 MB, and each may hold a copy.
MAX_SPLITS, MOST_PIECES = 16, 8  # The second is for each processor, and bounds the scratch.
TILE_ROWS = 128  # At most.
PLAN_WARPS = 8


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
    blocks, own_blocks = key_width // block, own_width // block
    return HopperPrefillConfig(keys, block, blocks, own_blocks, attender_registers=240, loader_registers=24)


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
    return max(min((1 << 20) // heads, 1 << 16) // 128, 1) * 128


def splits(device: Device, heads: int, query_lens: list[int], key_lens: list[int], causal: bool) -> int:
    """Into how many parts to cut each request's keys, so that the queries' tiles keep every processor busy."""
    tiles = [heads * triton.cdiv(length, TILE_ROWS) for length in query_lens]
    if not 0 < (count := sum(tiles)) <= MOST_PIECES * device.processors // 2:
        return 1
    seen = [max(keys - causal * queries / 2, keys / 2) for queries, keys in zip(query_lens, key_lens, strict=True)]
    mean, longest = sum(map(operator.mul, tiles, seen)) / count, max(key_lens)

    def cost(parts: int) -> float:  # In keys. A piece starts for about 256.
        attend = max(triton.cdiv(count * parts, device.processors) * (mean / parts + 256), longest / parts + 256)
        return attend + (parts > 1) * (256 + parts * (32 + count))

    return min(range(1, min(MOST_PIECES * device.processors // count, MAX_SPLITS) + 1), key=cost)


def most_split_rows(device: Device) -> int:
    """Of the partial results of a call whose keys are split."""
    return MOST_PIECES * device.processors * TILE_ROWS


# Rates on an H100, per microsecond. `mla-core bench extend-paths` times both paths on each side of the break-even.
DECODE_FLOPS, PREFILL_FLOPS, PROJECTION_FLOPS, MEMORY_BYTES = 675e6, 680e6, 600e6, 2.5e6
EXTEND_START, SECOND_PATH = 30.0, 30.0  # For any cached keys at all, and for taking both paths in one step.
WORTH_A_SYNC = 1 << 18  # Keys x heads. A model's layers expand so many in 3 ms or more, and a sync idles the GPU for 1.


class Costs(NamedTuple):
    """A request's microseconds in one layer, or those of an array of requests.

    Both paths project the new tokens at the same cost, which is left out.
    """

    spec: CacheSpec
    heads: int
    head_width: int  # The columns of key and value that a latent expands to.

    def absorbed(self, query_len: Any, prefix_len: Any) -> Any:
        spec, rows = self.spec, float(self.heads) * query_len
        attend = 2 * rows * (prefix_len + query_len / 2) * (spec.width + spec.latent_dim) / DECODE_FLOPS
        return attend + 3 * 2 * rows * spec.latent_dim / MEMORY_BYTES  # Its wider rows, about three times.

    def expanded(self, query_len: Any, prefix_len: Any, shared: Any = 0) -> Any:
        """Without the `expansion` of its prefix. Over `shared` keys of that, its queries fill another's tiles."""
        pairs = -(-query_len // TILE_ROWS) * TILE_ROWS * (prefix_len - shared + query_len / 2) + query_len * shared
        return 2 * self.heads * pairs * (self.head_width + self.spec.rope_dim) / PREFILL_FLOPS

    def expansion(self, keys: Any) -> Any:
        spec = self.spec
        gather = keys * (spec.stored_width * spec.dtype.itemsize + 2 * spec.width) / MEMORY_BYTES
        return gather + 2 * keys * (self.heads * self.head_width * spec.latent_dim / PROJECTION_FLOPS)
