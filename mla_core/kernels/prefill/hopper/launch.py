"""The host's side of the Hopper prefill kernel."""

import functools

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mla_core.kernels.common.rows import is_regular, rows_of
from mla_core.kernels.prefill.hopper.kernel import hopper_prefill
from mla_core.kernels.prefill.hopper.shared import ATTENDER_WARPS, HALF, HopperPrefillConfig
from mla_core.kernels.prefill.operands import Operands
from mla_core.kernels.prefill.schedule import PrefillBatch
from mla_core.runtime.launch import constants, launch

NEEDS = (
    "the Hopper kernel needs key widths that are multiples of 32, up to 256, a value width of 64, 128 or 256, and "
    "tensors that start at a multiple of 16 bytes, with strides that are positive multiples of 16 elements "
    "and below 2^31"
)


def takes(operands: Operands) -> bool:
    """Whether TMA can describe them. It takes no empty tensor, and no stride of 0."""
    tensors = [tensor for tensor in operands if tensor is not None]
    return is_regular(*map(rows_of, tensors)) and all(0 not in (*t.shape, *_strides(t)) for t in tensors)


def attend(
    workers: int, batch: PrefillBatch, operands: Operands, lse: torch.Tensor, scale: float, config: HopperPrefillConfig
) -> None:
    arguments = (*_descriptors(*operands[:4], config), rows_of(operands.out), lse, scale, *batch, constants(config))
    options = {"num_warps": ATTENDER_WARPS.value, "maxnreg": config.registers_at_entry, "launch_pdl": True}
    launch(hopper_prefill, (workers,), lse.device, *arguments, **options)


def _strides(tensor: torch.Tensor) -> tuple[int, int]:
    """The strides of tokens and of heads for TMA. That of a dimension of size 1 means nothing, and is replaced."""
    (tokens, heads, width), strides = tensor.shape, tensor.stride()
    return strides[0] if tokens > 1 else width, strides[1] if heads > 1 else width


def _descriptors(
    q: torch.Tensor, own: torch.Tensor, rope: torch.Tensor | None, v: torch.Tensor, config: HopperPrefillConfig
) -> tuple[TensorDescriptor | None, ...]:
    def by_head(tensor: torch.Tensor, rows: int) -> TensorDescriptor:
        (tokens, heads, width), (token_stride, head_stride) = tensor.shape, _strides(tensor)
        return _describe(tensor, [heads, tokens, width], [head_stride, token_stride, 1], (1, rows, config.block_width))

    # Two dimensions step through the keys: to a request's first, then on from there. TMA checks each against its
    # own bounds, so what lies before the request reads as 0.
    (keys, heads, width), (key_stride, head_stride) = v.shape, _strides(v)
    values = _describe(
        v, [keys, heads, keys, width], [key_stride, head_stride, key_stride, 1], (1, 1, config.keys, width)
    )
    return (
        by_head(q, HALF.value),
        by_head(own, config.keys),
        None if rope is None else by_head(rope, config.keys),
        values,
    )


def _describe(tensor: torch.Tensor, shape: list[int], strides: list[int], block: tuple[int, ...]) -> TensorDescriptor:
    return TensorDescriptor(tensor, shape, strides, list(block), _layout(block))


@functools.cache
def _layout(block: tuple[int, ...]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), gl.bfloat16)  # Only the element's size matters.
