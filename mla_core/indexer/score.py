"""The indexer's scores, for a caller that selects by a rule of its own."""

import torch

from mla_core.indexer.batch import Batch
from mla_core.kernels.indexer.score import score_rows
from mla_core.reference import indexer as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import MAX_LENGTH
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate
from mla_core.tuning import indexer as tuning


def _nothing_seen(
    q: torch.Tensor, index_cache: torch.Tensor, page_table: torch.Tensor, out: torch.Tensor | None = None, **_: object
) -> torch.Tensor:
    if out is not None:
        return out
    width = min(page_table.shape[1] * index_cache.shape[1], MAX_LENGTH)
    return torch.full((q.shape[0], width), -torch.inf, dtype=torch.float32, device=q.device)


@opaque(_nothing_seen)
@bound
def score_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    index_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    query_starts: torch.Tensor,
    max_query_len: int,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Float32 `[T, positions]`: for each key that a token sees, the sum over heads of `weight * relu(q . key)`.

    The arguments are those of `select_keys`. A new result is as wide as the table, and -inf where a token sees no key.
    `out` need only be as wide as the longest request, and keeps what it held there.
    """
    batch = Batch(q, weights, index_cache, page_table, kv_lens, query_starts, max_query_len)
    batch.check()
    tokens, device, width = len(q), q.device, batch.max_length
    if out is not None:
        checks.tensor("out", out, (tokens, "positions"), (torch.float32,), device)
        checks.integer("the width of out", width := out.shape[1], 0, MAX_LENGTH)
        checks.writable("out", out)
    max_length = min(width, batch.max_length)
    if checks.values_wanted(device):
        batch.check_values(max_length)

    if devices.uses_reference(device):
        return reference.score_keys(*batch, out=_nothing_seen(q, index_cache, page_table, out))
    scores = allocate((tokens, width), torch.float32, device) if out is None else out
    if scores.numel():
        grid = tuning.score_grid(devices.describe(device), q.shape[1], tokens, max_query_len, max_length)
        batch.score(score_rows, grid, range(tokens), max_length, scores, scores.stride(0), width, int(out is None))
    return scores
