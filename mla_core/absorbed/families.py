"""The kernel families of `decode` and `sparse_attention`. A new one is a class here, listed in `FAMILIES`."""

from collections.abc import Sequence
from typing import Any, Protocol

from mla_core.cache.kv_cache import KVCache
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.combine.hopper_project import hopper_project
from mla_core.kernels.combine.portable import portable_combine
from mla_core.kernels.combine.project import portable_project
from mla_core.kernels.common.operands import Output, Query
from mla_core.kernels.common.pieces import Batch
from mla_core.kernels.decode.hopper import launch as hopper
from mla_core.kernels.decode.portable import portable_decode
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.lists import Lists
from mla_core.runtime import devices
from mla_core.runtime.devices import Device
from mla_core.runtime.launch import constants, launch
from mla_core.tuning import hopper_decode as hopper_tuning
from mla_core.tuning import portable_decode as portable_tuning
from mla_core.tuning.decode import DecodeConfig, Shape, query_dtypes
from mla_core.tuning.projection import Tiling, merging


class Family(Protocol):
    """Kernels that attend to the pieces of a plan and merge their partials. They must follow any family's plan."""

    name: str  # As `Choice.family` gives it.
    arch: str | None  # Of the GPUs that it is written for; None for any.
    projecting_merge: Any  # The kernel that takes the place of `combine` in a small step, and multiplies by W_UV too.

    def obstacle(self, shape: Shape) -> str | None:
        """Why it cannot take this shape, if it cannot."""

    def joins(self, spec: CacheSpec, other: CacheSpec | None) -> bool:
        """Whether its attention kernel takes a sparse call's sinks, and its lists in an `other` cache if it has any."""

    def plan_config(self, spec: CacheSpec, gpu: Device) -> PlanConfig:
        """How many workers share a step, and how large their pieces are."""

    def config(self, shape: Shape, plan: PlanConfig, gpu: Device) -> DecodeConfig:
        """The kernels' tiles for a shape that has no obstacle."""

    def describe(self, config: DecodeConfig) -> str:
        """The config in words, for a start-up log."""

    def attend(
        self, batch: Batch, lists: Lists, query: Query, cache: KVCache, out: Output, config: DecodeConfig
    ) -> None:
        """Launches a program for each worker. For `lists`, each first writes its part of `batch.plan`."""

    def combine(self, batch: Batch, cache: KVCache, out: Output, config: DecodeConfig) -> None:
        """Launches the merge of a balanced plan's partials."""

    def merge_tiling(self, tokens: int, requests: int, matrices: Sequence[int], gpu: Device) -> Tiling | None:
        """For `projecting_merge` and a W_UV of that shape; or None where a merge and then a product are faster."""


class Hopper(Family):
    """Gluon kernels that are built on SM90's wgmma and TMA."""

    name, arch, projecting_merge = "hopper", "sm90", hopper_project

    def obstacle(self, shape: Shape) -> str | None:
        return hopper_tuning.obstacle(shape.spec, shape.query_dtype) or (None if shape.regular else hopper.NEEDS)

    def joins(self, spec: CacheSpec, other: CacheSpec | None) -> bool:
        return hopper_tuning.joins(spec, other)

    def plan_config(self, spec: CacheSpec, gpu: Device) -> PlanConfig:
        return hopper_tuning.plan(spec, gpu)

    def config(self, shape: Shape, plan: PlanConfig, gpu: Device) -> DecodeConfig:
        return hopper_tuning.config(shape, plan)

    def describe(self, config: DecodeConfig) -> str:
        attend = config.attend
        gather = "keys dequantised to bfloat16" if attend.ahead else "cp.async gather"
        loader = f"TMA in boxes of {attend.box} tokens" if attend.box else gather
        widen = ", keys widened to float16" if attend.widen else ""
        return f"{_rows(attend)}, {attend.stages} stages, {loader}{widen}"

    def attend(
        self, batch: Batch, lists: Lists, query: Query, cache: KVCache, out: Output, config: DecodeConfig
    ) -> None:
        segments, box = cache.spec.segments, config.attend.box
        parts = (segments.latent, segments.rope)
        maps = [hopper.describe(cache.storage, part, box) if box and part.width else None for part in parts]
        hopper.attend(
            config.workers, batch, lists, _planning(batch, config), query, cache.pool, out, config.attend, maps
        )

    def combine(self, batch: Batch, cache: KVCache, out: Output, config: DecodeConfig) -> None:
        hopper.combine((config.workers, config.programs), batch, cache.pool, out, config.combine)

    def merge_tiling(self, tokens: int, requests: int, matrices: Sequence[int], gpu: Device) -> Tiling | None:
        return merging(tokens, requests, matrices, gpu, wide_strips=True)


