"""The indexer: `score = key's scale * sum over heads of weight * relu(q . key)`, and each token's best keys."""

from collections.abc import Iterator

import torch

from mla_core.formats import index_keys
from mla_core.formats.index_keys import NO_ANSWER, PADDING
from mla_core.formats.layouts import offset
from mla_core.reference import as_a_kernel
from mla_core.reference.cache import slots_of
from mla_core.reference.offsets import requests
from mla_core.reference.softmax import blocks
from mla_core.runtime.checks import FP8, MAX_LENGTH


@as_a_kernel()
def write_index_keys(index_cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, skip_slot: int = -1) -> None:
    slots = slots.long()
    kept = _exist(index_cache, slots) & (slots != skip_slot)
    if kept.any():
        stored = torch.cat([part.view(torch.uint8) for part in index_keys.encode(keys[: len(slots)][kept])], 1)
        index_cache.flatten(1)[_index(index_cache, slots[kept])] = stored


@as_a_kernel()
def quantise_index_query(
    q: torch.Tensor, weights: torch.Tensor, scale: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = index_keys.encode(q)
    return values.contiguous(), (weights.float() * scales[..., 0] * scale).contiguous()


@as_a_kernel()
def score_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    index_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    query_starts: torch.Tensor,
    max_query_len: int,
    *,
    out: torch.Tensor,
) -> torch.Tensor:
    batch = page_table, kv_lens, query_starts, max_query_len
    for token, scores in _scores(q, weights, index_cache, *batch, max_length=out.shape[1]):
        if scores is None:
            out[token] = torch.nan
        else:
            out[token, : len(scores)] = scores
    return out


@as_a_kernel()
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
    out = torch.full((len(q), top_k), PADDING, dtype=torch.int32, device=q.device)
    for token, scores in _scores(q, weights, index_cache, page_table, kv_lens, query_starts, max_query_len):
        if scores is None or scores.isnan().any():
            out[token] = NO_ANSWER
        else:
            # Adding 0 turns -0 into 0, which a sort by bits would put apart.
            best = (scores + 0.0).sort(descending=True, stable=True).indices[:top_k]
            out[token, : len(best)] = best.sort().values
    return out


def _scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    index_cache: torch.Tensor,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    query_starts: torch.Tensor,
    max_query_len: int,
    max_length: int = MAX_LENGTH,
) -> Iterator[tuple[int, torch.Tensor | None]]:
    """Each token of a request, with the scores of the keys that it sees, or None if a value is out of range."""
    page_size = index_cache.shape[1]
    max_length = min(max_length, page_table.shape[1] * page_size)
    for pages, length, (rows, valid) in zip(page_table, kv_lens.tolist(), requests(query_starts, len(q)), strict=False):
        tokens = range(len(q))[rows]
        if not (valid and len(tokens) <= max_query_len and 0 <= length <= max_length):
            yield from ((token, None) for token in tokens)
            continue
        keys, scales = _read(index_cache, slots_of(pages, torch.arange(length, device=q.device), page_size))
        for token in tokens:
            seen = max(length - (tokens[-1] - token), 0)
            yield token, ((keys[:seen] @ q[token].float().T).relu() * weights[token]).sum(1) * scales[:seen]


def _read(index_cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The stored values and their scales, in float32. A slot outside the pool has all bits set, which is NaN."""
    stored = index_cache.new_full((len(slots), index_keys.KEY_BYTES), 255)
    for some in blocks(len(slots), index_keys.KEY_BYTES):
        exist = _exist(index_cache, slots[some])
        stored[some][exist] = index_cache.flatten(1)[_index(index_cache, slots[some][exist])]
    values, scales = stored.split(index_keys.WIDTH, 1)
    return values.view(FP8).float(), scales.view(torch.float32)[:, 0]


def _exist(index_cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return (slots >= 0) & (slots < index_cache.shape[0] * index_cache.shape[1])


def _index(index_cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indexes the flattened pages to give each slot's 132 bytes."""
    page_size, slots, offsets = index_cache.shape[1], slots[:, None], []
    for field, segment in zip(index_keys.FIELDS, index_keys.segments(page_size), strict=True):
        byte, size = torch.arange(field.nbytes, device=slots.device), field.dtype.itemsize
        offsets.append(offset(segment, slots % page_size, byte // size) * size + byte % size)
    return slots // page_size, torch.cat(offsets, 1)
