"""Runs inside SGLang's workers and lists what they do, so that a test can tell which paths it met."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine
from sglang.srt.managers import scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.speculative import multi_layer_eagle_draft_extend_cuda_graph_runner as layered
from triton.runtime.autotuner import Autotuner

import mla_sglang
from ci.engines import paths
from ci.engines.sglang import stand_ins
from ci.engines.sglang.wire import LoopbackWire

_builders: list[Any] = []


def run_scheduler(events: Path, server_args: Any, port_args: Any, gpu_id: int, *args: Any, **options: Any) -> None:
    @functools.cache
    def note(event: str) -> None:
        with events.open("a") as file:
            print(event, file=file)

    def watch(owner: Any, method: str, describe: Callable[..., list[str]]) -> None:
        original = getattr(owner, method)

        def watched(*args: Any, **options: Any) -> Any:
            for event in describe(*args, **options):
                note(event)
            return original(*args, **options)

        setattr(owner, method, watched)

    def once_up(worker: Any) -> list[str]:
        for graphs in (PrefillCudaGraphRunner, DecodeCudaGraphRunner, *DecodeCudaGraphRunner.__subclasses__()):
            watch(graphs, "execute", lambda runner, *_, **__: [f"replay {type(runner).__name__}"])
        watch(layered.OneGraphMultiLayerEagleMultiStepDraftExtendCudaGraphRunner, "replay", _all_draft_layers)
        if server_args.enable_torch_compile and server_args.device == "cpu":
            stand_ins.compile_decodes(worker.tp_worker.model_runner.model, note)
        if server_args.enable_two_batch_overlap:
            stand_ins.split_batches(worker.tp_worker.model_runner.model, note)
        modules = [f"module {name}" for name in sys.modules if name.startswith(("mla_core", "mla_sglang."))]
        return [*modules, *(f"hook {name}" for name in HookRegistry._patched)]

    @functools.cache
    def watch_backend() -> list[str]:
        """From the first backend on, since a graph's replay runs none of these."""
        from mla_sglang.backend import attention

        paths.expand_sooner()
        watch(attention.Backend, "can_run_prefill_cuda_graph", _leave_graphs_sooner)
        watch(ModelRunner, "forward", _sharing)
        watch(
            attention.mla.ExtendPlan,
            "__init__",
            lambda *_, shared_prefixes=(), **__: ["shared extend"] * bool(shared_prefixes),
        )
        watch(attention.Backend, "forward_decode", lambda backend, *_, **__: _path("absorbed", backend))
        watch(attention.Backend, "forward_decode", _alignment)
        watch(attention.Backend, "forward_decode", lambda *_, w_uv=None, **__: ["projected"] * (w_uv is not None))
        watch(attention.Backend, "forward_decode", _query_scaling)
        watch(attention.Backend, "prepare_prefill_qkv", lambda backend, **_: _path("expanded", backend))
        watch(attention.Backend, "prepare_prefill_qkv", _padding)
        watch(attention.Backend, "_warm_up", _weights)
        watch(attention.Backend, "init_forward_metadata_in_graph", _plan)
        watch(attention.Backend, "cache", _settings)
        watch(attention.Backend, "cache", _row_access)
        watch(attention.Backend, "_move", lambda *_: ["moved keys"])
        watch(attention.mla.MetadataBuilder, "__init__", _builder_options)
        watch(attention.mla.MetadataBuilder, "build", _build_options)
        return []

    if server_args.enable_torch_compile and server_args.device != "cpu":
        watch(DecodeCudaGraphRunner, "execute", lambda runner, *_, **__: ["compiled decode"] * bool(runner.compile_bs))
    if server_args.lora_paths and server_args.device == "cpu":
        stand_ins.serve_lora()
    if server_args.dcp_size > 1 and server_args.device == "cpu":
        stand_ins.allow_context_parallelism()
    if server_args.tp_size > 1 and stand_ins.ONE_GPU:
        stand_ins.share_the_gpu()
        gpu_id = 0
    mooncake_transfer_engine.MooncakeTransferEngine = LoopbackWire
    watch(LoopbackWire, "batch_transfer_sync", lambda *_, **__: ["sent pages"])
    watch(Autotuner, "run", _keep_one_config)
    watch(mla_sglang, "_check_version", watch_backend)  # The last call before the plugin imports its backend.
    watch(ModelRunner, "forward", lambda _, batch, *__, **___: [f"mode {batch.forward_mode.name}"])
    watch(scheduler.Scheduler, "run_event_loop", once_up)
    watch(scheduler.Scheduler, "event_loop_overlap", lambda worker: ["overlap scheduler"])
    scheduler.run_scheduler_process(server_args, port_args, gpu_id, *args, **options)


