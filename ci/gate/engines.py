"""How each engine answers the prompts of a smoke case. These functions run in the case's own process."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ci.engines import processes
from ci.engines.sglang import engine as sglang_engine
from ci.engines.vllm import engine as vllm_engine
from ci.gate.cases import Case
from ci.models.agreement import LONG_CONTEXT, LONG_STEP_TOKENS, Completion

ON_GPU = torch.cuda.is_available()
Generate = Callable[[list[list[int]]], list[Completion]]


class Engine(NamedTuple):
    start: Callable[[Case, Path], Generate]  # Gets the checkpoint.
    runner: processes.Runner
    scale_modules: dict[str, str]  # Where in an attention layer it looks for each FP8 scale.


def _start_core(case: Case, model: Path) -> Generate:
    from ci.gate import core_engine

    return core_engine.Engine(model, layout=case.layout, page_size=case.page_size, fp8=case.cache == "fp8").generate


def _start_vllm(case: Case, model: Path) -> Generate:
    vllm_engine.load_classes("DeepseekV2ForCausalLM")
    options: dict[str, Any] = {"max_model_len": LONG_CONTEXT, "max_num_batched_tokens": LONG_STEP_TOKENS}
    if case.cache == "fp8":
        options |= {"kv_cache_dtype": "fp8", "worker_extension_cls": "ci.engines.vllm.scaled_probe.Probe"}
    if not ON_GPU:  # vLLM's own prefill needs a GPU for 128 heads, and for an FP8 prefix.
        options["attention_config"] = {"mla_prefill_backend": "MLA_CORE"}
    llm = vllm_engine.start(model, **options | case.vllm)
    return lambda prompts: vllm_engine.generate(llm, prompts)


def _start_sglang(case: Case, model: Path) -> Generate:
    options: dict[str, Any] = {"context_length": LONG_CONTEXT, "chunked_prefill_size": LONG_STEP_TOKENS}
    if case.cache == "fp8":
        options |= {"kv_cache_dtype": "fp8_e4m3", "dtype": "bfloat16"}  # It loads no scales for float32.
    config = json.loads((model / "config.json").read_text())
    if not ON_GPU and config["rope_parameters"]["rope_type"] == "default":
        # On a CPU, SGLang has only YaRN. With a factor of 1, that is the plain rope.
        yarn = {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": LONG_CONTEXT}
        options["json_model_override_args"] = json.dumps({"rope_parameters": config["rope_parameters"] | yarn})
    llm = sglang_engine.start(model, **options | case.sglang)
    return lambda prompts: sglang_engine.generate(llm, prompts)


def _preloading(runner: processes.Runner, *modules: str) -> processes.Runner:
    return runner if ON_GPU else runner._replace(preload=[*runner.preload, *modules, "ci.gate.smoke"])


_CORE = processes.Runner({"OMP_NUM_THREADS": "1"} | ({} if ON_GPU else {"TRITON_INTERPRET": "1"}))
ENGINES = {
    "core": Engine(_start_core, _preloading(_CORE, "mla_core"), {"k": ""}),
    "vllm": Engine(_start_vllm, _preloading(vllm_engine.RUNNER), dict.fromkeys("kvq", "")),
    "sglang": Engine(
        _start_sglang, _preloading(sglang_engine.RUNNER, "sglang.srt.models.registry"), dict.fromkeys("kv", "attn_mqa.")
    ),
}
