"""What vLLM's own backend TRITON_MLA needs on a CPU, over a cache of the model's dtype, to stand beside ours."""

from typing import Any

import torch
from vllm import _custom_ops


def install() -> None:
    from vllm.v1.attention.backends.mla import triton_mla

    _custom_ops.concat_and_cache_mla = _write_keys
    triton_mla.decode_attention_fwd = _decode  # Its kernel takes the interpreter half a second a call.


def _write_keys(
    latent: torch.Tensor, k_rope: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, **unused: Any
) -> None:
    tokens, page_size = (slots >= 0).nonzero()[:, 0], cache.shape[1]
    cache[slots[tokens] // page_size, slots[tokens] % page_size] = torch.cat([latent, k_rope], 1)[tokens]


def _decode(*arguments: Any, **unused: Any) -> None:
    q, cache, _, out, _, table, lengths, _, _, scale, _ = arguments
    for query, result, pages, length in zip(q, out, table, lengths, strict=False):
        keys = cache[pages].flatten(0, 2)[:length].float()
        result.copy_((query.float() @ keys.T * scale).softmax(-1) @ keys[:, : out.shape[2]])
