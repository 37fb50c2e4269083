"""Expanded attention, and the page lookup of `extend`."""

from itertools import pairwise

import torch

from mla_core.reference import as_a_kernel
from mla_core.reference.cache import slots_of
from mla_core.reference.offsets import requests
from mla_core.reference.softmax import blocks, softmax


@as_a_kernel()
def prefill(
    q: torch.Tensor,
    k: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    v: torch.Tensor,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    *,
    scale: float,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE, in float32. A request with an offset out of range is NaN."""
    if not isinstance(k, torch.Tensor):
        k = torch.cat([k[0], k[1][:, None].expand(-1, q.shape[1], -1)], -1)
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float32)
    lse = out.new_full(q.shape[:2], -torch.inf)
    for (rows, valid), keys in zip(requests(query_starts, len(q)), _ranges(key_starts), strict=False):
        if valid and 0 <= keys.start <= keys.stop <= len(v):
            out[rows], lse[rows] = _attend(q[rows].float(), k[keys].float(), v[keys].float(), scale, causal)
        else:
            out[rows] = lse[rows] = torch.nan
    return out, lse


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    (tokens, heads, _), key = q.shape, torch.arange(len(k), device=q.device)
    last_seen = len(k) - tokens + torch.arange(tokens, device=q.device)
    out, lse = q.new_empty(tokens, heads, v.shape[2]), q.new_empty(tokens, heads)
    for rows in blocks(tokens, heads * len(k)):
        seen = (key <= last_seen[rows, None, None]) | (not causal)
        probs, lse[rows] = softmax(torch.einsum("thd,khd->thk", q[rows], k) * scale, seen)
        out[rows] = torch.einsum("thk,khd->thd", probs, v)
    return out, lse


def find_slots(
    page_table: torch.Tensor, page_size: int, owners: torch.Tensor, positions: torch.Tensor, starts: torch.Tensor
) -> torch.Tensor:
    """The slots of runs of keys, end to end. Run i begins at `positions[i]` of request `owners[i]`."""
    runs = []
    for request, first, keys in zip(owners.tolist(), positions.tolist(), _ranges(starts), strict=True):
        position = first + torch.arange(keys.stop - keys.start, device=page_table.device)
        runs.append(slots_of(page_table[request], position, page_size))
    return torch.cat(runs)


def _ranges(starts: torch.Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(starts.tolist())]
