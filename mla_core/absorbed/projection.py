"""W_UV, with which `decode` and `sparse_attention` turn attended latents into each head's values."""

from collections.abc import Sequence

import torch
import triton

from mla_core.absorbed.families import Family
from mla_core.cache.kv_cache import KVCache
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.combine.partials import LANES, MergeConfig
from mla_core.kernels.combine.project import project_values
from mla_core.kernels.common.operands import Output
from mla_core.kernels.common.pieces import Batch
from mla_core.kernels.common.projection import matrices_of, programs
from mla_core.kernels.common.rows import rows_of
from mla_core.runtime import checks, devices
from mla_core.runtime.devices import Device
from mla_core.runtime.launch import constants, launch
from mla_core.tuning import projection as tuning
from mla_core.tuning.decode import DecodeConfig


def max_projected_tokens(spec: CacheSpec, heads: int, device: torch.device | str = "cuda") -> int:
    """The most tokens in a step for which `w_uk` and `w_uv` are known to be faster than two `torch.bmm`; or 0."""
    checks.instance("spec", spec, CacheSpec)
    checks.integer("heads", heads, 1)
    return tuning.most_tokens(heads, devices.describe(devices.resolve(device)))


def check_w_uv(w_uv: torch.Tensor, q: torch.Tensor, cache: KVCache) -> None:
    """An FP8 query does not say what the model's dtype is, so it takes any."""
    dtypes = checks.FLOATS[: 3 if cache.device.type == "cpu" else 2] if q.dtype == checks.FP8 else (q.dtype,)
    checks.strided("w_uv", w_uv, (q.shape[1], cache.spec.value_width, "V"), dtypes, cache.device)
    checks.integer("the width of w_uv", w_uv.shape[2], 1, tuning.MAX_WIDTH)


def project(latents: torch.Tensor, w_uv: torch.Tensor, out: torch.Tensor) -> None:
    """Only straight after attention: the kernel reads `w_uv` before it waits for the one in front."""
    if tokens := len(latents):
        gpu = devices.describe(out.device)
        tiles = tuning.projecting(tokens, w_uv.shape, gpu)
        arguments = (rows_of(latents), matrices_of(w_uv), rows_of(out), tokens, constants(tiles.config))
        grid = (programs(tiles.config, tokens, tiles.run),)
        options = gpu.options(tiles.warps, tiles.registers)
        launch(project_values, grid, out.device, *arguments, num_stages=tiles.stages, **options)


def merge_and_project(
    family: Family,
    batch: Batch,
    cache: KVCache,
    attended: Output,
    w_uv: torch.Tensor,
    out: torch.Tensor,
    decode: DecodeConfig,
    tiles: tuning.Tiling,
) -> None:
    """Takes the place of a balanced plan's merge, and of `project` after it."""
    config, workers, blocks = tiles.config, decode.workers, decode.combine
    plan = (workers, triton.next_power_of_2(workers), blocks.block_rows, batch.mode.sharing)
    merge = MergeConfig(*plan, LANES.value // config.tokens, tiles.stages)
    operands = (batch.plan, len(out), blocks.rows, attended, cache.pool.scale, matrices_of(w_uv), rows_of(out))
    kernel, grid = family.projecting_merge, (programs(config, len(out), tiles.run),)
    options = devices.describe(out.device).options(tiles.warps, tiles.registers)
    launch(kernel, grid, out.device, *operands, constants(config), constants(merge), num_stages=1, **options)


def least_batches(family: Family, matrices: Sequence[int], gpu: Device, batch_invariant: bool) -> list[tuple[int, int]]:
    """For each config that `w_uv` can get, a small batch that does: its tokens, and those of each request."""
    found: dict[object, tuple[int, int]] = {}
    for tokens, new in ((size, new) for size in tuning.BATCHES for new in (1, size)):
        tiles = None if batch_invariant else family.merge_tiling(tokens, tokens // new, matrices, gpu)
        found.setdefault((tiles or tuning.projecting(tokens, matrices, gpu)).config, (tokens, new))
    return list(found.values())