class Portable(Family):
    """Triton kernels for any GPU, width, format and stride."""

    name, arch, projecting_merge = "portable", None, portable_project

    def obstacle(self, shape: Shape) -> str | None:
        return None

    def joins(self, spec: CacheSpec, other: CacheSpec | None) -> bool:
        return False

    def plan_config(self, spec: CacheSpec, gpu: Device) -> PlanConfig:
        return portable_tuning.plan(spec, gpu)

    def config(self, shape: Shape, plan: PlanConfig, gpu: Device) -> DecodeConfig:
        return portable_tuning.config(shape, plan, gpu)

    def describe(self, config: DecodeConfig) -> str:
        return f"{_rows(config.attend)} by {config.attend.keys} keys"

    def attend(
        self, batch: Batch, lists: Lists, query: Query, cache: KVCache, out: Output, config: DecodeConfig
    ) -> None:
        attend = config.attend
        step = (*batch[:-1], constants(batch.mode), lists.lengths, lists.width, _planning(batch, config))
        arguments = (*step, query, cache.pool, out, constants(attend))
        options = devices.describe(cache.device).options(attend.warps, attend.registers)
        launch(portable_decode, (config.workers,), cache.device, *arguments, num_stages=attend.stages, **options)

    def combine(self, batch: Batch, cache: KVCache, out: Output, config: DecodeConfig) -> None:
        arguments = (batch.plan, batch.heads, batch.total_rows, out, cache.pool.scale, constants(config.combine))
        grid, options = (config.workers, config.programs), devices.describe(cache.device).options(config.combine.warps)
        launch(portable_combine, grid, cache.device, *arguments, batch.mode.sharing, **options)

    def merge_tiling(self, tokens: int, requests: int, matrices: Sequence[int], gpu: Device) -> Tiling | None:
        return merging(tokens, requests, matrices, gpu, wide_strips=False)


def _planning(batch: Batch, config: DecodeConfig) -> PlanConfig | None:
    return constants(config.plan) if batch.mode.sparse else None


def _rows(attend: Any) -> str:
    return f"{attend.few_rows} or {attend.rows} rows" if attend.few_rows else f"{attend.rows} rows"


FAMILIES: Sequence[Family] = (Hopper(), Portable())
"""In the order in which they are tried. The last has no obstacles."""


def choose(shape: Shape, gpu: Device, kernels: str) -> tuple[Family, list[str]]:
    """The first family that can run under that value of `MLA_KERNELS`, and the obstacle of each one before it."""
    obstacles = []
    for family in FAMILIES:
        if not (obstacle := gpu.obstacle(family.arch, kernels) or family.obstacle(shape)):
            break
        obstacles.append(obstacle)
    return family, obstacles


def plan_config(spec: CacheSpec, gpu: Device, kernels: str) -> PlanConfig:
    """A plan's workers and pieces. It is made before any query is seen, so the usual query's family decides."""
    usual = Shape(spec, 1, query_dtypes(spec, gpu)[0])
    return choose(usual, gpu, kernels)[0].plan_config(spec, gpu)
