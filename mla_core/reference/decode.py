"""Absorbed attention over the cache."""

import itertools

import torch

from mla_core.cache import KVCache
from mla_core.metadata import Step
from mla_core.reference.cache import read


def decode(q: torch.Tensor, cache: KVCache, step: Step, *, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """From real `[tokens, heads, width]` queries to the output and the LSE, in float32."""
    page_size, device = cache.spec.page_size, q.device
    out = torch.zeros(*q.shape[:2], cache.spec.latent_dim, device=device)
    lse = torch.full(q.shape[:2], -torch.inf, device=device)
    spans = itertools.pairwise(step.query_starts.tolist())
    for pages, length, (begin, end) in zip(step.page_table, step.kv_lens.tolist(), spans, strict=True):
        position = torch.arange(length, device=device)
        latents, ropes = read(cache, pages[position // page_size].long() * page_size + position % page_size)
        scores = q[begin:end].float() @ torch.cat((latents, ropes), 1).T * scale
        if step.causal:
            own = torch.arange(length - (end - begin), length, device=device)
            scores.masked_fill_(position > own[:, None, None], -torch.inf)
        lse[begin:end] = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill(lse[begin:end, :, None] == -torch.inf, 0)
        out[begin:end] = weights @ latents
    return out, lse
