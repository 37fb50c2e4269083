"""DeepSeek-V4.1's layer. It keeps the indexer and the metadata of vLLM's specialised layer for Hopper."""

from typing import Any

from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.attention import AmpereCompressor
from vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.attention import DeepseekV41HopperAttention
from vllm.models.deepseek_v41.sparse_mla import DeepseekV4FlashMLABackend

from mla_vllm import SPARSE_NAME
from mla_vllm.backend.compressed import CompressedAttention


class V41Backend(DeepseekV4FlashMLABackend):
    @staticmethod
    def get_name() -> str:
        return SPARSE_NAME


class V41Attention(CompressedAttention, DeepseekV41HopperAttention):
    backend_cls = V41Backend

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.source = self.compressed_cache_prefix
        self.token_bytes = self.swa_bytes_per_token, self.compressed_bytes_per_token


class V41FourBitAttention(V41Attention):
    compressor_cls = AmpereCompressor  # vLLM's other writer of 288-byte tokens needs Blackwell's conversions.
