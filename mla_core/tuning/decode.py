"""The configs of a step's plan, its attention kernel and its merge."""

import functools
import math
from typing import NamedTuple

import torch

from mla_core.checks import FP8
from mla_core.devices import Device, Family
from mla_core.kernels.hopper.decode.shared import HopperConfig
from mla_core.kernels.portable.combine import CombineConfig
from mla_core.kernels.portable.decode import PortableConfig
from mla_core.kernels.portable.plan import PlanConfig
from mla_core.spec import CacheSpec

BLOCK_ROWS = (16, 32, 64)
TERMS = {FP8: 1, torch.bfloat16: 2, torch.float16: 3}


class DecodeConfig(NamedTuple):
    attend: HopperConfig | PortableConfig
    combine: CombineConfig
    rows: int  # The most that a piece has.
    partial_dtype: torch.dtype  # Also that of the weights and the values in their product.


def hopper_obstacle(spec: CacheSpec, query_dtype: torch.dtype) -> str | None:
    """Why the Hopper kernel cannot take this shape, if it cannot."""
    if (spec.latent_dim, spec.rope_dim) != (512, 64):
        return f"the Hopper kernel takes 512 + 64, not {spec.latent_dim} + {spec.rope_dim}"
    if query_dtype == FP8 and not spec.is_fp8:
        return "the Hopper kernel takes an FP8 query only over an FP8 cache"
    return None


@functools.cache
def plan_config(spec: CacheSpec, heads: int, device: Device, family: Family) -> PlanConfig:
    if family == "hopper" and not hopper_obstacle(spec, spec.dtype):
        return PlanConfig(device.processors, block_rows=64, start_cost=2)
    block_rows = max(
        rows for rows in BLOCK_ROWS if rows == 16 or _portable_bytes(spec, rows, 32) <= device.shared_bytes
    )
    # Few rows leave an SM mostly waiting for memory, which a second program fills.
    resident = 2 if heads <= 32 and 2 * _portable_bytes(spec, 32, 64) <= device.shared_bytes else 1
    return PlanConfig(resident * device.processors, block_rows, start_cost=2)


@functools.cache
def decode_config(
    spec: CacheSpec, request_rows: int, query_dtype: torch.dtype, plan: PlanConfig, device: Device, family: Family
) -> DecodeConfig:
    """`request_rows` is heads x the longest query."""
    rows = min(size for size in BLOCK_ROWS if size >= min(request_rows, plan.block_rows))
    combine = CombineConfig(programs=rows // 16, volume=16384, levels=(plan.workers - 1).bit_length(), warps=8)
    if family == "hopper" and not hopper_obstacle(spec, query_dtype):
        return DecodeConfig(
            _hopper(spec, rows, query_dtype), combine, rows, torch.float16 if spec.is_fp8 else spec.dtype
        )
    dtype = next((dtype for dtype in (query_dtype, spec.dtype) if dtype != FP8), torch.float16)
    return DecodeConfig(_portable(spec, rows, device), combine, rows, dtype)


def _hopper(spec: CacheSpec, rows: int, query_dtype: torch.dtype) -> HopperConfig:
    box = math.gcd(spec.page_size, 64)
    if box < 16 or spec.layout == "shuffled":
        box = 0
    if not spec.is_fp8:
        return HopperConfig(False, 64, stages=2, terms=1, box=box, slack=0, value_registers=184, loader_registers=40)
    terms = TERMS[query_dtype]
    return HopperConfig(
        True,
        rows,
        stages=5 - terms,
        terms=terms,
        box=box,
        slack=6,
        value_registers=192 if rows == 64 else 136,
        loader_registers=24 if rows == 64 else 40,
        chains=2,
    )


def _portable(spec: CacheSpec, rows: int, device: Device) -> PortableConfig:
    keys = max(keys for keys in (16, 32, 64) if keys == 16 or _portable_bytes(spec, rows, keys) <= device.shared_bytes)
    return PortableConfig(rows, keys, warps=8 if rows == 64 else 4, stages=2)


def _portable_bytes(spec: CacheSpec, rows: int, keys: int) -> int:
    """Shared memory for the query, the keys and the weights, all 16-bit."""
    copies = 2 if rows == 64 else 1
    return 2 * ((rows + copies * keys) * spec.width + rows * keys)


@functools.cache
def query_dtypes(spec: CacheSpec, device: Device) -> tuple[torch.dtype, ...]:
    """A 16-bit cache takes no query of the other 16-bit type: one of the two would have to be rounded."""
    dtypes = (torch.bfloat16, torch.float16) if spec.is_fp8 else (spec.dtype,)
    return tuple(dict.fromkeys((*dtypes, FP8, *[torch.float32] * (device.arch == "cpu"))))
