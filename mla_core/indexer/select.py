"""Each token's best keys, by the indexer's scores."""

import torch

from mla_core.indexer.batch import Batch, Waves
from mla_core.kernels.indexer.radix import BINS, LEVELS
from mla_core.kernels.indexer.select import Lists, SelectConfig, count_ranks, fill_lists, write_selection
from mla_core.reference import indexer as reference
from mla_core.runtime import checks, devices
from mla_core.runtime.binding import bound
from mla_core.runtime.compile import opaque
from mla_core.runtime.launch import allocate, constants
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
        waves, config = Waves(batch, batch.max_length), tuning.selection(top_k)
        lists = _empty_lists(waves.rows, waves.parts, config, q.device), constants(config)
        for wave in waves.planned():
            waves.score(fill_lists, wave, *lists)
            for level in range(LEVELS.value):
                waves.launch(count_ranks, wave, waves.plan, *lists, level, num_warps=config.warps)
            waves.launch(write_selection, wave, waves.plan, *lists, out, wave.start, num_warps=config.warps)
    return out


def _empty_lists(rows: int, parts: int, config: SelectConfig, device: torch.device) -> Lists:
    return Lists(
        scores=allocate((rows, parts, config.room + config.segment), torch.float32, device),
        positions=allocate((rows, parts, config.room), torch.int32, device),
        tallies=allocate((rows, parts, LEVELS.value, BINS.value), torch.int32, device),
        totals=allocate((rows, LEVELS.value, BINS.value), torch.int32, device),
    )
