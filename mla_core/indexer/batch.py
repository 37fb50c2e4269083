"""What `score_keys` and `select_keys` share: their arguments, and the launch that scores."""

from typing import Any, NamedTuple

import torch
import triton

from mla_core.indexer.pages import check_cache, pool_of
from mla_core.indexer.quantise import MAX_TOKENS, check_query
from mla_core.kernels.common.rows import rows_of
from mla_core.kernels.indexer.plan import Wave
from mla_core.runtime import checks, devices
from mla_core.runtime.checks import FP8, MAX_LENGTH
from mla_core.runtime.launch import constants, launch
from mla_core.tuning import indexer as tuning
from mla_core.tuning.indexer import Grid


class Batch(NamedTuple):
    q: torch.Tensor
    weights: torch.Tensor
    index_cache: torch.Tensor
    page_table: torch.Tensor
    kv_lens: torch.Tensor
    query_starts: torch.Tensor
    max_query_len: int

    @property
    def max_length(self) -> int:
        """What a row of the page table can hold."""
        return min(self.page_table.shape[1] * self.index_cache.shape[1], MAX_LENGTH)

    def check(self) -> None:
        check_query(self.q, self.weights, (FP8,), (torch.float32,))
        check_cache(self.index_cache)
        if self.index_cache.device != (device := self.q.device):
            raise ValueError(f"index_cache is on {self.index_cache.device}; it must be on {device}, as q is")
        size = checks.requests(self.page_table, self.kv_lens, self.query_starts, self.max_query_len, device)
        checks.integer("page_table's request count", size, 0, MAX_TOKENS)

    def check_values(self, max_length: int) -> None:
        pages, page_size, _ = self.index_cache.shape
        checks.within("kv_lens", self.kv_lens, 0, max_length)
        checks.within("query_starts (bounded by q's tokens)", self.query_starts, 0, len(self.q))
        checks.within("query_starts.diff() (bounded by max_query_len)", self.query_starts.diff(), 0, self.max_query_len)
        first_key = torch.arange(self.page_table.shape[1], device=self.q.device) * page_size
        checks.within("page_table", self.page_table[first_key < self.kv_lens[:, None]], 0, pages - 1)

    def score(self, kernel: Any, grid: Grid, wave: range, max_length: int, *results: Any) -> None:
        """Launches one of the two kernels that score keys. They differ only in where their `results` go."""
        q, weights, index_cache, page_table, kv_lens, query_starts, max_query_len = self
        gpu = devices.describe(q.device)
        config = tuning.scoring(gpu, q.shape[1])
        varying = Wave(
            weights, weights.stride(0), page_table, page_table.stride(0), len(index_cache), kv_lens, query_starts,
            len(kv_lens), len(q), min(max_query_len, len(q)), max_length, wave.start, wave.stop, grid.share,
        )  # fmt: skip
        operands = (*varying, rows_of(q), pool_of(index_cache), constants(config), *results)
        options = gpu.options(config.warps, config.registers)
        launch(kernel, (triton.cdiv(len(wave), grid.share), grid.parts), q.device, *operands, **options)
