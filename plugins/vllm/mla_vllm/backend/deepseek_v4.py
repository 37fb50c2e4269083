"""DeepSeek-V4's layer, which vLLM chooses by a rule of its own and not through the registry of backends."""

from typing import Any

from vllm.config import VllmConfig
from vllm.models.deepseek_v4.common.ops import cache_utils
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLABackend, DeepseekV4FlashMLAMetadataBuilder

from mla_vllm import SPARSE_NAME
from mla_vllm.backend.compressed import CompressedAttention


class V4Builder(DeepseekV4FlashMLAMetadataBuilder):
    """At ratio 128 vLLM lists slots only for decodes. Here all tokens count as such, and its layers share the lists."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reorder_batch_threshold = self.vllm_config.scheduler_config.max_num_batched_tokens


class V4Backend(DeepseekV4FlashMLABackend):
    @staticmethod
    def get_name() -> str:
        return SPARSE_NAME

    @staticmethod
    def get_builder_cls() -> type:
        return V4Builder


class V4Attention(CompressedAttention, DeepseekV4FlashMLAAttention):
    backend_cls = V4Backend

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.source, self.token_bytes = self.prefix if self.compressor else None, (584, 584)
        if self.indexer and vllm_config.kernel_config.enable_jit_warmup:  # vLLM does this for its own backends by name.
            cache_utils._COMPUTE_GLOBAL_TOPK_INDICES_AND_LENS_KERNEL.register_warmup()
