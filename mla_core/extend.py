"""Prefill over a cached prefix, in bounded memory: read a chunk of latents, expand it, attend, merge."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton

from mla_core import checks, devices
from mla_core.cache import KVCache
from mla_core.kernels.launch import launch
from mla_core.kernels.portable.prefill import find_slots
from mla_core.merge import merge
from mla_core.prefill import check_queries, prefill
from mla_core.reference import prefill as twin
from mla_core.spec import CacheSpec
from mla_core.tuning import prefill as tuning

UpProjection = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From latents, `[N, R]`, to each head's key without its rope part, `[N, H, nope]`, and value, `[N, H, V]`."""

Lengths = Sequence[int] | torch.Tensor
MAX_CHUNK_TOKENS = 1 << 24
_SLOTS_PER_PROGRAM = 1024


class _Chunk(NamedTuple):
    """Runs of cached keys that are expanded together. To `prefill`, each run is a request.

    Too few queries would leave the GPU idle, so each request's keys are cut into `splits` runs, and the queries
    are repeated as often.
    """

    splits: int
    keys: int
    longest: int
    columns: slice  # Of the plan's tensor: four rows, with an entry for each run and one more.


class _Group(NamedTuple):
    """Neighbouring requests whose prefixes make one chunk, or one request whose prefix makes several."""

    rows: slice
    chunks: list[_Chunk]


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
        chunk_tokens = max(tuning.CHUNK_ROWS // heads // 128, 1) * 128 if chunk_tokens is None else chunk_tokens
        checks.integer("chunk_tokens", chunk_tokens, 1, MAX_CHUNK_TOKENS)
        query_lens, prefix_lens = check_lengths(page_table, query_lens, prefix_lens)
        if (longest := max(prefix_lens, default=0)) > page_table.shape[1] * spec.page_size:
            pages = triton.cdiv(longest, spec.page_size)
            raise ValueError(
                f"page_table has {page_table.shape[1]} columns; a prefix of {longest} tokens needs {pages}"
            )

        self._spec, self._heads, self._page_table = spec, heads, page_table
        self._query_lens, starts = query_lens, [0, *accumulate(query_lens)]
        self._tokens, self._numbers = starts[-1], list(starts)
        self._prefix_lens = [prefix if new else 0 for new, prefix in zip(query_lens, prefix_lens, strict=True)]
        self._groups = []
        for requests in _pack(self._prefix_lens, chunk_tokens):
            firsts = range(0, self._prefix_lens[requests[0]], chunk_tokens)
            chunks = [self._add_chunk(requests, first, chunk_tokens) for first in firsts]
            self._groups.append(_Group(slice(starts[requests.start], starts[requests.stop]), chunks))
        self._tensor = upload(self._numbers, page_table.device)
        self._query_starts = self._tensor[: len(starts)]

    def _add_chunk(self, requests: range, first: int, chunk_tokens: int) -> _Chunk:
        keys = [min(self._prefix_lens[request] - first, chunk_tokens) for request in requests]
        rows = self._query_lens[requests.start : requests.stop]
        tiles = self._heads * sum(triton.cdiv(count, 128) for count in rows)
        splits = tuning.splits(devices.describe(self._page_table.device), tiles, max(keys))
        cuts = [(count * part // splits, count * (part + 1) // splits) for part in range(splits) for count in keys]
        lengths, column = [end - begin for begin, end in cuts], len(self._numbers)
        self._numbers += [0, *accumulate(rows * splits)]
        self._numbers += [0, *accumulate(lengths)]
        self._numbers += [*requests] * splits + [0]
        self._numbers += [first + begin for begin, _ in cuts] + [0]
        return _Chunk(splits, sum(keys), max(lengths), slice(column, len(self._numbers)))


def extend(
    q: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    cache: KVCache,
    plan: ExtendPlan,
    up_project: UpProjection,
    *,
    scale: float,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention of new tokens over their cached prefixes and themselves. Returns `[T, H, V]`.

    `q`, `[T, H, nope + E]`, and `k_rope`, `[T, E]`, are rotated; `latent` is `[T, R]`. Only prefixes are read from
    the cache, and nothing is written to it. `up_project` gets latents in `q`'s dtype. The options are `prefill`'s.
    """
    _check(q, latent, k_rope, cache, plan, up_project)
    scale = checks.positive("scale", scale)
    k_nope, v = up_project(latent)
    starts = plan._query_starts
    out, lse = prefill(q, (k_nope, k_rope), v, starts, starts, scale=scale, out=out, return_lse=True)
    del k_nope, v
    for rows, chunks in plan._groups:
        queries, merged, merged_lse = q[rows], out[rows], lse[rows]
        running = torch.empty_like(merged, dtype=torch.float32)  # So that rounding does not build up over chunks.
        for chunk in chunks:
            outs, lses = _attend(queries, cache, plan, chunk, up_project, scale)
            target = out[rows] if chunk is chunks[-1] else running
            merged_lse.copy_(merge([merged, *outs], [merged_lse, *lses], out=target)[1])
            merged = target
            del outs, lses
    return (out, lse) if return_lse else out


def decode_is_cheaper(
    spec: CacheSpec, query_len: int, prefix_len: int, *, heads: int, nope_dim: int = 128, value_dim: int = 128
) -> bool:
    """Whether `decode` serves a request sooner than `extend`.

    `decode` does several times the arithmetic for each pair of a query and a key; `extend` expands each key first.
    """
    checks.instance("spec", spec, CacheSpec)
    for name, value in (("query_len", query_len), ("prefix_len", prefix_len)):
        checks.integer(name, value, 0)
    for name, value in (("heads", heads), ("nope_dim", nope_dim), ("value_dim", value_dim)):
        checks.integer(name, value, 1)
    request = (spec, query_len, prefix_len, heads)
    return tuning.absorbed_time(*request) <= tuning.expanded_time(*request, nope_dim + value_dim)


def check_lengths(
    page_table: torch.Tensor, query_lens: Lengths, prefix_lens: Lengths, device: torch.device | None = None
) -> tuple[list[int], list[int]]:
    """Returns the lengths as lists."""
    news, prefixes = _as_list("query_lens", query_lens), _as_list("prefix_lens", prefix_lens)
    if len(prefixes) != len(news):
        raise ValueError(f"prefix_lens has {len(prefixes)} entries; it must have {len(news)}, as query_lens has")
    checks.tensor("page_table", page_table, (len(news), "pages"), checks.INDICES, device)
    return news, prefixes


def _as_list(name: str, lengths: Lengths) -> list[int]:
    if isinstance(lengths, torch.Tensor) and lengths.device.type != "cpu":
        raise ValueError(f"{name} is on {lengths.device}; it must be a list or a CPU tensor")
    values = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a list of integers; got {type(values).__name__}")
    for index, value in enumerate(values):
        checks.integer(f"{name}[{index}]", value, 0, 2**31 - 1)
    return list(values)


def upload(numbers: Lengths, device: torch.device) -> torch.Tensor:
    """As int32 on `device`, without waiting for it."""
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


def _check(
    q: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, cache: KVCache, plan: ExtendPlan, up_project: object
) -> None:
    checks.instance("cache", cache, KVCache)
    checks.instance("plan", plan, ExtendPlan)
    spec, device = cache.spec, cache.device
    if plan._spec != spec or plan._page_table.device != device:
        raise ValueError(f"plan is for {plan._spec} on {plan._page_table.device}; it must be for {spec} on {device}")
    check_queries(q, plan._heads, device)
    if (tokens := q.shape[0]) < plan._tokens:
        raise ValueError(f"q has {tokens} tokens; it must have at least the plan's {plan._tokens}")
    checks.tensor("latent", latent, (tokens, spec.latent_dim), (q.dtype,), device)
    checks.tensor("k_rope", k_rope, (tokens, spec.rope_dim), (q.dtype,), device)
    if not callable(up_project):
        raise TypeError(f"up_project must be a function from latents to (k_nope, v); got {type(up_project).__name__}")
    if checks.values_wanted(device):
        for pages, prefix in zip(plan._page_table, plan._prefix_lens, strict=True):
            checks.within("page_table", pages[: triton.cdiv(prefix, spec.page_size)], 0, len(cache.storage) - 1)


def _attend(
    q: torch.Tensor, cache: KVCache, plan: ExtendPlan, chunk: _Chunk, up_project: UpProjection, scale: float
) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """Each split's output and LSE over one chunk."""
    query_starts, key_starts, requests, positions = plan._tensor[chunk.columns].view(4, -1)
    table, page_size = plan._page_table, cache.spec.page_size
    if devices.family(devices.describe(q.device)) == "torch":
        slots = twin.find_slots(table, page_size, requests[:-1], positions[:-1], key_starts)
    else:
        slots = table.new_empty(chunk.keys, dtype=torch.int64)
        grid = (requests.shape[0] - 1, triton.cdiv(chunk.longest, _SLOTS_PER_PROGRAM))
        runs = (requests, positions, key_starts)
        launch(find_slots, grid, q.device, table, table.stride(0), *runs, slots, page_size, _SLOTS_PER_PROGRAM)

    latent, k_rope = cache.read(slots, q.dtype)
    k_nope, v = up_project(latent)
    repeated = q.repeat(chunk.splits, 1, 1) if chunk.splits > 1 else q
    out, lse = prefill(
        repeated, (k_nope, k_rope), v, query_starts, key_starts, scale=scale, causal=False, return_lse=True
    )
    return out.chunk(chunk.splits), lse.chunk(chunk.splits)
