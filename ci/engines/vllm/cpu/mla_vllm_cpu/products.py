"""The compiled products of experts and of block-FP8 weights, in torch. Loading and routing stay vLLM's."""

from typing import Any

import torch
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

BLOCK = 128


def allow_experts() -> None:
    for experts in (cpu_moe.CPUUnquantizedExperts, cpu_moe.CPUExpertsFp8):
        experts._supports_current_device = staticmethod(lambda: True)
        experts.apply = _apply_experts
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda w13, w2: (w13, w2)


def allow_block_fp8() -> None:
    from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel as Kernel

    Kernel.is_supported = classmethod(lambda cls, compute_capability=None: (True, None))
    Kernel.process_weights_after_loading = lambda self, layer: None
    Kernel.apply_weights = _apply_linear


def _apply_linear(kernel: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    assert x.dtype == layer.params_dtype, "vLLM's kernels take no other"
    return linear(x, _widen(layer.weight, layer.weight_scale_inv).to(x.dtype), bias)


def _apply_experts(
    experts: Any,
    output: torch.Tensor,
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    **unused: Any,
) -> None:
    total = torch.zeros(output.shape)
    for expert, (first, second) in enumerate(
        zip(_widen(w1, experts.w1_scale), _widen(w2, experts.w2_scale), strict=True)
    ):
        tokens, choices = (topk_ids == expert).nonzero().T
        gate, up = linear(hidden_states[tokens].float(), first).chunk(2, -1)
        total[tokens] += linear(silu(gate) * up, second) * topk_weights[tokens, choices, None]
    output.copy_(total)


def _widen(weight: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    if scales is None:
        return weight.float()
    rows, columns = weight.shape[-2:]
    return weight.float() * scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :rows, :columns]
