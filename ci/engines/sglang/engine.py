"""Starts the real SGLang, each engine in a process of its own: on the GPU if there is one, else in the interpreter."""

import contextlib
import functools
import multiprocessing
import random
import socket
from pathlib import Path
from typing import Any

import torch

from ci.engines import processes
from ci.models import agreement

ON_GPU = torch.cuda.is_available()
PRELOAD = ["sglang.srt.entrypoints.engine", "sglang.srt.models.deepseek_v2", __name__]

VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
if not ON_GPU:
    VARIABLES |= {
        "SGLANG_PLATFORM": "mla_sglang_cpu",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # Allows two ranks on one NUMA node; nothing here binds them.
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }

OPTIONS: dict[str, Any] = {
    "attention_backend": "mla_core",
    "skip_tokenizer_init": True,
    "context_length": 512,
    "max_running_requests": 4,
    "chunked_prefill_size": agreement.STEP_TOKENS,
    "max_total_tokens": 2048,  # A fixed cache lets several engines share a GPU.
    "grammar_backend": "none",
    "sampling_backend": "pytorch",
    "log_level": "info",
} | (
    {
        "dtype": "bfloat16",
        "mem_fraction_static": 0.7,
        "cuda_graph_bs_decode": [1, 4],  # Most batches are padded.
        "cuda_graph_bs_prefill": [64, agreement.STEP_TOKENS],
    }
    if ON_GPU
    else {"device": "cpu", "dtype": "float32", "disable_overlap_schedule": True}
)


def _fork_workers() -> None:
    """SGLang would spawn them, and each would import it again."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force=False: None


RUNNER = processes.Runner(VARIABLES) if ON_GPU else processes.Runner(VARIABLES, PRELOAD, _fork_workers)
run = RUNNER.run


def free_port() -> int:
    """From below the range that the kernel hands out, where a neighbour's connection may take it before it is used."""
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("none of 100 ports on 127.0.0.1 could be bound")


def start(model: Path | str, events: Path | None = None, **options: Any) -> Any:
    """With `events`, the workers list there what they do."""
    from sglang.srt.entrypoints.engine import Engine

    if events:
        from ci.engines.sglang import probe as sglang_probe

        Engine.run_scheduler_process_func = staticmethod(functools.partial(sglang_probe.run_scheduler, events))
    return Engine(model_path=str(model), **OPTIONS | {"port": free_port(), "nccl_port": free_port()} | options)


def request(prompts: list[list[int]], new_tokens: int = agreement.NEW_TOKENS) -> dict[str, Any]:
    """For `Engine.generate`, and for the server's /generate."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {
        "input_ids": prompts,
        "sampling_params": sampling,
        "return_logprob": True,
        "top_logprobs_num": agreement.TOP_TOKENS,
    }


def completion(prompt: list[int], answer: dict[str, Any]) -> agreement.Completion:
    info = answer["meta_info"]
    tokens = [token for _, token, _ in info["output_token_logprobs"]]
    logprobs = [{token: value for value, token, _ in top} for top in info["output_top_logprobs"]]
    return agreement.Completion(prompt, tokens, logprobs, info["cached_tokens"])


def generate(llm: Any, prompts: list[list[int]]) -> list[agreement.Completion]:
    return list(map(completion, prompts, llm.generate(**request(prompts))))
