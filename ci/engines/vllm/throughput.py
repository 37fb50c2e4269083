"""A whole model in vLLM: MLA_CORE beside the default backend, under vLLM's own compilation, graphs and scheduling."""

import itertools
from typing import Any

import torch

from ci.engines import answers, processes, throughput
from ci.engines.throughput import Setup
from ci.engines.traffic import Progress, Tops
from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.models import seeded

STEPS_IN_FLIGHT = 3


class Server:
    """The engine runs in this process, so nothing happens between two calls."""

    def __init__(self, setup: Setup, backend: str | None) -> None:
        if torch.__version__.startswith("2.11."):
            _bridge_to_older_torch()
        if setup.config:
            vllm_engine.load_classes(*setup.config["architectures"])
        self.llm = vllm_engine.start(setup.model, **_options(setup, backend) | setup.options)
        self.engine, self.numbers, self.live = self.llm.llm_engine, itertools.count(), set[str]()
        self.vocabulary = self.llm.model_config.get_vocab_size()
        self.backend = self.llm.collective_rpc(_backends)[0]

    def submit(self, prompt: list[int], new_tokens: int, every: int = 1) -> int:
        from vllm.sampling_params import RequestOutputKind

        number, sampling = next(self.numbers), _greedy(new_tokens, output_kind=RequestOutputKind.DELTA)
        self.engine.add_request(str(number), {"prompt_token_ids": prompt}, sampling)
        self.live.add(str(number))
        return number

    def poll(self) -> list[Progress]:
        return [
            Progress(int(out.request_id), len(out.outputs[0].token_ids), out.num_cached_tokens or 0, out.finished)
            for out in self.engine.step()
        ]

    def drop_all(self) -> None:
        self.engine.abort_request(list(self.live))
        self.live.clear()
        for _ in range(STEPS_IN_FLIGHT):
            self.engine.step()
        if ON_GPU:
            torch.cuda.synchronize()

    def score(self, prompts: list[list[int]], token: int, steps: int) -> list[Tops]:
        sampling = _greedy(steps, logprobs=answers.TOP_TOKENS, allowed_token_ids=[token])
        results = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        steps_of = (result.outputs[0].logprobs for result in results)
        return [[{token: entry.logprob for token, entry in top.items()} for top in tops] for tops in steps_of]


def _options(setup: Setup, backend: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {
        "attention_backend": backend,
        "max_model_len": setup.context,
        "max_num_seqs": setup.scale.requests,
        "max_num_batched_tokens": setup.scale.step_tokens,
        "enable_prefix_caching": True,
    }
    if not ON_GPU:  # vLLM has no default that could run here, and this one takes no float32.
        options |= {"attention_backend": backend or "TRITON_MLA", "dtype": "float16"}
    elif setup.config:
        options |= {"worker_cls": "ci.engines.vllm.worker.FrugalWorker", "gpu_memory_utilization": 0.02}
        # Other kernels for experts rearrange the weights, into a copy for each layer.
        options["kernel_config"] = vllm_engine.OPTIONS["kernel_config"] | {"moe_backend": "triton"}
    else:
        options |= {"dtype": "auto", "kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.9}
    if setup.config:
        options |= {"load_format": "dummy", "worker_extension_cls": "ci.engines.vllm.seeded_weights.Extension"}
        options["kv_cache_memory_bytes"] = setup.cache_tokens * seeded.token_bytes(setup.config, torch.bfloat16)
    return options


def _bridge_to_older_torch() -> None:
    """vLLM pins a later torch than the one on which the kernels are measured, and uses two things that this lacks."""
    from torch.fx.passes import split_module as fx

    split = fx.split_module
    vars(fx)["split_module"] = lambda *args, tuple_return=False, **kwargs: split(*args, **kwargs)
    vars(torch.accelerator)["empty_host_cache"] = lambda: None


def _greedy(new_tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)


def _backends(worker: Any) -> str:
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return ", ".join(sorted({layer.attn_backend.get_name() for layer in layers if hasattr(layer, "kv_b_proj")}))


ENGINE = throughput.Engine("MLA_CORE", vllm_engine.RUNNER, Server)

if __name__ == "__main__":
    processes.exit_on_signals()
    raise SystemExit(throughput.main(__doc__, ENGINE))