def _keep_one_config(kernel: Any, *args: Any, **options: Any) -> list[str]:
    """Tuning SGLang's own kernels takes minutes on a GPU, and fails without one."""
    kernel.configs = [min(kernel.configs, key=lambda config: config.num_warps != 4)]
    return []


def _leave_graphs_sooner(backend: Any, batch: Any) -> list[str]:
    """Beyond a prompt of 128 tokens, whatever the heads."""
    from mla_sglang.backend import attention

    attention.GRAPH_WORK = backend.heads * 128 * 128
    return []


def _all_draft_layers(*args: Any) -> list[str]:
    return ["replay of all draft layers"]


def _sharing(*args: Any, **options: Any) -> list[str]:
    """A replay runs none of the backend, so this looks at the plans that the last step left."""
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        return []
    return ["shared decode"] * any(map(paths.shared_rows, _builders))


def _path(name: str, backend: Any) -> list[str]:
    lens = backend.forward_metadata.host_lens
    path = f"{name} {'decode' if lens is None else 'extend' if any(lens[1]) else 'prefill'}"
    return [path + " with adapters" * (lens is not None and backend.forward_metadata.uses_adapters)]


def _plan(backend: Any, batch: Any) -> list[str]:
    drafts = [f"verify {batch.spec_info.draft_token_num}"] if batch.forward_mode.is_target_verify() else []
    return [f"plan {batch.forward_mode.name}", *drafts]


def _query_scaling(*args: Any, llama_4_scaling: Any = None, **options: Any) -> list[str]:
    return ["scaled queries"] * (llama_4_scaling is not None)


def _padding(backend: Any, q: Any, **options: Any) -> list[str]:
    return ["padded expansion"] * (len(q) > sum(backend.forward_metadata.host_lens[0]))


def _weights(backend: Any, *args: Any) -> list[str]:
    layer = backend.layers[0].module
    if not hasattr(layer, "kv_b_proj"):  # MiniCPM3 keeps only its halves.
        return []
    offloaded = layer.o_proj.weight.device != layer.kv_b_proj.weight.device  # SGLang never offloads the latter.
    return [f"kv_b_proj in {layer.kv_b_proj.weight.dtype}", *["offloaded"] * offloaded]


def _builder_options(builder: Any, *args: Any, batch_invariant: bool = False, **options: Any) -> list[str]:
    _builders.append(builder)
    return ["invariant plan" if batch_invariant else "balanced plan"]


def _build_options(*args: Any, causal: bool = True, tree_mask: Any = None, **options: Any) -> list[str]:
    return (
        ["shared trunk"] * (not causal)
        + ["tree mask"] * (tree_mask is not None)
        + ["shard"] * bool(options.get("shard"))
    )


def _alignment(backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *args: Any, **options: Any) -> list[str]:
    """A request's last query must see a key for each position, its own last. A drafter that errs only loses drafts."""
    if q.is_cuda:  # A graph cannot look.
        return []
    *trunks, keys = backend.forward_metadata.parts
    page_size = backend.spec.page_size * (backend.shard.world if backend.shard else 1)
    last, end = keys.query_starts[1:].long() - 1, keys.kv_lens - 1
    seen = keys.kv_lens + sum(trunk.kv_lens.repeat_interleave(backend.branches) for trunk in trunks)
    if keys.tree_mask is not None:
        seen -= seen.new_tensor([keys.max_query_len - word.bit_count() for word in keys.tree_mask[last].tolist()])
    slots = keys.page_table.gather(1, end[:, None] // page_size)[:, 0] * page_size + end % page_size
    aligned = (batch.positions[last] + 1 == seen) & (batch.out_cache_loc[last] == slots)
    return [] if aligned[batch.out_cache_loc[last] != 0].all() else ["misaligned keys"]


def _row_access(backend: Any, layer: Any) -> list[str]:
    """Reads no row, as a reader that start-up had missed would try to."""
    if backend.spec.layout != "plain":
        try:
            backend.token_to_kv_pool.get_cpu_copy([])
        except RuntimeError as error:
            return ["rows refused"] * ("as plain rows" in str(error))
    return []


def _settings(backend: Any, layer: Any) -> list[str]:
    spec = backend.spec
    scaled = layer.k_scale_float not in (None, 1.0)
    return [
        f"{spec.layout} pages of {spec.page_size}",
        f"{backend.heads} heads",
        *["scaled FP8 cache" if scaled else "FP8 cache"] * spec.is_fp8,
        "16-bit query" if backend.q_scale is None else "FP8 query",
    ]
