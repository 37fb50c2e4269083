"""Stand-ins for what vLLM's context parallelism, micro-batches and data-parallel experts need of a GPU."""

import contextlib
from typing import Any

import torch
from vllm import _custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.utils import torch_utils
from vllm.v1.attention.ops import dcp
from vllm.v1.worker.gpu import ubatch_utils


def allow_context_parallelism() -> None:
    all_gather = CpuCommunicator.all_gather  # Gloo does not know FP8.
    CpuCommunicator.all_gather = lambda self, x, dim: all_gather(self, x.contiguous().view(torch.uint8), dim).view(
        x.dtype
    )
    _custom_ops.cp_gather_cache = _custom_ops.gather_and_maybe_dequant_cache = _gather_prefixes
    dcp.correct_attn_out = _weigh_share


def allow_micro_batches() -> None:
    """Each one's thread selects a device, keeps track of its streams and sets processors aside."""
    torch.accelerator.set_device_index = lambda device: None
    torch.cuda.set_stream = lambda stream: setattr(torch_utils._current_stream_tls, "value", stream)
    torch.cuda.set_stream(torch.cuda.Stream())
    ubatch_utils.create_sm_control_context = contextlib.nullcontext


def allow_data_parallel_experts() -> None:
    """The ranks pool their tokens, of which each has another number."""
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather_tokens, _sum_own_tokens


def _gather_tokens(self: Any, tensors: list[torch.Tensor], dim: int, sizes: list[int]) -> list[torch.Tensor]:
    ranks: list[Any] = [None] * self.world_size
    torch.distributed.all_gather_object(ranks, tensors, group=self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]


def _sum_own_tokens(self: Any, tensor: torch.Tensor, dim: int, sizes: list[int]) -> torch.Tensor:
    torch.distributed.all_reduce(tensor, group=self.cpu_group)
    return tensor.split(sizes, dim)[self.rank_in_group]


def _gather_prefixes(
    src_cache: torch.Tensor,
    dst: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    seq_starts: torch.Tensor,
    scale: torch.Tensor | float = 1.0,
    **unused: Any,
) -> None:
    page_size = src_cache.shape[1]
    for pages, first, begin, end in zip(block_table, seq_starts, cu_seq_lens, cu_seq_lens[1:], strict=False):
        positions = first + torch.arange(int(end - begin))
        dst[begin:end] = src_cache[pages[positions // page_size], positions % page_size].float() * scale


def _weigh_share(
    out: torch.Tensor, lses: torch.Tensor, rank: int, context: Any, is_lse_base_on_e: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's part of the merged result."""
    assert is_lse_base_on_e
    return out * lses.softmax(0)[rank, ..., None].nan_to_num(), lses.logsumexp(0)
