"""Methods that vLLM adds to its workers (`worker_extension_cls`), so that a test can look inside them."""

import functools
import gc
import itertools
import sys
from collections import Counter
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from ci.engines import paths


class Probe:
    vllm_config: Any
    model_runner: Any
    execute_dummy_batch: Any

    def _layers(self) -> list[Any]:
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return [layer for layer in layers if hasattr(layer, "impl")]

    def describe(self) -> dict[str, Any]:
        config, layers, modules = self.vllm_config, self._layers(), self.model_runner.model.modules()
        return {
            "layers": {type(layer).__name__ for layer in layers},
            "backends": {layer.attn_backend.get_name() for layer in layers},
            "prefill_backends": {layer.prefill_backend.get_name() for layer in layers if layer.prefill_backend},
            "heads": {layer.impl.num_heads for layer in layers},
            "page_sizes": {layer.kv_cache.shape[1] for layer in layers},
            "token_bytes": {layer.kv_cache[0, 0].nbytes for layer in layers},
            "key_scales": {float(layer._k_scale) for layer in layers},
            "fp8_query": {getattr(layer.impl, "query_dtype", None) == torch.float8_e4m3fn for layer in layers},
            "q_scales": {float(layer._q_scale) for layer in layers},
            "output_gates": {getattr(layer, "use_output_gate", False) for layer in layers},
            "up_projections": {layer.impl.kv_b_proj.weight.dtype for layer in layers},
            "experts": [layer.w2_weight.dtype for layer in modules if hasattr(layer, "w2_weight")],
            "prefix_caching": config.cache_config.enable_prefix_caching,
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

    def watch_steps(self) -> None:
        """From now on, counts the dummy batches, and the kinds of batch that the builders are given.

        Short prompts then fall on both sides of the break-even.
        """
        if hasattr(self, "_steps"):
            return self._steps.clear()
        self._steps: Counter[str] = Counter()
        dummy_batch = self.execute_dummy_batch
        if "mla_core" in sys.modules:
            paths.expand_sooner()

        def count_dummy_batch() -> None:
            self._steps["dummy"] += 1
            dummy_batch()

        def count(builder: Any, build: Any, micro_batch: int, *args: Any, **kwargs: Any) -> Any:
            if hasattr(builder, "planner"):  # It still has the last step's plan.
                self._steps["shared decode"] += paths.shared_rows(builder.planner) > 0
            metadata = build(*args, **kwargs)
            if prefill := getattr(metadata, "prefill", None):
                self._steps["with prefill"] += 1
                self._steps["prefill over a prefix"] += getattr(prefill, "chunked_context", None) is not None
            if extend := getattr(metadata, "extend", None):
                self._steps["our prefill"] += 1
                self._steps["shared extend"] += any(
                    group.page_table is not metadata.prefill.block_table for group in extend._groups
                )
            self._steps["second micro-batch"] += micro_batch
            return metadata

        self.execute_dummy_batch = count_dummy_batch
        for group in itertools.chain(*self.model_runner.attn_groups):
            for micro_batch, builder in enumerate(group.metadata_builders):
                builder.build = functools.partial(count, builder, builder.build, micro_batch)

    def steps(self) -> Counter[str]:
        return self._steps.copy()

    def watch_objects(self) -> None:
        """From now on, `steps` also counts the objects that the plugin should have made once."""
        import mla_core

        def count(make: Any, *args: Any, **kwargs: Any) -> Any:
            self._steps["objects"] += 1
            return make(*args, **kwargs)

        for name in ("KVCache", "CacheSpec", "Rotary", "MetadataBuilder"):
            setattr(mla_core, name, functools.partial(count, getattr(mla_core, name)))

    def watch_memory(self) -> None:
        """`steps` gets the bytes that a layer reserves, and from now on those of its largest query and result."""
        impl, steps = self._layers()[0].impl, self._steps
        attend = impl.forward_mqa

        class CountBytes(TorchDispatchMode):
            def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = op(*args, **kwargs or {})
                steps["reserved bytes"] += result.nbytes
                return result

        def attend_and_note(q: torch.Tensor, *args: Any) -> Any:
            out, lse = attend(q, *args)
            steps["query bytes"] = max(steps["query bytes"], q.nbytes)
            steps["result bytes"] = max(steps["result bytes"], out.nbytes)
            return out, lse

        with CountBytes():
            impl.reserve_workspace()
        impl.forward_mqa = attend_and_note

    def kimi_query_error(self) -> float:
        """How far a drafter's Kimi layer moves a query that FP8 could not hold. Position 0 rotates nothing."""
        (layer,) = (layer for layer in self._layers() if hasattr(layer, "_decode_concat_cache"))
        with torch.inference_mode():
            q = 4000 * torch.randn(2, layer.impl.num_heads, 576, dtype=layer.impl.dtype, device="cuda")
            latent, k_pe = torch.zeros_like(q[:, 0]).split([512, 64], 1)
            positions = torch.zeros(2, dtype=torch.int64, device="cuda")
            table = layer.rotary_emb.cos_sin_cache
            got = layer._decode_concat_cache(
                *q.split([512, 64], 2), latent, k_pe[:, None], positions, table, positions - 1
            )
            return float((got.float() - q).norm() / q.float().norm())

    def attend_as_a_draft_block(self) -> list[float]:
        """`draft_block_errors` of the first layer, given random keys and a batch as a non-causal drafter makes it.

        The keys that it is passed are a copy, and its own cache holds others meanwhile.
        """
        from vllm.v1.attention.backend import CommonAttentionMetadata

        group = self.model_runner.attn_groups[0][0]
        layer = self.vllm_config.compilation_config.static_forward_context[group.layer_names[0]]
        builder = group.get_metadata_builder()
        builder.non_causal_multi_token_decode = True
        integers = functools.partial(torch.tensor, dtype=torch.int32, device=builder.device)
        starts, table = integers([0, 4, 8, 8]), integers([[2, 1], [3, 0], [0, 0]])
        batch = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts.cpu(),
            seq_lens=integers([66, 5, 0]),
            num_reqs=3,
            num_actual_tokens=12,
            max_query_len=4,
            max_seq_len=66,
            block_table_tensor=table,
            slot_mapping=None,
            causal=False,
        )
        with torch.inference_mode():
            keys, metadata = layer.kv_cache[:4].normal_(), builder.build(0, batch)
            q = keys.new_empty(12, layer.num_heads, layer.head_size).normal_()
            copy = keys.clone()
            keys.zero_()
            out, _ = layer.impl.forward_mqa(q, copy, metadata, layer)
            keys.copy_(copy)
            return draft_block_errors(out, q, layer, metadata).tolist()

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


def draft_block_errors(out: torch.Tensor, q: torch.Tensor, layer: Any, metadata: Any) -> torch.Tensor:
    """How far `out` is from attention over all keys, and from causal attention: the largest error of a token."""
    table, lengths, starts = metadata.decode.block_table, metadata.decode.seq_lens, metadata.query_start_loc
    tokens = torch.arange(len(q), dtype=starts.dtype, device=q.device)
    requests = torch.searchsorted(starts[1:], tokens, right=True).clamp(max=len(lengths) - 1)
    keys = layer.kv_cache[table[requests].clamp(min=0)].flatten(1, 2).float()
    positions, errors = torch.arange(keys.shape[1], device=q.device), []
    for visible in (lengths[requests], lengths[requests] - (starts[requests + 1] - 1 - tokens)):
        seen = positions < visible[:, None]
        known = keys.where(seen[..., None], 0)
        scores = (q.float() @ known.mT * layer.impl.scale).where(seen[:, None], -torch.inf)
        expected = scores.softmax(-1) @ known[..., : out.shape[-1]]
        error = (out - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2)).clamp(min=1e-6)
        errors.append(error.where((tokens < starts[-1]) & (lengths[requests] > 0), 0).nan_to_num(1).max())
    return torch.stack(errors)
