"""A vLLM platform that runs the GPU model runner on CPU tensors, with Triton's interpreter for its kernels."""

import os


def select() -> str | None:
    """vLLM asks in every process. It finds Triton without a driver only if no GPU is visible."""
    interpreting = os.environ.get("TRITON_INTERPRET") == "1" and os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return "mla_vllm_cpu.platform.InterpreterPlatform" if interpreting else None
