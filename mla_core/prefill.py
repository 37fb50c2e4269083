"""Attention over keys and values that are already expanded for each head."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mla_core import checks, devices
from mla_core.kernels import tiles
from mla_core.kernels.hopper.prefill import HALF, ROWS, HopperConfig, hopper_prefill
from mla_core.kernels.launch import Launcher, constants, launch
from mla_core.kernels.portable.prefill import portable_prefill
from mla_core.kernels.rows import rows_of
from mla_core.reference import prefill as twin
from mla_core.tuning import prefill as tuning

MAX_KEY_WIDTH, MAX_VALUE_WIDTH = 384, 256
_NOT_FOR_HOPPER = (
    "prefill runs the slower portable kernel: the Hopper kernel needs key widths that are multiples of 32, up to 256, "
    "a value width of 64, 128 or 256, and tensors that start at a multiple of 16 bytes, with strides that are "
    "positive multiples of 16 elements and below 2^31"
)


def prefill(
    q: torch.Tensor,
    k: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    v: torch.Tensor,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    *,
    scale: float,
    max_query_len: int | None = None,
    causal: bool = True,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Ragged attention of `q`, `[T, H, D]`, over `k`, `[K, H, D]`, and `v`, `[K, H, V]`. Returns `[T, H, V]`.

    `k` may be a pair, `[K, H, D - E]` and `[K, E]`, whose second part all heads share. Request i has the queries
    from `query_starts[i]` to `query_starts[i + 1]`, and the keys likewise; `query_starts` begins with 0. Under
    `causal`, a request's last query sees all its keys, and each query before it one key fewer.

    `return_lse` adds the natural-log LSE, float32 `[T, H]`. A row that sees no key, or is past `query_starts[-1]`,
    is 0 with LSE -inf. The kernels need no `max_query_len`; `MLA_CHECK=1` holds the lengths to it.
    """
    own, rope = _check_operands(q, k, v)
    _check_starts(query_starts, key_starts, q, v, max_query_len)
    scale = checks.positive("scale", scale)
    checks.instance("causal", causal, bool)
    shape = (*q.shape[:2], v.shape[2])
    if out is None:
        out = q.new_empty(shape)
    else:
        checks.tensor("out", out, shape, checks.FLOATS, q.device)
        checks.writable("out", out)

    device = devices.describe(q.device)
    family = devices.family(device)
    if family == "torch":
        result, lse = twin.prefill(q, k, v, query_starts, key_starts, scale=scale, causal=causal)
        out.copy_(result)
        return (out, lse) if return_lse else out

    tokens, heads, width = q.shape
    requests, widths = query_starts.shape[0] - 1, (width, own.shape[2], v.shape[2])
    lse = q.new_empty((tokens, heads), dtype=torch.float32)
    cached_keys = tuning.cached_keys(width, v.shape[2])
    batch = tiles.Batch(query_starts, key_starts, requests, tokens, heads, int(causal), cached_keys)
    common = (rows_of(out), lse, scale * math.log2(math.e), *batch)
    hopper = None
    if family == "hopper" and lse.numel() and v.numel():  # TMA cannot describe an empty tensor.
        hopper = tuning.hopper(*widths) if all(map(_is_regular, (q, own, rope, v, out))) else None
        if hopper is None:
            warnings.warn(_NOT_FOR_HOPPER, stacklevel=2)
    if hopper:
        tickets, drawn = tiles.tile_count(tokens, requests, heads, ROWS.value), q.new_zeros(1, dtype=torch.int32)
        operands = (*_descriptors(q, own, rope, v, hopper), *common, tickets, drawn, constants(hopper))
        with Launcher(q.device, (hopper, widths, q.dtype, out.dtype, query_starts.dtype, key_starts.dtype)) as start:
            start(hopper_prefill, (device.processors, 1, 1), operands, num_warps=4, maxnreg=168)
    elif lse.numel():
        config = tuning.portable(device, *widths)
        grid = (tiles.tile_count(tokens, requests, heads, config.rows),)
        inputs = (rows_of(q), rows_of(own), None if rope is None else rows_of(rope), rows_of(v))
        options = {"num_warps": config.warps, "num_stages": config.stages}
        launch(portable_prefill, grid, q.device, *inputs, *common, constants(config), **options)
    return (out, lse) if return_lse else out


