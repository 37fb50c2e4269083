"""W_UV for DeepSeek-V3.2's layer, which offers no hook between its attention and the `torch.bmm` after it.

The backend returns its call unmade. The layer reshapes that and multiplies it, and the product makes the call.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

from mla_vllm import is_from
from mla_vllm.backend import indexer


def projected_tokens(layer: Any) -> int:
    """Up to so many tokens, the core multiplies by W_UV. vLLM adds a LoRA only to its own product."""
    return layer.impl.projected_tokens if is_from(layer, indexer.LAYER) and not layer.impl.adapted else 0


class Unprojected:
    """Stands for `attend()`. Any use but the layer's is an error."""

    def __init__(self, attend: Callable[..., torch.Tensor]) -> None:
        self._attend = attend

    def view(self, *shape: int) -> Self:
        return self

    def transpose(self, first: int, second: int) -> Self:
        return self

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.bmm:
            return NotImplemented
        (latents, w_uv), by_heads = args, kwargs["out"]
        latents._attend(w_uv=w_uv, out=by_heads.transpose(0, 1))
        return by_heads
