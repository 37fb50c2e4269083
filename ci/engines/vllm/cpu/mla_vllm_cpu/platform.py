"""vLLM's CPU platform, made to choose backends and page sizes as its CUDA platform does."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, Platform


class InterpreterPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has no CPU kernels."""

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        """The inherited hook would force pages of 16 and turn off chunked prefill and prefix caching."""
        config.parallel_config.worker_cls = "mla_vllm_cpu.worker.InterpreterWorker"
        config.scheduler_config.async_scheduling = False
        config.compilation_config.cudagraph_capture_sizes = []

    @classmethod
    def update_block_size_for_backend(cls, config: Any) -> None:
        Platform.update_block_size_for_backend(config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=cls.get_device_capability() or DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"Selected backend {selected_backend} is not valid. Reason: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from vllm.config import get_current_vllm_config  # It imports the platform.

        selected = get_current_vllm_config().attention_config.mla_prefill_backend
        return selected.get_class() if selected else super().get_mla_prefill_backend_cls(mla_selector_config)
