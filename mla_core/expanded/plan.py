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
SharedPrefixes = Sequence[tuple[Lengths, int]]
"""Pairs of some requests, and how many tokens their prefixes begin with in the same pages."""
MAX_CHUNK_TOKENS = 1 << 24


class Chunk(NamedTuple):
    """Cached keys that are expanded together: a run of them for each request of a group."""

    keys: int
    longest: int
    splits: int  # Of each run, where the queries are too few to fill the GPU.
    key_starts: torch.Tensor
    positions: torch.Tensor  # Of each run's first key in its request.


class Group(NamedTuple):
    """Neighbouring requests whose prefixes make one chunk, or one request whose prefix makes several.

    Requests that share keys are one request here, with the queries of all.
    """

    page_table: torch.Tensor
    rows: slice | torch.Tensor
    query_starts: torch.Tensor
    requests: torch.Tensor  # Their rows of the table.
    chunks: list[Chunk]


class ExtendPlan:
    """One step's extends, cut into chunks of at most `chunk_tokens` cached keys. Every layer reuses it.

    `query_lens` and `prefix_lens` are on the host; a prefix does not count the new tokens, and may be empty.
    `page_table`, `[requests, pages]`, is on the device, and is read when `extend` runs.

    `shared_prefixes` holds pairs `(requests, length)`: those requests' first `length` tokens are in the same pages,
    which are then expanded once for all. That part of the table is read here. If it differs, those requests are NaN.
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
        shared_prefixes: SharedPrefixes | None = None,
    ) -> None:
        checks.instance("spec", spec, CacheSpec)
        checks.integer("heads", heads, 1)
        chunk_tokens = check_chunk_tokens(chunk_tokens, heads)
        query_lens, prefix_lens = check_lengths(query_lens, prefix_lens)
        check_table(spec, page_table, prefix_lens)
        self._spec, self._heads, self._page_table = spec, heads, page_table
        self._prefix_lens = [prefix if new else 0 for new, prefix in zip(query_lens, prefix_lens, strict=True)]
        self._starts = [0, *accumulate(query_lens)]
        self._query_starts = upload(self._starts, page_table.device)
        self._chunk_tokens, self._groups = chunk_tokens, list[Group]()

        begins = [0] * len(query_lens)  # Of the keys that each request has to itself.
        for requests, length in check_shared(shared_prefixes, prefix_lens):
            sharers, pages = [request for request in requests if query_lens[request]], length // spec.page_size
            if len(sharers) > 1 and pages:
                self._groups.append(self._shared_group(sharers, pages))
                for request in sharers:
                    begins[request] = pages * spec.page_size
        counts = [prefix - begin for prefix, begin in zip(self._prefix_lens, begins, strict=True)]
        for part in _pack(counts, chunk_tokens):
            rows, own = slice(self._starts[part.start], self._starts[part.stop]), slice(part.start, part.stop)
            self._groups.append(self._group(page_table, rows, part, query_lens[own], begins[own], counts[own]))

    def _check_pages(self, pool_pages: int) -> None:
        for pages, prefix in zip(self._page_table, self._prefix_lens, strict=True):
            checks.within("page_table", pages[: triton.cdiv(prefix, self._spec.page_size)], 0, pool_pages - 1)

    def _shared_group(self, requests: list[int], pages: int) -> Group:
        """Its table has one row, with -1 wherever the requests' rows differ: only the device can see that."""
        device, starts = self._page_table.device, self._starts
        tables = self._page_table[upload(requests, device), :pages]
        same = (tables == tables[:1]).all(0, keepdim=True)
        if checks.values_wanted(device) and not same.all():
            raise ValueError(
                f"shared_prefixes has requests {requests} share {pages} pages, "
                f"but their rows of page_table differ in column {int(same.int().argmin())}"
            )
        tokens = sum(starts[request + 1] - starts[request] for request in requests)
        rows: slice | torch.Tensor = slice(starts[requests[0]], starts[requests[-1] + 1])
        if starts[requests[0]] + tokens < starts[requests[-1] + 1]:  # Other requests lie between them.
            rows = upload([row for request in requests for row in range(*starts[request : request + 2])], device)
        return self._group(tables[:1].where(same, -1), rows, range(1), [tokens], [0], [pages * self._spec.page_size])

    def _group(
        self,
        page_table: torch.Tensor,
        rows: slice | torch.Tensor,
        requests: range,
        query_lens: list[int],
        begins: list[int],
        key_lens: list[int],
    ) -> Group:
        """Each of `requests`, the rows of `page_table`, has `key_lens` keys from the position in `begins` on."""
        device, chunk_tokens = page_table.device, self._chunk_tokens
        sizes, table = [], [[0, *accumulate(query_lens)], [*requests, 0]]
        for first in range(0, key_lens[0], chunk_tokens):
            lengths = [min(keys - first, chunk_tokens) for keys in key_lens]
            splits = tuning.splits(devices.describe(device), self._heads, query_lens, lengths, causal=False)
            sizes.append((sum(lengths), max(lengths), splits))
            table += [0, *accumulate(lengths)], [begin + first for begin in begins] + [0]
        query_starts, owners, *rest = upload(table, device)
        chunks = [Chunk(*size, *pair) for size, *pair in zip(sizes, rest[::2], rest[1::2], strict=True)]
        return Group(page_table, rows, query_starts, owners, chunks)


