"""Absorbed attention over the cache."""

import itertools

import torch

from mla_core.reference import as_a_kernel
from mla_core.reference.cache import Pages, read


@as_a_kernel()
def decode(
    q: torch.Tensor,
    cache: Pages,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    query_starts: torch.Tensor,
    max_query_len: int,
    *,
    scale: float,
    causal: bool = True,
    tree_mask: torch.Tensor | None = None,
    shard: tuple[int, int, int] = (0, 1, 1),
) -> tuple[torch.Tensor, torch.Tensor]:
    """From real `[tokens, heads, width]` queries to the output and the LSE, in float32."""
    page_size, (rank, world, interleave), device = cache.spec.page_size, shard, q.device
    out, lse = _nothing_seen(q, cache)
    spans = itertools.pairwise(query_starts.tolist())
    for pages, length, (begin, end) in zip(page_table, kv_lens.tolist(), spans, strict=True):
        position = torch.arange(length, device=device)
        position = position[position // interleave % world == rank]
        new = position - (length - (end - begin))  # Which of the new tokens a key is; negative for the older ones.
        if tree_mask is not None:
            seen = (new < 0) | (tree_mask[begin:end, None] >> new.clamp(min=0) & 1).bool()
        else:
            seen = (new <= torch.arange(end - begin, device=device)[:, None]) | (not causal)
        index = torch.arange(len(position), device=device)
        slots = pages[index // page_size].long() * page_size + index % page_size
        out[begin:end], lse[begin:end] = _attend(q[begin:end], cache, slots, seen, scale)
    return out, lse


@as_a_kernel()
def sparse_attention(
    q: torch.Tensor, cache: Pages, indices: torch.Tensor, *, scale: float, lengths: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `decode`, but each token over the slots of its own list."""
    out, lse = _nothing_seen(q, cache)
    for token, slots in enumerate(indices):
        slots = slots if lengths is None else slots[: max(int(lengths[token]), 0)]
        slots = slots[(slots >= 0) & (slots < len(cache.storage) * cache.spec.page_size)]
        seen = torch.ones(1, len(slots), dtype=torch.bool, device=q.device)
        out[token : token + 1], lse[token : token + 1] = _attend(q[token : token + 1], cache, slots, seen, scale)
    return out, lse


def _nothing_seen(q: torch.Tensor, cache: Pages) -> tuple[torch.Tensor, torch.Tensor]:
    out = q.new_zeros(*q.shape[:2], cache.spec.latent_dim, dtype=torch.float32)
    return out, out.new_full(q.shape[:2], -torch.inf)


def _attend(
    q: torch.Tensor, cache: Pages, slots: torch.Tensor, seen: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`seen` is `[tokens, slots]`."""
    latents, ropes = read(cache, slots)
    scores = (q.float() @ torch.cat((latents, ropes), 1).T * scale).masked_fill_(~seen[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    return scores.softmax(-1).masked_fill(lse[..., None] == -torch.inf, 0) @ latents, lse
