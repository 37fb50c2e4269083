"""W_UV, with which `decode` and `sparse_attention` turn attended latents into each head's values."""

import torch

from mla_core.cache.kv_cache import KVCache
from mla_core.kernels.combine.project import project_values
from mla_core.kernels.common.projection import Matrices, programs
from mla_core.kernels.common.rows import rows_of
from mla_core.runtime import checks, devices
from mla_core.runtime.launch import constants, launch
from mla_core.tuning import projection as tuning


def check_w_uv(w_uv: torch.Tensor, q: torch.Tensor, cache: KVCache) -> None:
    """An FP8 query does not say what the model's dtype is, so it takes either."""
    dtypes = (torch.bfloat16, torch.float16) if q.dtype == checks.FP8 else (q.dtype,)
    checks.strided("w_uv", w_uv, (q.shape[1], cache.spec.value_width, "V"), dtypes, cache.device)
    checks.integer("the width of w_uv", w_uv.shape[2], 1, tuning.MAX_WIDTH)


def project(latents: torch.Tensor, w_uv: torch.Tensor, out: torch.Tensor) -> None:
    """Only straight after attention: the kernel reads `w_uv` before it waits for the one in front."""
    if tokens := len(latents):
        gpu = devices.describe(out.device)
        config = tuning.projection_config(w_uv.shape[0], w_uv.shape[1], w_uv.shape[2], gpu)
        arguments = (rows_of(latents), Matrices(w_uv, *w_uv.stride()), rows_of(out), tokens, constants(config))
        options = {"num_warps": tuning.WARPS, "num_stages": 1, **gpu.overlap}
        launch(project_values, (programs(config, tokens),), out.device, *arguments, **options)