def check_width(name: str, width: int, most: int) -> None:
    if width % 16 or not 16 <= width <= most:
        raise ValueError(f"{name} is {width}; it must be a multiple of 16, from 16 to {most}")


def check_queries(q: torch.Tensor, heads: int | str = "heads", device: torch.device | None = None) -> None:
    checks.tensor("q", q, ("tokens", heads, "width"), checks.FLOATS, device)
    if q.dtype == torch.float32 and q.device.type != "cpu":
        raise TypeError(f"q is torch.float32 on {q.device}; a GPU takes bfloat16 or float16")
    check_width("the width of q", q.shape[2], MAX_KEY_WIDTH)


def _check_operands(
    q: torch.Tensor, k: torch.Tensor | tuple[torch.Tensor, torch.Tensor], v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the columns of `k` that are each head's own, and those that the heads share, as one head."""
    check_queries(q)
    _, heads, width = q.shape
    like_q = ((q.dtype,), q.device)
    checks.tensor("v", v, ("keys", heads, "width"), *like_q)
    check_width("the width of v", v.shape[2], MAX_VALUE_WIDTH)
    if not isinstance(k, tuple | list):
        checks.tensor("k", k, (v.shape[0], heads, width), *like_q)
        return k, None
    if len(k) != 2:
        raise ValueError(f"k has {len(k)} parts; it must be a tensor, or the pair (k_nope, k_rope)")
    own, rope = k
    checks.tensor("k[1]", rope, (v.shape[0], "rope_dim"), *like_q)
    if rope.shape[1]:
        check_width("the width of k[1]", rope.shape[1], width - 16)
    checks.tensor("k[0]", own, (v.shape[0], heads, width - rope.shape[1]), *like_q)
    return own, rope[:, None] if rope.shape[1] else None


def _check_starts(
    query_starts: torch.Tensor, key_starts: torch.Tensor, q: torch.Tensor, v: torch.Tensor, max_query_len: int | None
) -> None:
    checks.tensor("query_starts", query_starts, ("requests + 1",), checks.INDICES, q.device)
    if not query_starts.shape[0]:
        raise ValueError("query_starts is empty; it must have one entry more than there are requests")
    checks.tensor("key_starts", key_starts, query_starts.shape, checks.INDICES, q.device)
    if max_query_len is not None:
        checks.integer("max_query_len", max_query_len, 0)
    if checks.values_wanted(q.device):
        checks.within("query_starts[:1]", query_starts[:1], 0, 0)
        checks.within("query_starts", query_starts, 0, len(q))
        checks.within("key_starts", key_starts, 0, len(v))
        longest = len(q) if max_query_len is None else max_query_len
        checks.within("query_starts.diff()", query_starts.diff(), 0, longest)
        checks.within("key_starts.diff()", key_starts.diff(), 0, len(v))


def _is_regular(tensor: torch.Tensor | None) -> bool:
    """Whether TMA takes it, and Triton compiles the same kernel for it as for any other."""
    return tensor is None or (
        tensor.data_ptr() % 16 == 0 and all(0 < s < 2**31 and s % 16 == 0 for s in _strides(tensor))
    )


def _strides(tensor: torch.Tensor) -> tuple[int, int]:
    """Between tokens and between heads. The stride of a dimension of size 1 means nothing, and is replaced."""
    (tokens, heads, width), strides = tensor.shape, tensor.stride()
    return strides[0] if tokens > 1 else width, strides[1] if heads > 1 else width


def _descriptors(
    q: torch.Tensor, own: torch.Tensor, rope: torch.Tensor | None, v: torch.Tensor, config: HopperConfig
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
