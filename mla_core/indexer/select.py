"""Each token's best keys, by the indexer's scores."""

import torch

from mla_core.indexer.batch import Batch
from mla_core.kernels.indexer.histogram import BINS
from mla_core.kernels.indexer.radix import LEVELS
from mla_core.kernels.indexer.select import (
    MAX_PARTS,
    RECORD,
    Lists,
    SelectConfig,
    count_ranks,
    fill_lists,
    write_selection,
)
from mla_core.reference import indexer as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate, constants, launch
from mla_core.tuning import indexer as tuning


def _empty_selection(q: torch.Tensor, top_k: int, **_: object) -> torch.Tensor:
    return allocate((q.shape[0], top_k), torch.int32, q.device)


@opaque(_empty_selection)
@bound
def select_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    index_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    query_starts: torch.Tensor,
    max_query_len: int,
    *,
    top_k: int,
) -> torch.Tensor:
    """Int32 `[T, top_k]`: the positions in its request of each token's best keys, ascending, and then -1.

    `q` is FP8 `[T, H, 128]`, `weights` float32 `[T, H]` and `index_cache` uint8 `[pages, page_size, 132]`. The batch is
    described as for `MetadataBuilder.build`, and is causal. Of equal scores the lower position wins. The row of a token
    that sees a NaN score, or whose request has a value out of range, is -2 throughout.
    """
    batch = Batch(q, weights, index_cache, page_table, kv_lens, query_starts, max_query_len)
    batch.check()
    checks.integer("top_k", top_k, 1, tuning.MAX_TOP_K)
    if checks.values_wanted(q.device):
        batch.check_values(batch.max_length)

    if devices.uses_reference(q.device):
        return reference.select_keys(*batch, top_k=top_k)
    out = _empty_selection(q, top_k)
    if len(q):
        _select(batch, tuning.selection(top_k), out)
    return out


def _select(batch: Batch, config: SelectConfig, out: torch.Tensor) -> None:
    """In waves of a bounded number of tokens, which use one scratch in turn."""
    (tokens, heads, _), device = batch.q.shape, out.device
    gpu = devices.describe(device)
    grid = tuning.select_grid(gpu, heads, tokens, batch.max_query_len, batch.max_length)
    scratch = *_empty_scratch(tokens, config, device), constants(config)
    options = gpu.options(config.warps)
    for first in range(0, tokens, grid.rows):
        wave = range(first, min(first + grid.rows, tokens))
        batch.score(fill_lists, grid, wave, batch.max_length, *scratch)
        for level in range(LEVELS.value):
            launch(count_ranks, (len(wave), grid.parts), device, *scratch, level, **options)
        launch(write_selection, (len(wave), grid.parts), device, *scratch, out, first, **options)


def _empty_scratch(tokens: int, config: SelectConfig, device: torch.device) -> tuple[torch.Tensor, Lists]:
    """Enough for any grid, so that an engine which has measured its largest batch has seen the most."""
    rows, lists = min(tokens, tuning.MAX_LISTS), min(tokens * MAX_PARTS.value, tuning.MAX_LISTS)
    return allocate((rows, RECORD.value), torch.int32, device), Lists(
        ranks=allocate((lists, config.room + config.segment), torch.uint32, device),
        positions=allocate((lists, config.room), torch.int32, device),
        places=allocate((lists, 2, BINS.value), torch.int32, device),
        totals=allocate((rows, LEVELS.value, BINS.value), torch.int32, device),
    )
