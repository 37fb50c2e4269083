"""The CUDA kernels that vLLM's sparse indexer calls, in torch. The indexer itself, and its metadata, stay vLLM's.

A page of the indexer's cache holds its tokens' FP8 keys, and after them a float32 scale for each.
"""

import functools
import os
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers import indexer_topk, sparse_attn_indexer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla import index_group, sparse_utils

FP8 = torch.float8_e4m3fn
TRITON_FIND_ROWS = sparse_utils._CONVERT_REQ_INDEX_TO_GLOBAL_INDEX_KERNEL
Pair = tuple[torch.Tensor, torch.Tensor]


def install() -> None:
    layer = sparse_attn_indexer.SparseAttnIndexer
    layer.forward_cpu = layer.forward_cuda
    deepseek_v2.per_token_group_quant_fp8 = quantise
    _custom_ops.indexer_k_quant_and_cache = write_keys
    _custom_ops.cp_gather_indexer_k_quant_cache = gather_keys
    sparse_attn_indexer.fp8_fp4_mqa_logits = score_gathered
    sparse_attn_indexer.fp8_fp4_paged_mqa_logits = score_paged
    indexer_topk.SparseIndexerTopk.forward_prefill = select_for_prefill
    indexer_topk.SparseIndexerTopk.resolve_backend = lambda *unused: "torch"
    index_group.current_stream = lambda: torch.accelerator.current_stream()  # The CPU worker's, which can wait.
    sparse_utils._CONVERT_REQ_INDEX_TO_GLOBAL_INDEX_KERNEL = find_rows
    # On CUDA these models have a layer of their own, which lets ranks share out a prefill's tokens.
    wrapper = deepseek_v2.MultiHeadLatentAttentionWrapper
    deepseek_v2.MultiHeadLatentAttentionWrapper = functools.partial(wrapper, shardq_eligible=True)


def quantise(rows: torch.Tensor, *unused: Any, **also_unused: Any) -> Pair:
    scales = (rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (rows / scales).to(FP8), scales


def write_keys(keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, *unused: Any) -> None:
    values, scales = quantise(keys[slots >= 0])
    where = slots[slots >= 0] // cache.shape[1], slots[slots >= 0] % cache.shape[1]
    stored_values, stored_scales = _parts(cache)
    stored_values[where], stored_scales[where] = values.view(torch.uint8), scales.view(torch.uint8)


def gather_keys(
    cache: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, table: torch.Tensor, starts: torch.Tensor
) -> None:
    for pages, start, end in zip(table, starts[:-1], starts[1:], strict=True):
        for gathered, stored in zip((values, scales), _parts(cache), strict=True):
            gathered.view(torch.uint8)[start:end] = stored[pages].flatten(0, 1)[: end - start]


def score_gathered(
    q: Pair, keys: Pair, weights: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, width: int, **unused: Any
) -> torch.Tensor:
    """A token's row begins with its request's first key."""
    columns = (starts[:, None] + torch.arange(width, device=starts.device)).clamp(max=len(keys[0]) - 1)
    return _score(q[0], keys[0].float() * keys[1][:, None], weights).gather(1, columns)


def score_paged(
    q: Pair, cache: torch.Tensor, weights: torch.Tensor, lengths: Any, table: torch.Tensor, *unused: Any, **options: Any
) -> torch.Tensor:
    values, scales = (stored[table].flatten(1, 2) for stored in _parts(cache.squeeze(2)))
    keys = values.view(FP8).float() * scales.view(torch.float32)
    return _score(q[0], keys[:, None], weights.unflatten(0, q[0].shape[:2])).flatten(0, 1)


def select_for_prefill(
    selector: Any, scores: torch.Tensor, starts: None, ends: torch.Tensor, out: torch.Tensor, top_k: int
) -> None:
    selector(torch.nn.functional.pad(scores, (0, top_k)), ends, 1, out, top_k, scores.shape[1])


def find_rows(*tensors: torch.Tensor, **sizes: int) -> None:
    """vLLM's kernel takes the interpreter a program for each token, so an engine on the references is spared it."""
    if os.environ.get("MLA_KERNELS") != "torch":
        return TRITON_FIND_ROWS(*tensors, **sizes)
    requests, table, positions, rows, counts = tensors[:5]
    positions, page_size = positions.sort(descending=True).values, sizes["BLOCK_SIZE"]
    pages = table[requests[:, None], positions // page_size]
    rows.copy_(torch.where(positions < 0, -1, pages * sizes["BLOCK_STRIDE_ROWS"] + positions % page_size))
    counts.copy_((positions >= 0).sum(1))


def _parts(cache: torch.Tensor) -> Pair:
    pages, page_size, width = cache.shape
    values, scales = cache.view(pages, -1).split([page_size * (width - 4), page_size * 4], 1)
    return values.unflatten(1, (page_size, -1)), scales.unflatten(1, (page_size, -1))


def _score(q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return ((q.float() @ keys.mT).relu() * weights[..., None]).sum(-2)
