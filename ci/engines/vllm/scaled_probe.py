"""`Probe`, for a checkpoint with FP8 scales. Each rank imports its worker extension before it builds the model.

vLLM drops a DeepSeek checkpoint's FP8 scales, with any backend. The hook gives them the name that it seeks.
"""

from typing import Any

import torch
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from ci.engines.vllm.probe import Probe

__all__ = ["Probe"]


def _expose_scales(parent: Any, name: str, module: Any) -> None:
    if isinstance(module, MultiHeadLatentAttentionWrapper) and hasattr(module.mla_attn, "k_scale"):
        parent.attn = module.mla_attn


torch.nn.modules.module.register_module_module_registration_hook(_expose_scales)
