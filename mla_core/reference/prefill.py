"""The references of `prefill` and of the page lookup in `extend`."""

from itertools import pairwise

import torch

from mla_core.reference import as_a_kernel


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
    """The output and the LSE, in float32."""
    if not isinstance(k, torch.Tensor):
        k = torch.cat([k[0], k[1][:, None].expand(-1, q.shape[1], -1)], -1)
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float32)
    lse = out.new_full(q.shape[:2], -torch.inf)
    for rows, keys in zip(_ranges(query_starts), _ranges(key_starts), strict=True):
        scores = torch.einsum("thd,khd->htk", q[rows].float(), k[keys].float()) * scale
        _, tokens, length = scores.shape
        seen = torch.ones(tokens, length, dtype=torch.bool, device=q.device)
        seen = seen.tril(length - tokens) if causal else seen
        scores.masked_fill_(~seen, -torch.inf)
        weights = scores.softmax(-1).where(seen, 0)
        out[rows] = torch.einsum("htk,khd->thd", weights, v[keys].float())
        lse[rows] = scores.logsumexp(-1).T
    return out, lse


def find_slots(
    page_table: torch.Tensor, page_size: int, requests: torch.Tensor, positions: torch.Tensor, starts: torch.Tensor
) -> torch.Tensor:
    """The slots of runs of keys, end to end. Run i begins at `positions[i]` of `requests[i]`."""
    runs = []
    for request, first, keys in zip(requests.tolist(), positions.tolist(), _ranges(starts), strict=True):
        position = first + torch.arange(keys.stop - keys.start, device=page_table.device)
        runs.append(page_table[request, position // page_size].long() * page_size + position % page_size)
    return torch.cat(runs)


def _ranges(starts: torch.Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(starts.tolist())]
