"""Methods that vLLM adds to its workers (`worker_extension_cls`), so that a test can look inside them."""

import gc
import sys
from collections import Counter
from typing import Any

import torch
import triton


class Probe:
    vllm_config: Any
    model_runner: Any

    def describe(self) -> dict[str, Any]:
        config = self.vllm_config
        layers = [
            layer for layer in config.compilation_config.static_forward_context.values() if hasattr(layer, "impl")
        ]
        return {
            "layers": {type(layer).__name__ for layer in layers},
            "backends": {layer.attn_backend.get_name() for layer in layers},
            "prefill_backends": {layer.prefill_backend.get_name() for layer in layers},
            "heads": {layer.impl.num_heads for layer in layers},
            "page_sizes": {layer.kv_cache.shape[1] for layer in layers},
            "key_scales": {float(layer._k_scale) for layer in layers},
            "fp8_query": {getattr(layer.impl, "query_dtype", None) == torch.float8_e4m3fn for layer in layers},
            "graphs": config.compilation_config.cudagraph_mode.name,
            "compilation": config.compilation_config.mode.name,
            "async_scheduling": config.scheduler_config.async_scheduling,
            "lazy_cache": config.cache_config.enable_extensible_kv_cache,
            "modules": {name for name in sys.modules if name.startswith(("mla_core", "mla_vllm."))},
        }

    def compiled_kernels(self) -> Counter[str]:
        """How many variants of each of the core's kernels this process holds."""
        gc.unfreeze()  # vLLM freezes the heap after start-up, which hides it from `get_objects`.
        kernels = (kernel for kernel in gc.get_objects() if issubclass(type(kernel), triton.JITFunction))
        return Counter(
            kernel.__name__
            for kernel in kernels
            if kernel.__module__.startswith("mla_core")
            for variants, *_ in kernel.device_caches.values()
            for _ in variants
        )

    def ration_drafts(self) -> list[list[int]]:
        """Leaves four requests six drafts to verify. The list gains the query lengths of each full graph's replay."""
        runner, replayed = self.model_runner, []
        verify_cost = runner.adaptive_verification.cost_tables[1]
        verify_cost[:11], verify_cost[11:] = 1, 1000
        replay = runner.cudagraph_manager.run_fullgraph

        def record_and_replay(batch: Any) -> Any:
            replayed.append(runner.input_buffers.query_start_loc.diff().tolist())
            return replay(batch)

        runner.cudagraph_manager.run_fullgraph = record_and_replay
        return replayed

    def start_trace(self) -> None:
        activities = torch.profiler.ProfilerActivity
        self._trace = torch.profiler.profile(activities=[activities.CPU, activities.CUDA])
        self._trace.start()

    def stop_trace(self) -> dict[str, tuple[int, float]]:
        """Each GPU kernel's launches and microseconds, graph replays included, and how many graphs were replayed."""
        torch.cuda.synchronize()
        self._trace.stop()
        return {
            event.key: (event.count, event.self_device_time_total)
            for event in self._trace.key_averages()
            if event.device_type == torch.autograd.DeviceType.CUDA or event.key == "cudaGraphLaunch"
        }
