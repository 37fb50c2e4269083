"""Which shapes the Hopper decode kernel takes, and its config for each."""

import math
from typing import Any

import torch

from mla_core.formats.spec import CacheSpec
from mla_core.kernels.decode.hopper.shared import HALF, HopperDecodeConfig
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.runtime.checks import FP8
from mla_core.runtime.devices import Device
from mla_core.tuning.decode import DecodeConfig, Shape, has_byte_scales, piece_rows, plan_config, with_combine

SLACK = 3.875  # In binades; see `softmax.update`. More would leave float16 less room below.
# What each partition can afford, by what the value warpgroups hold. The scorer gets the rest.
BUDGETS: dict[str, dict[str, Any]] = {
    "16-bit": {"value_registers": 192, "loader_registers": 40, "lanes": 8},
    "fp8": {"value_registers": 192, "loader_registers": 24, "lanes": 4},
    "fp8 gather": {"value_registers": 192, "loader_registers": 32, "lanes": 8},
    "odd pages": {"value_registers": 192, "loader_registers": 32, "lanes": 4},
    "narrow": {"value_registers": 144, "loader_registers": 88, "lanes": 8},
    "dequantised 64": {"value_registers": 160, "loader_registers": 112, "ahead": 5},
    "dequantised 32": {"value_registers": 112, "loader_registers": 88, "ahead": 9, "loaders": 2},
    "dequantised 16": {"value_registers": 72, "loader_registers": 128, "ahead": 9, "loaders": 2},
    "packed 32": {"value_registers": 160, "loader_registers": 72, "lanes": 8},
    "packed 16": {"value_registers": 136, "loader_registers": 72, "lanes": 8},
}


def obstacle(spec: CacheSpec, query_dtype: torch.dtype) -> str | None:
    """Why the Hopper kernel cannot take this shape, if it cannot."""
    if spec.format not in FORMATS:
        return f"the Hopper kernel does not read the {spec.format} format"
    if spec.latent_dim not in (256, 512) or spec.rope_dim not in (0, 64):
        return f"the Hopper kernel takes 256 or 512, + 64 or 0, not {spec.latent_dim} + {spec.rope_dim}"
    if spec.codec.query_dtype not in (None, query_dtype):
        return f"the Hopper kernel takes only a {spec.query_dtype} query over the {spec.format} format"
    if query_dtype == FP8 and not spec.is_fp8:
        return "the Hopper kernel takes an FP8 query only over an FP8 cache"
    return None


def joins(spec: CacheSpec, other: CacheSpec | None) -> bool:
    """The scorer sees only bfloat16: one such cache, or tokens that the loader turns into it with nothing left over."""
    if other is None:
        return has_byte_scales(spec) or spec.dtype == torch.bfloat16
    return has_byte_scales(spec) and has_byte_scales(other)


def plan(spec: CacheSpec, device: Device) -> PlanConfig:
    return plan_config(device.processors, 64, "fp8" if spec.is_fp8 else "16-bit")


def config(shape: Shape, plan: PlanConfig) -> DecodeConfig:
    attend = FORMATS[shape.spec.format](shape, *piece_rows(shape, plan))
    return with_combine(attend, torch.float16 if shape.spec.takes_scale else shape.query_dtype, shape, plan)


def _uniform(shape: Shape, rows: int, few_rows: int) -> HopperDecodeConfig:
    spec, fp8_query = shape.spec, shape.query_dtype == FP8
    halves, widen, box = spec.latent_dim // HALF.value, spec.is_fp8 and not fp8_query, _box(shape, rows)
    # A prompt's lists mostly hit L2, and then shared memory sets the pace.
    narrow = shape.sparse and rows < 64 and not spec.is_fp8
    if halves == 1:  # In each case about 72 KB are on their way at once.
        stages, in_flight = 4, 3 if spec.is_fp8 else 2
    elif spec.is_fp8:
        stages, in_flight = 3 if widen else 4, 2
    else:
        stages, in_flight = 2, 2 if narrow else 1
    return HopperDecodeConfig(
        fp8=spec.is_fp8,
        halves=halves,
        rope=spec.rope_dim > 0,
        rows=rows,
        few_rows=few_rows,
        widen=widen,
        box=box,
        stages=stages,
        in_flight=in_flight,
        slack=SLACK + 2 * fp8_query,  # There the value products set the pace, and a decay holds them up.
        narrow=narrow,
        **_uniform_budget(shape, rows, box),
    )


def _packed(shape: Shape, rows: int, few_rows: int) -> HopperDecodeConfig:
    if rows == 64:  # Widening the keys for each product then costs more than storing them widened.
        return _dequantised(shape, rows, few_rows)
    return HopperDecodeConfig(
        fp8=True,
        halves=2,
        rope=shape.spec.rope_dim > 0,
        rows=rows,
        few_rows=0,  # Its registers have no room for a second product.
        widen=True,
        box=0,
        stages=4 if rows == 16 else 3,
        in_flight=2,
        slack=0,  # The probabilities end as bfloat16. This keeps a row's largest exact, and few rows decay cheaply.
        packed=True,
        **BUDGETS[f"packed {rows}"],
    )


def _dequantised(shape: Shape, rows: int, few_rows: int) -> HopperDecodeConfig:
    mantissas, budget = shape.spec.fields.scales.dtype == torch.float32, BUDGETS[f"dequantised {rows}"]
    if _divides(shape, rows):
        budget = budget | {"ahead": 3}
    elif rows == 64 and not shape.sparse:  # Pages take a strip's registers, and a tree's mask or the mantissas more.
        budget = budget | {"ahead": 4, "loader_registers": 112 if mantissas else 104}
    return HopperDecodeConfig(
        fp8=False,
        halves=2,
        rope=shape.spec.rope_dim > 0,
        rows=rows,
        few_rows=0,
        widen=False,
        box=0,
        stages=2,
        in_flight=0,
        slack=SLACK if rows == 64 else 0,
        narrow=rows < 64,
        mantissas=mantissas,
        **budget,
    )


FORMATS = {"uniform": _uniform, "fp8_ds_mla": _packed} | dict.fromkeys(
    ("nvfp4_ds_mla", "fp8_ds_mla_v4", "fp8_ds_mla_v41", "nvfp4_ds_mla_v41"), _dequantised
)


def _box(shape: Shape, rows: int) -> int:
    """The keys of a TMA copy, or 0 to gather them."""
    spec = shape.spec
    # With 64 rows of 16-bit values, 36 small copies cost the products more than a gather does.
    box, least = math.gcd(spec.page_size, 64), 32 if rows == 64 and not spec.is_fp8 else 16
    return 0 if box < least or spec.layout == "shuffled" or shape.sparse else box


def _uniform_budget(shape: Shape, rows: int, box: int) -> dict[str, Any]:
    if rows < 64:
        return BUDGETS["narrow"]
    if not shape.spec.is_fp8:
        return BUDGETS["16-bit"]
    if box or shape.sparse:  # With 8 lanes, a list's loader would spill on Triton 3.9.
        return BUDGETS["fp8"]
    return BUDGETS["odd pages" if _divides(shape, rows) else "fp8 gather"]


def _divides(shape: Shape, rows: int) -> bool:
    """Whether a loader with no registers to spare must divide its keys' positions by the page size, and not shift."""
    return rows == 64 and not shape.sparse and shape.spec.page_size.bit_count() > 1
