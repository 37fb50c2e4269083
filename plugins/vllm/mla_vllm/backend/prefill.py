"""The core's prefill as an MLA prefill backend, for the layers that call one themselves: Kimi's and other backends'."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import mla_core as mla
from mla_vllm import NAME


class PrefillBackend(MLAPrefillBackend):
    """vLLM wants the log-sum-exp as `[heads, tokens]`."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def supports_compute_capability(cls, device_capability: Any) -> bool:
        return device_capability.major >= 8

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        batch = self._prefill_metadata
        out, lse = self._attend(q, k, v, batch, batch.query_start_loc, causal=True, out=out)
        return (out, lse.T.contiguous()) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = self._attend(q, k, v, chunk, chunk.cu_seq_lens, causal=False, out=out)
        return out, lse.T.contiguous()

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Any, key_starts: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        options |= {"scale": self.scale, "max_query_len": batch.max_query_len, "return_lse": True}
        return mla.prefill(q, k, v, batch.query_start_loc, key_starts, **options)
