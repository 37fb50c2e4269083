"""Cuts a step's cached prefixes into the chunks that `extend` expands one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton

from mla_core.formats.spec import CacheSpec
from mla_core.runtime import checks, devices
from mla_core.runtime.checks import MAX_LENGTH
from mla_core.tuning import prefill as tuning

Lengths = Sequence[int] | torch.Tensor
MAX_CHUNK_TOKENS = 1 << 24


class Chunk(NamedTuple):
    """Runs of cached keys that are expanded together. To `prefill`, each run is a request."""

    keys: int
    longest: int
    key_starts: torch.Tensor
    positions: torch.Tensor  # Of each run's first key in its request.


class Group(NamedTuple):
    """Neighbouring requests whose prefixes make one chunk, or one request whose prefix makes several.

    Too few queries would leave the GPU idle, so a request's keys in a chunk are cut into `splits` runs, and the
    queries are repeated as often. Runs go by split, then by request.
    """

    rows: slice
    splits: int
    query_starts: torch.Tensor
    requests: torch.Tensor  # Of each run.
    chunks: list[Chunk]


class ExtendPlan:
    """One step's extends, cut into chunks of at most `chunk_tokens` cached keys. Every layer reuses it.

    `query_lens` and `prefix_lens` are on the host; a prefix does not count the new tokens, and may be empty.
    `page_table`, `[requests, pages]`, is on the device, and is read when `extend` runs.
    """

    def __init__(
        self,
        spec: CacheSpec,
        page_table: torch.Tensor,
        query_lens: Lengths,
        prefix_lens: Lengths,
        *,
        heads: int,
        chunk_tokens: int | None = None,
    ) -> None:
        checks.instance("spec", spec, CacheSpec)
        checks.integer("heads", heads, 1)
        chunk_tokens = tuning.chunk_tokens(heads) if chunk_tokens is None else chunk_tokens
        checks.integer("chunk_tokens", chunk_tokens, 1, MAX_CHUNK_TOKENS)
        query_lens, prefix_lens = check_lengths(page_table, query_lens, prefix_lens)
        if (longest := max(prefix_lens, default=0)) > page_table.shape[1] * spec.page_size:
            pages = triton.cdiv(longest, spec.page_size)
            raise ValueError(
                f"page_table has {page_table.shape[1]} columns; a prefix of {longest} tokens needs {pages}"
            )
        self._spec, self._heads, self._page_table = spec, heads, page_table
        self._prefix_lens = [prefix if new else 0 for new, prefix in zip(query_lens, prefix_lens, strict=True)]
        self._starts = [0, *accumulate(query_lens)]
        self._query_starts = upload(self._starts, page_table.device)
        self._groups = [
            self._group(requests, query_lens[requests.start : requests.stop], chunk_tokens)
            for requests in _pack(self._prefix_lens, chunk_tokens)
        ]

    def _check_pages(self, pool_pages: int) -> None:
        for pages, prefix in zip(self._page_table, self._prefix_lens, strict=True):
            checks.within("page_table", pages[: triton.cdiv(prefix, self._spec.page_size)], 0, pool_pages - 1)

    def _group(self, requests: range, query_lens: list[int], chunk_tokens: int) -> Group:
        device, prefix_lens = self._page_table.device, self._prefix_lens[requests.start : requests.stop]
        splits = tuning.splits(devices.describe(device), self._heads, query_lens, min(max(prefix_lens), chunk_tokens))
        sizes, table = [], [[0, *accumulate(query_lens * splits)], [*requests] * splits + [0]]
        for first in range(0, prefix_lens[0], chunk_tokens):
            counts = [min(prefix - first, chunk_tokens) for prefix in prefix_lens]
            cuts = [(n * split // splits, n * (split + 1) // splits) for split in range(splits) for n in counts]
            lengths = [end - begin for begin, end in cuts]
            sizes.append((sum(lengths), max(lengths)))
            table += [0, *accumulate(lengths)], [first + begin for begin, _ in cuts] + [0]
        query_starts, owners, *rest = upload(table, device)
        chunks = [Chunk(*size, *pair) for size, *pair in zip(sizes, rest[::2], rest[1::2], strict=True)]
        return Group(
            slice(self._starts[requests.start], self._starts[requests.stop]), splits, query_starts, owners, chunks
        )


def check_lengths(
    page_table: torch.Tensor, query_lens: Lengths, prefix_lens: Lengths, device: torch.device | None = None
) -> tuple[list[int], list[int]]:
    """Checks the host's lengths against the table, and returns them as lists."""
    news, prefixes = _as_list("query_lens", query_lens), _as_list("prefix_lens", prefix_lens)
    if len(prefixes) != len(news):
        raise ValueError(f"prefix_lens has {len(prefixes)} entries; it must have {len(news)}, as query_lens has")
    checks.integer("the sum of query_lens", sum(news), 0, 2**31 - 1)
    checks.tensor("page_table", page_table, (len(news), "pages"), checks.INDICES, device)
    return news, prefixes


def _as_list(name: str, lengths: Lengths) -> list[int]:
    if isinstance(lengths, torch.Tensor) and lengths.device.type != "cpu":
        raise ValueError(f"{name} is on {lengths.device}; it must be a list or a CPU tensor")
    values = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a list of integers; got {type(values).__name__}")
    for index, value in enumerate(values):
        checks.integer(f"{name}[{index}]", value, 0, MAX_LENGTH)
    return list(values)


def upload(numbers: Lengths | Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Copies numbers to `device` as int32, without waiting for it."""
    tensor = torch.as_tensor(numbers, dtype=torch.int32, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _pack(prefix_lens: list[int], chunk_tokens: int) -> Iterator[range]:
    """Groups the requests that have a prefix, along with any between them that has none."""
    first, end, keys = 0, 0, 0
    for request, prefix in enumerate(prefix_lens):
        if not prefix:
            continue
        if keys and keys + prefix > chunk_tokens:
            yield range(first, end)
            keys = 0
        first, end, keys = first if keys else request, request + 1, keys + prefix
    if keys:
        yield range(first, end)
