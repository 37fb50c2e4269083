"""Compiles at start-up the kernels that vLLM's own trial batches would leave to a request."""

import functools
from typing import Any

import torch

import mla_core as mla


def decode(layer: Any, planner: mla.MetadataBuilder, longest_query: int) -> None:
    """An empty request at each doubling of the query length meets every kernel that a batch can."""
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device=planner.device)
    cache = mla.KVCache.allocate(planner.spec, pages=1, device=planner.device, scale=layer._k_scale)
    q = zeros(1, planner.heads, planner.spec.width, dtype=layer.impl.query_dtype)
    if q.dtype != torch.float8_e4m3fn:  # A query is concatenated only to be quantised.
        q = q.split([planner.spec.latent_dim, planner.spec.rope_dim], -1)
    for doublings in range(longest_query.bit_length()):
        step = planner.build(zeros(1, 16), zeros(1), zeros(2), max_query_len=1 << doublings)
        layer.impl.decode(q, cache, step, layer._q_scale)


def store(layer: Any, spec: mla.CacheSpec) -> None:
    """With an FP8 query, only prefills rotate in place."""
    impl, slots = layer.impl, torch.zeros(1, dtype=torch.int64, device=layer.impl.device)
    zeros = functools.partial(torch.zeros, dtype=impl.dtype, device=impl.device)
    cache = mla.KVCache.allocate(spec, pages=1, device=impl.device, scale=layer._k_scale)
    latent, k_rope, q_rope = zeros(1, spec.latent_dim), zeros(1, spec.rope_dim), zeros(1, impl.num_heads, spec.rope_dim)
    mla.update_cache_(cache, slots, latent, k_rope, q_rope, rotary=layer.rotary(), positions=slots)


def prefill(layer: Any, spec: mla.CacheSpec) -> None:
    """One extend over a prefix meets every kernel that another can."""
    impl, heads = layer.impl, layer.impl.num_heads
    zeros = functools.partial(torch.zeros, dtype=impl.dtype, device=impl.device)

    def up_project(latent: torch.Tensor) -> Any:
        widths = [impl.qk_nope_head_dim, impl.v_head_dim]
        return zeros(len(latent), heads, sum(widths)).split(widths, -1)

    cache = mla.KVCache.allocate(spec, pages=1, device=impl.device, scale=layer._k_scale)
    plan = mla.ExtendPlan(spec, zeros(1, 16, dtype=torch.int32), [32], [1], heads=heads)
    q, latent, k_rope = zeros(32, heads, impl.qk_head_dim), zeros(32, spec.latent_dim), zeros(32, spec.rope_dim)
    mla.extend(q, latent, k_rope, cache, plan, up_project, scale=impl.scale)
    starts = zeros(2, dtype=torch.int32)
    mla.prefill(q, q, up_project(latent)[1], starts, starts, scale=impl.scale)  # As `PrefillBackend` calls it.
