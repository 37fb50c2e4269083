"""Absorbed attention over the cache."""

import torch

from mla_core.reference import as_a_kernel
from mla_core.reference.cache import Pages, capacity, read, slots_of
from mla_core.reference.offsets import requests
from mla_core.reference.softmax import blocks, softmax


@as_a_kernel()
def decode(
    q: torch.Tensor,
    cache: Pages,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    query_starts: torch.Tensor,
    max_query_len: int,
    max_tokens: int,
    *,
    scale: float,
    causal: bool = True,
    tree_mask: torch.Tensor | None = None,
    shard: tuple[int, int, int] = (0, 1, 1),
) -> tuple[torch.Tensor, torch.Tensor]:
    """From real `[tokens, heads, width]` queries to the output and the LSE, in float32.

    `shard` is a rank, a world and an interleave. A request with a value out of range is NaN.
    """
    page_size, (rank, world, interleave), device = cache.spec.page_size, shard, q.device
    out, lse = _nothing_seen(q, cache)
    most = max_tokens if tree_mask is None else min(max_tokens, len(tree_mask))
    for pages, length, (rows, valid) in zip(page_table, kv_lens.tolist(), requests(query_starts, most), strict=False):
        turns, rest = divmod(length, world * interleave)
        held = turns * interleave + min(max(rest - rank * interleave, 0), interleave)
        if not (valid and rows.stop - rows.start <= max_query_len and length >= 0 and held <= len(pages) * page_size):
            out[rows] = lse[rows] = torch.nan
            continue
        index, token = torch.arange(held, device=device), torch.arange(len(q[rows]), device=device)
        position = (index // interleave * world + rank) * interleave + index % interleave
        new = position - (length - (rows.stop - rows.start))  # Which new token a key is; negative for the older ones.
        if tree_mask is not None:
            seen = (new < 0) | (tree_mask[rows][token, None] >> new.clamp(min=0) & 1).bool()
        else:
            seen = (new <= token[:, None]) | (not causal)
        out[rows], lse[rows] = _attend(q[rows].float(), cache, slots_of(pages, index, page_size), seen, scale)
    return out, lse


@as_a_kernel()
def sparse_attention(
    q: torch.Tensor,
    cache: Pages,
    indices: torch.Tensor,
    *,
    scale: float,
    lengths: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    extra: tuple[Pages, torch.Tensor, torch.Tensor | None] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `decode`, but each token over the slots of its own lists. A sink is one more logit, which has no value."""
    out, lse = _nothing_seen(q, cache)
    for token in range(len(q)):
        listed = [_listed(token, *lists) for lists in ((cache, indices, lengths), extra) if lists is not None]
        if any(keys is None for keys in listed):
            out[token] = lse[token] = torch.nan
            continue
        keys = torch.cat([keys for keys in listed if keys is not None])
        logits = q[token].float() @ keys.T * scale
        if sinks is not None:
            logits = torch.cat([logits, sinks[:, None]], 1)
        probs, lse[token] = softmax(logits, logits != -torch.inf)
        out[token] = probs[:, : len(keys)] @ keys[:, : cache.spec.value_width]
    return out, lse


def _listed(token: int, cache: Pages, indices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor | None:
    """The keys of a token's list; None if its length is out of range."""
    length = indices.shape[1] if lengths is None else int(lengths[token])
    if not 0 <= length <= indices.shape[1]:
        return None
    slots = indices[token, :length].long()
    return torch.cat(read(cache, slots[(slots >= 0) & (slots < capacity(cache))]), 1)


def _nothing_seen(q: torch.Tensor, cache: Pages) -> tuple[torch.Tensor, torch.Tensor]:
    out = q.new_zeros(*q.shape[:2], cache.spec.value_width, dtype=torch.float32)
    return out, out.new_full(q.shape[:2], -torch.inf)


def _attend(
    q: torch.Tensor, cache: Pages, slots: torch.Tensor, seen: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`seen` is `[tokens, slots]`."""
    keys = torch.cat(read(cache, slots), 1)
    out, lse = q.new_empty(*q.shape[:2], cache.spec.value_width), q.new_empty(q.shape[:2])
    for rows in blocks(len(q), q.shape[1] * len(keys)):
        probs, lse[rows] = softmax(q[rows] @ keys.T * scale, seen[rows, None])
        out[rows] = probs @ keys[:, : cache.spec.value_width]
    return out, lse
