"""A quantisation method in plain torch, so that an engine has a quantised `kv_b_proj` with or without a GPU.

Even layers hold int8 and odd ones FP8. Like vLLM's own methods, it takes activations only in the model's dtype.
"""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.models.utils import extract_layer_index

STEP = 2.0**-7  # Weights of up to 15 steps are exact in both dtypes.


@register_quantization_config("narrow")
class NarrowConfig(QuantizationConfig):
    def get_name(self) -> str:
        return "narrow"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NarrowConfig":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if prefix.endswith("kv_b_proj"):
            return NarrowMethod(torch.float8_e4m3fn if extract_layer_index(prefix) % 2 else torch.int8)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class NarrowMethod(LinearMethodBase):
    create_weights = UnquantizedLinearMethod.create_weights

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.weight.data = (layer.weight / STEP).to(self.dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        if x.dtype != layer.params_dtype:
            raise TypeError(f"kv_b_proj was given {x.dtype}, but the model is {layer.params_dtype}")
        return x @ layer.weight.to(x.dtype).T * STEP
