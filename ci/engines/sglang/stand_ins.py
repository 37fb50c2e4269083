"""For a worker on a CPU, or on a GPU that it shares: what SGLang's features need there, other than attention."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

ONE_GPU = torch.cuda.device_count() == 1


def serve_lora() -> None:
    """LoRA asks for pinned memory and for the GPU's name on any device. Its kernels run in the interpreter."""
    from sglang.kernels.ops.lora.dense import lora_tuning_config

    def unpinned(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, pin_memory=False, **options: create(*args, **options)

    for name in ("arange", "empty", "tensor", "zeros"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    lora_tuning_config.get_device_name = lambda: "cpu"


def compile_decodes(model: Any, note: Callable[[str], None]) -> None:
    """SGLang compiles a model only to capture its decodes. This runs the same trace at each, without inductor."""
    from sglang.srt.compilation.torch_compile_decoration import patch_model
    from sglang.srt.runtime_context import get_parallel

    def backend(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        note("compiled decode")
        return graph.forward

    def forward(input_ids: torch.Tensor, positions: torch.Tensor, batch: Any, **options: Any) -> Any:
        return (compiled if batch.forward_mode.is_decode() else eager)(input_ids, positions, batch, **options)

    del os.environ["TORCHDYNAMO_DISABLE"]
    eager, compile_with = model.forward, functools.partial(torch.compile, backend=backend)
    with (
        mock.patch("torch.compile", lambda function, **_: compile_with(function)),
        patch_model(model, True, 1, get_parallel().tp_group) as compiled,
    ):
        model.forward = forward


def allow_context_parallelism() -> None:
    """SGLang has a list of platforms for it. Its exchanges then run over Gloo."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla

    parallel_state.is_cuda = lambda: True
    parallel_state.GroupCoordinator.all_to_all_single = parallel_state.GroupCoordinator._all_to_all_single
    forward_mla.dcp_a2a_lse_reduce = _mostly_in_torch(forward_mla.dcp_a2a_lse_reduce, head_axis=1)
    forward_mla.cp_lse_ag_out_rs_mla = _mostly_in_torch(forward_mla.cp_lse_ag_out_rs_mla, head_axis=0)


def _mostly_in_torch(merge: Callable[..., torch.Tensor], head_axis: int) -> Callable[..., torch.Tensor]:
    """The interpreter would take minutes over SGLang's merge, so that gets the first batch of each small size."""
    sizes = set(range(1, 9))

    def merged(out: torch.Tensor, lse: torch.Tensor, group: Any, **options: Any) -> torch.Tensor:
        if len(out) in sizes:
            sizes.remove(len(out))
            return merge(out, lse, group, **options)
        assert options["is_lse_base_on_e"]
        outs, lses = (group.all_gather(part[None].float().contiguous(), dim=0) for part in (out, lse))
        whole = (outs * lses.softmax(0)[..., None]).sum(0).to(out.dtype)
        return whole.chunk(group.world_size, 1)[group.rank_in_group].movedim(1, head_axis).contiguous()

    return merged


def share_the_gpu() -> None:
    """NCCL takes one rank on a GPU, so two exchange their tensors over Gloo, by way of the host."""
    from sglang.srt.distributed import bootstrap, parallel_state

    def through_the_host(exchange: Callable[..., Any]) -> Callable[..., None]:
        def exchanged(output: torch.Tensor, source: torch.Tensor, group: Any) -> None:
            received = torch.empty(output.numel(), dtype=output.dtype)
            exchange(received, source.cpu().flatten(), group=group)
            output.copy_(received.view(output.shape))

        return exchanged

    def without_nccl(group: Any, *args: Any, **options: Any) -> None:
        create(group, *args, **options | {"use_pynccl": False, "use_custom_allreduce": False})

    create, parallel_state.GroupCoordinator.__init__ = parallel_state.GroupCoordinator.__init__, without_nccl
    bootstrap._resolve_backend = lambda device: "gloo"
    bootstrap._check_tp_memory_balance = lambda **_: None
    parallel_state.all_gather_single = through_the_host(parallel_state.all_gather_single)
    parallel_state.reduce_scatter_single = through_the_host(parallel_state.reduce_scatter_single)
    torch.distributed.all_to_all_single = through_the_host(torch.distributed.all_to_all_single)


def split_batches(model: Any, note: Callable[[str], None]) -> None:
    """Two-batch overlap is for layers whose experts DeepEP reaches. Here the last layer's dense MLP stands in."""
    from sglang.srt.batch_overlap import operations_strategy
    from sglang.srt.batch_overlap.operations import YieldOperation

    def strategy(layer: Any, mode: Any) -> Any:
        def op_mlp(state: Any) -> None:
            note(f"split {mode.name}")
            state.hidden_states_mlp_output = layer.mlp(state.pop("hidden_states_mlp_input"))

        attention = [layer.op_comm_prepare_attn, layer.self_attn.op_prepare, YieldOperation(), layer.self_attn.op_core]
        mlp = [layer.op_comm_prepare_mlp, YieldOperation(), op_mlp, layer.op_comm_postprocess_layer]
        return operations_strategy.OperationsStrategy([*attention, *mlp], tbo_delta_stages=int(mode.name != "EXTEND"))

    model.model.first_k_dense_replace = 1
    operations_strategy._compute_moe_deepseek_layer_operations_strategy_tbo = strategy
