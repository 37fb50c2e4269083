"""What `score_keys` and `select_keys` share: their arguments, and the waves in which their tokens go."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton

from mla_core.indexer.pages import check_cache, pool_of
from mla_core.indexer.quantise import MAX_TOKENS, check_query
from mla_core.kernels.common.rows import rows_of
from mla_core.kernels.indexer.plan import RECORD, plan_tokens
from mla_core.kernels.indexer.score import Wave
from mla_core.runtime import checks, devices
from mla_core.runtime.checks import FP8, MAX_LENGTH
from mla_core.runtime.launch import allocate, constants, launch
from mla_core.tuning import indexer as tuning
from mla_core.tuning.indexer import PLANNED_TOKENS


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


class Waves:
    """Launches a batch's kernels, for a bounded number of its tokens at a time. All waves use one plan in turn."""

    def __init__(self, batch: Batch, max_length: int) -> None:
        self._batch, self._max_length, self._device = batch, max_length, batch.q.device
        gpu, (tokens, heads, _) = devices.describe(self._device), batch.q.shape
        self._overlap = gpu.overlap
        self._config = tuning.scoring(gpu, heads)
        self.rows, self.parts = tuning.grid(gpu, self._config, tokens, max_length)
        self.plan = allocate((self.rows, RECORD.value), torch.int32, self._device)

    def planned(self) -> Iterator[range]:
        """Plans each wave in turn, and yields its tokens."""
        batch, tokens = self._batch, len(self._batch.q)
        bounds = (len(batch.kv_lens), tokens, min(batch.max_query_len, tokens), self._max_length)
        for first in range(0, tokens, self.rows):
            wave = range(first, min(first + self.rows, tokens))
            operands = (self.plan, batch.kv_lens, batch.query_starts, *bounds, first, len(wave), self.parts)
            grid = (triton.cdiv(len(wave), PLANNED_TOKENS),)
            launch(plan_tokens, grid, self._device, *operands, constants(self._config), PLANNED_TOKENS, **self._overlap)
            yield wave

    def score(self, kernel: Any, wave: range, *results: Any) -> None:
        """Launches one of the two kernels that score keys. They differ only in where their `results` go."""
        (q, weights, index_cache, page_table, *_), config = self._batch, self._config
        varying = Wave(weights, weights.stride(0), page_table, page_table.stride(0), len(index_cache), wave.start)
        operands = (*varying, rows_of(q), pool_of(index_cache), self.plan, constants(config), *results)
        limit = {"maxnreg": config.registers} if config.registers else {}
        self.launch(kernel, wave, *operands, num_warps=config.warps, **limit)

    def launch(self, kernel: Any, wave: range, *operands: Any, **options: Any) -> None:
        """With a program for each part of each token's keys."""
        launch(kernel, (len(wave), self.parts), self._device, *operands, **options, **self._overlap)