def check_chunk_tokens(chunk_tokens: int | None, heads: int) -> int:
    chunk_tokens = tuning.chunk_tokens(heads) if chunk_tokens is None else chunk_tokens
    checks.integer("chunk_tokens", chunk_tokens, 1, MAX_CHUNK_TOKENS)
    return chunk_tokens


def check_lengths(query_lens: Lengths, prefix_lens: Lengths) -> tuple[list[int], list[int]]:
    """Returns the host's lengths as lists."""
    news, prefixes = as_list("query_lens", query_lens), as_list("prefix_lens", prefix_lens)
    if len(prefixes) != len(news):
        raise ValueError(f"prefix_lens has {len(prefixes)} entries; it must have {len(news)}, as query_lens has")
    checks.integer("the sum of query_lens", sum(news), 0, 2**31 - 1)
    return news, prefixes


def check_table(spec: CacheSpec, page_table: torch.Tensor, prefix_lens: list[int]) -> None:
    checks.tensor("page_table", page_table, (len(prefix_lens), "pages"), checks.INDICES, None)
    if (longest := max(prefix_lens, default=0)) > page_table.shape[1] * spec.page_size:
        pages = triton.cdiv(longest, spec.page_size)
        raise ValueError(f"page_table has {page_table.shape[1]} columns; a prefix of {longest} tokens needs {pages}")


def check_shared(shared: SharedPrefixes | None, prefix_lens: list[int]) -> list[tuple[list[int], int]]:
    """Returns the pairs, with their requests in order. A request is in one at most, so no rounding builds up."""
    if shared is not None and not isinstance(shared, list | tuple):
        raise TypeError(f"shared_prefixes must be a list of pairs (requests, length); got {type(shared).__name__}")
    pairs, seen = [], set()
    for index, pair in enumerate(shared or ()):
        name = f"shared_prefixes[{index}]"
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"{name} must be a pair (requests, length); got {pair!r}")
        requests = sorted(as_list(f"{name}[0]", pair[0]))
        for request in requests:
            checks.integer(f"a request of {name}", request, 0, len(prefix_lens) - 1)
            if request in seen:
                raise ValueError(f"shared_prefixes names request {request} twice; it may share only one prefix")
            seen.add(request)
        shortest = min((prefix_lens[request] for request in requests), default=MAX_LENGTH)
        checks.integer(f"the length of {name}, within each request's prefix,", pair[1], 0, shortest)
        pairs.append((requests, pair[1]))
    return pairs


def as_list(name: str, lengths: Lengths) -> list[int]:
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
