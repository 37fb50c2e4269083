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
        starts = self._prefill_metadata.query_start_loc
        out, lse = mla.prefill(q, k, v, starts, starts, scale=self.scale, out=out, return_lse=True)
        return (out, lse.T.contiguous()) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        starts = chunk.query_start_loc, chunk.cu_seq_lens
        out, lse = mla.prefill(q, k, v, *starts, scale=self.scale, causal=False, out=out, return_lse=True)
        return out, lse.T.contiguous()
