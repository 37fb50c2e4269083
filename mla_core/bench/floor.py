"""A kernel that reads each live page once and computes nothing: the time that memory alone takes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mla_core.bench.batch import Batch
from mla_core.bench.cells import Contestant
from mla_core.runtime.launch import launch

PARTS = 9  # Programs for each page: a ninth of 64 tokens of 576 is a power of two.


@triton.jit
def _read_pages(words: tl.tensor, pages: tl.tensor, sink: tl.tensor, PARTS: tl.constexpr, WORDS: tl.constexpr) -> None:
    part = tl.load(pages + tl.program_id(0) // PARTS).to(tl.int64) * PARTS + tl.program_id(0) % PARTS
    largest = tl.max(tl.load(words + part * WORDS + tl.arange(0, WORDS)))
    tl.store(sink, largest, largest == 0x5EED)  # Keeps the loads alive and almost never writes.


def read_floor(batch: Batch) -> Contestant:
    sink = torch.zeros(1, dtype=torch.int32, device=batch.device)
    grid = (len(batch.live_pages) * PARTS,)

    def read(layer: int) -> None:
        words = batch.cache(layer).storage.flatten(1).view(torch.int32)
        launch(_read_pages, grid, batch.device, words, batch.live_pages, sink, PARTS, words.shape[1] // PARTS)

    return Contestant("floor", "floor", read, len(batch.caches), error=None)
