"""Starts the real vLLM, each engine in a process of its own: on the GPU if there is one, else in the interpreter."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from ci.engines import processes
from ci.models import agreement

ON_GPU = torch.cuda.is_available()
ARCHITECTURES = ["DeepseekV3ForCausalLM", "DeepSeekMTPModel"]
PRELOAD = ["mla_vllm_cpu.worker", "vllm.entrypoints.llm", __name__]

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "OMP_NUM_THREADS": "1",
    # Else vLLM gives each compiled model a cache of its own, and every engine compiles the same kernels.
    "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR") or str(Path.home() / ".triton" / "cache"),
} | ({} if ON_GPU else {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"})

OPTIONS: dict[str, Any] = {
    "attention_backend": "MLA_CORE",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": agreement.STEP_TOKENS,
    "kernel_config": {"enable_jit_warmup": False},  # It compiles vLLM's samplers, most of them in vain.
    # A fixed cache lets several engines share a GPU.
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.05,
} | (
    {"dtype": "bfloat16"}
    if ON_GPU
    else {
        "dtype": "float32",
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
    }
)


def load_classes(*architectures: str) -> None:
    """Else vLLM starts a process to inspect each."""
    from vllm import ModelRegistry

    for name in architectures:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


RUNNER = processes.Runner(VARIABLES, () if ON_GPU else PRELOAD, functools.partial(load_classes, *ARCHITECTURES))
run = RUNNER.run


def start(model: Path | str, **options: Any) -> Any:
    from vllm import LLM, plugins

    from ci import interpreter  # Triton must be imported after `VARIABLES` are set.

    interpreter.speed_up()
    if "attention_config" in options:  # `LLM` looks its names up before it loads plugins.
        plugins.load_general_plugins()
    return LLM(str(model), **OPTIONS | options)


def generate(llm: Any, prompts: list[list[int]], **options: Any) -> list[agreement.Completion]:
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=agreement.NEW_TOKENS, logprobs=agreement.TOP_TOKENS, ignore_eos=True, detokenize=False
    )
    completions, requests = [], [{"prompt_token_ids": prompt} for prompt in prompts]
    for result in llm.generate(requests, sampling, use_tqdm=False, **options):
        answer = result.outputs[0]
        logprobs = [{token: entry.logprob for token, entry in top.items()} for top in answer.logprobs]
        completions.append(
            agreement.Completion(result.prompt_token_ids, list(answer.token_ids), logprobs, result.num_cached_tokens)
        )
    return completions
