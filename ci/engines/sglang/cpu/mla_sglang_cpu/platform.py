"""SGLang's own CPU mode needs a CPU build of its kernel package; an out-of-tree platform does not."""

from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class InterpreterPlatform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm: Any) -> bool:
        return True

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def init_backend(self) -> None:
        from sglang.kernels.ops.speculative import cache_locs, spec_tree
        from sglang.srt import batch_invariant_ops
        from sglang.srt.distributed.parallel_state import GroupCoordinator
        from sglang.srt.layers.quantization.blockwise_int8 import BlockInt8LinearMethod

        cache_locs._is_xpu = spec_tree._is_xpu = True  # Selects the Triton versions of the drafter's kernels.
        # Data-parallel attention reaches these through operators that are registered for accelerators alone.
        GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
        GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
        batch_invariant_ops.enable_batch_invariant_mode = lambda: None  # Its matrix products need a GPU.
        BlockInt8LinearMethod.apply = _int8_linear
        torch.cuda.synchronize = lambda device=None: None  # A drafter calls it on any device.
        torch.Tensor.pin_memory = torch.Tensor.contiguous  # type: ignore[assignment]  # So does a hybrid model's cache.
        vars(torch.cuda)["Stream"] = torch.cpu.Stream  # Kimi K3 makes some on any device.


def _int8_linear(method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """A product with block-scaled weights, over which SGLang's own kernels take minutes in the interpreter."""
    assert x.is_contiguous() and x.dtype == torch.bfloat16, "SGLang's kernels take no other"
    scales = layer.weight_scale_inv.kron(torch.ones(method.quant_config.weight_block_size))
    return torch.nn.functional.linear(x.float(), layer.weight * scales, bias).to(x.dtype)
