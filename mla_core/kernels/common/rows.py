"""A `[tokens, heads, width]` tensor with any strides but the last, as kernels take it."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mla_core.runtime.launch import operand


class Rows(NamedTuple):
    base: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor


def rows_of(tensor: torch.Tensor) -> Rows:
    """A tensor as its base and strides. One of `[tokens, width]` counts as one head."""
    sizes, strides = tensor.shape, tensor.stride()
    # A stride that leads nowhere may be anything, and Triton would compile again for an odd one.
    token_stride = strides[0] if sizes[0] > 1 and sizes[-1] else 0
    head_stride = strides[1] if len(sizes) == 3 and sizes[1] > 1 and sizes[-1] else 0
    return Rows(operand(tensor), token_stride, head_stride)


def is_regular(*operands: Rows) -> bool:
    """Whether Triton knows that every row can be copied 16 bytes at a time, and every stride has 32 bits."""
    addresses = strides = 0
    for base, token_stride, head_stride in operands:
        addresses, strides = addresses | base.data_ptr(), strides | token_stride | head_stride
    return (addresses | strides) % 16 == 0 and strides < 1 << 31


@triton.jit
def row_start(rows: Rows, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Both offsets need 64 bits: in a head-major tensor the head's is the large one."""
    return rows.base + (token.to(tl.int64) * rows.token_stride + head.to(tl.int64) * rows.head_stride)
