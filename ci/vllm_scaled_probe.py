"""`Probe`, for a checkpoint with FP8 scales. Each rank imports its worker extension before it builds the model."""

from ci import vllm_engine
from ci.vllm_probe import Probe

__all__ = ["Probe"]

vllm_engine.load_fp8_scales()
