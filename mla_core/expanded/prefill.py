"""Attention over keys and values that are already expanded for each head."""

from __future__ import annotations

from typing import Any

import torch
import triton

from mla_core.expanded import bind
from mla_core.kernels.prefill.operands import Operands
from mla_core.reference import prefill as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate
from mla_core.tuning import prefill as tuning

MAX_KEY_WIDTH, MAX_VALUE_WIDTH = 384, 256


@opaque(lambda q, v, **_: q.new_empty(*q.shape[:2], v.shape[2]))
@bound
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
    split_keys: bool = False,
) -> Any:
    """Ragged attention of `q`, `[T, H, D]`, over `k`, `[K, H, D]`, and `v`, `[K, H, V]`. Returns `[T, H, V]`.

    `k` may be a pair, `[K, H, D - E]` and `[K, E]`, whose second part all heads share. Request i has the queries
    from `query_starts[i]` to `query_starts[i + 1]`, and the keys likewise; `query_starts` begins with 0. Under
    `causal`, a request's last query sees all its keys, and each query before it one key fewer.

    `return_lse` adds the natural-log LSE, float32 `[T, H]`. A row that sees no key, or is past `query_starts[-1]`,
    is 0 with LSE -inf. The kernels need no `max_query_len`; `MLA_CHECK=1` holds the lengths to it.

    With `split_keys`, queries that are too few to fill the GPU divide their keys among its processors. A request's
    bits then depend on the size of its batch.
    """
    own, rope = check_operands(q, k, v)
    _check_starts(query_starts, key_starts, q, v, max_query_len)
    scale = checks.positive("scale", scale)
    checks.instance("causal", causal, bool)
    checks.instance("split_keys", split_keys, bool)
    shape = (*q.shape[:2], v.shape[2])
    if out is None:
        out = allocate(shape, q.dtype, q.device)
    else:
        checks.tensor("out", out, shape, checks.FLOATS, q.device)
        checks.writable("out", out)

    if devices.uses_reference(q.device):
        result, lse = reference.prefill(q, k, v, query_starts, key_starts, scale=scale, causal=causal)
        out.copy_(result)
        return (out, lse) if return_lse else out

    lse = allocate(shape[:2], torch.float32, q.device)
    if lse.numel():
        operands, mask = Operands(q, own, rope, v, out), bind.Mask(query_starts, key_starts, causal)
        if split_keys and (splits := _splits(q, v, len(query_starts) - 1, causal)) > 1:
            bind.attend_in_splits(operands, lse, mask, scale, splits)
        else:
            bind.attend(operands, lse, mask, scale)
    return (out, lse) if return_lse else out


def _splits(q: torch.Tensor, v: torch.Tensor, requests: int, causal: bool) -> int:
    """The lengths are on the device, so the requests are taken to be alike."""
    query_lens, key_lens = ([triton.cdiv(len(x), max(requests, 1))] * requests for x in (q, v))
    return tuning.splits(devices.describe(q.device), q.shape[1], query_lens, key_lens, causal)


def check_width(name: str, width: int, most: int) -> None:
    if not isinstance(width, int) or width % 16 or not 16 <= width <= most:
        raise ValueError(f"{name} is {width}; it must be a multiple of 16, from 16 to {most}")


def check_head_dims(head_dims: Any, rope_dim: int) -> None:
    if not isinstance(head_dims, tuple | list) or len(head_dims) != 2:
        raise TypeError(f"head_dims is {head_dims!r}; it must be the pair of a head's nope and value widths")
    check_width("head_dims[0]", head_dims[0], MAX_KEY_WIDTH - rope_dim)
    check_width("head_dims[1]", head_dims[1], MAX_VALUE_WIDTH)


def check_queries(q: torch.Tensor, heads: int | str = "heads", device: torch.device | None = None) -> None:
    checks.tensor("q", q, ("tokens", heads, "width"), checks.FLOATS, device)
    if q.dtype == torch.float32 and q.device.type != "cpu":
        raise TypeError(f"q is torch.float32 on {q.device}; a GPU takes bfloat16 or float16")
    check_width("the width of q", q.shape[2], MAX_KEY_WIDTH)


def check_operands(
    q: torch.Tensor, k: torch.Tensor | tuple[torch.Tensor, torch.Tensor], v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Checks the three. Returns the columns of `k` that are each head's own, and the shared ones as one head."""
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
