"""A whole model in SGLang: mla_core beside the default backend, with SGLang's default graphs and scheduler."""

import asyncio
import functools
import itertools
from typing import Any

from ci.engines import answers, processes, throughput
from ci.engines.sglang import engine as sglang_engine
from ci.engines.sglang.engine import ON_GPU
from ci.engines.throughput import Setup
from ci.engines.traffic import Progress, Tops
from ci.models import seeded
from mla_sglang import INNER_NAMES, NAME

FORCING_BIAS = 60.0  # Beyond any logit, and yet the other tokens' probabilities stay within float32.


class Server:
    """The scheduler runs in a process of its own. Requests reach it, and answers this one, only while `poll` waits."""

    def __init__(self, setup: Setup, backend: str | None) -> None:
        from sglang.srt.entrypoints.engine import Engine

        Engine.run_scheduler_process_func = staticmethod(functools.partial(_run_scheduler, setup.config is not None))
        self.llm = sglang_engine.start(setup.model, **_options(setup, backend) | setup.options)
        self.vocabulary = self.llm.tokenizer_manager.model_config.vocab_size
        self.backend = self.llm.get_server_info()["attention_backend"]
        if backend == NAME and self.backend in INNER_NAMES.values():  # SGLang keeps its own name for such a model.
            self.backend = f"{NAME} in {self.backend}"
        self.numbers, self.live, self.reports = itertools.count(), set[asyncio.Task](), asyncio.Queue[Any]()

    def submit(self, prompt: list[int], new_tokens: int, every: int = 1) -> int:
        number, sampling = next(self.numbers), _greedy(new_tokens, stream_interval=every)
        self.live.add(self.llm.loop.create_task(self._follow(number, prompt, sampling)))
        return number

    async def _follow(self, number: int, prompt: list[int], sampling: dict[str, Any]) -> None:
        reported = 0
        try:
            async for answer in await self.llm.async_generate(input_ids=prompt, sampling_params=sampling, stream=True):
                info = answer["meta_info"]
                tokens, reported = info["completion_tokens"] - reported, info["completion_tokens"]
                ending = info["finish_reason"]
                if ending and ending["type"] == "abort":
                    raise RuntimeError(f"SGLang aborted a request: {ending}")
                self.reports.put_nowait(Progress(number, tokens, info["cached_tokens"], ending is not None))
        except Exception as error:
            self.reports.put_nowait(error)

    def poll(self) -> list[Progress]:
        reports = [self.llm.loop.run_until_complete(self.reports.get())]
        reports += [self.reports.get_nowait() for _ in range(self.reports.qsize())]
        for report in reports:
            if isinstance(report, Exception):
                raise report
        return reports

    def drop_all(self) -> None:
        while self.live:  # Again, for a request that was still on its way to the scheduler.
            self.llm.tokenizer_manager.abort_request(abort_all=True)
            _, self.live = self.llm.loop.run_until_complete(asyncio.wait(self.live, timeout=0.2))
        self.llm.get_server_info()  # The scheduler answers between steps.
        self.reports = asyncio.Queue()

    def score(self, prompts: list[list[int]], token: int, steps: int) -> list[Tops]:
        sampling = _greedy(steps, logit_bias={str(token): FORCING_BIAS})
        request = sglang_engine.request(prompts) | {"sampling_params": sampling, "top_logprobs_num": answers.TOP_TOKENS}
        return [
            completion.logprobs for completion in map(sglang_engine.completion, prompts, self.llm.generate(**request))
        ]


def _options(setup: Setup, backend: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {
        "attention_backend": backend,
        "context_length": setup.context + 64,
        "max_total_tokens": setup.cache_tokens,
        "max_running_requests": setup.scale.requests,
        "chunked_prefill_size": setup.scale.step_tokens,
        "sleep_on_idle": True,
    }
    if setup.config:
        options["load_format"] = "dummy"
    if ON_GPU:
        options |= {"cuda_graph_bs_decode": None, "cuda_graph_bs_prefill": None}  # SGLang's own lists.
        if setup.config:  # Other kernels for experts rearrange the weights, into a copy for each layer.
            options |= {"mem_fraction_static": 0.95, "moe_runner_backend": "triton"}
        else:
            options |= {"dtype": "auto", "mem_fraction_static": None}
    return options


def _greedy(new_tokens: int, **options: Any) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True} | options


def _run_scheduler(is_seeded: bool, *args: Any, **options: Any) -> None:
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
    from sglang.srt.managers import scheduler
    from sglang.srt.model_loader import loader
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    if is_seeded:
        seeded.share_experts(UnquantizedFusedMoEMethod)
        loader.initialize_dummy_weights = seeded.draw_weights
    if not ON_GPU:  # The default here reads all keys from the cache, so it can only absorb.
        AttentionBackendRegistry.register("torch_native", lambda layer, batch: AttnForwardMethod.MLA)
    scheduler.run_scheduler_process(*args, **options)


ENGINE = throughput.Engine(NAME, sglang_engine.RUNNER, Server)

if __name__ == "__main__":
    processes.exit_on_signals()
    raise SystemExit(throughput.main(__doc__, ENGINE))
