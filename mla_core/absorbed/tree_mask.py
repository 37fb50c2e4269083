"""From an engine's boolean mask over a tree of drafts to the bits that `build` takes."""

import torch
import triton

from mla_core.kernels.cache.indices import BITS, pack_rows
from mla_core.reference import tree_mask as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate, launch
from mla_core.tuning import copying


@opaque(lambda mask: mask.new_empty(mask.shape[0], dtype=torch.int64))
@bound
def pack_tree_mask(mask: torch.Tensor) -> torch.Tensor:
    """A new int64 `[T]` whose bit j is `mask[token, j]`. One launch and no sync.

    `mask` is boolean, `[T, N]` with N up to 64, and says whether a token sees its own request's new token j.
    """
    checks.tensor("mask", mask, ("tokens", "new tokens of a request"), (torch.bool,))
    tokens, width = mask.shape
    if width > BITS.value:
        raise ValueError(f"mask has {width} columns; it must have at most {BITS.value}, one for each token of a tree")

    if devices.uses_reference(mask.device):
        return reference.pack_tree_mask(mask)
    packed = allocate((tokens,), torch.int64, mask.device)
    if tokens:
        grid = (triton.cdiv(tokens, copying.MASK_TOKENS),)
        operands = (mask.view(torch.uint8), mask.stride(0), packed, tokens, width)
        launch(pack_rows, grid, mask.device, *operands, copying.MASK_TOKENS)
    return packed
