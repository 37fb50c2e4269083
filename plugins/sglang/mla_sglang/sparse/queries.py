"""In a graph of decodes, one launch rotates, stores the keys and absorbs the query, while the indexer runs.

SGLang would do that in three or four launches after the indexer. For Kimi's sparse model it can absorb on a second
stream, and these hooks turn that on and take it over.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_exec

import mla_core as mla
from mla_sglang.backend import layers
from mla_sglang.backend.attention import PADDING_SLOT


def prepare_under_the_indexer(found: list[layers.Layer]) -> None:
    if get_exec().overlap.enable_two_batch_overlap:  # A layer would not know which half it has stored.
        return
    for layer in found:
        if layer.is_shared and layer.module.save_kv_cache and type(layer.module.rotary_emb) in layers.TABLE_ROPES:
            layer.module.dsa_decode_absorb_under_indexer = True


def update_and_absorb(
    original: Callable,
    attention: Any,
    q: torch.Tensor,
    keys: torch.Tensor,
    latent: torch.Tensor,
    batch: Any,
    **options: Any,
) -> tuple[torch.Tensor, ...]:
    """SGLang calls this only with plain bfloat16 weights. `latent` is normalised, and `keys` ends in the rope part."""
    backend, (tokens, heads, _) = get_attn_backend().resolve(batch.forward_mode), q.shape
    cache = backend.core_caches.over(backend.kv_layers.read(attention.attn_mqa.layer_id).key())
    if tokens > mla.max_projected_tokens(cache.spec, heads, cache.device):
        return original(attention, q, keys, latent, batch, **options)
    q_nope, q_rope, k_rope = attention._split_q_nope_pe(q, keys)
    query = mla.update_cache(
        cache,
        batch.out_cache_loc[:tokens],
        latent.squeeze(1),
        k_rope.squeeze(1),
        q_nope,
        q_rope,
        rotary=layers.rotary(attention),
        positions=batch.positions[:tokens],
        skip_slot=PADDING_SLOT,
        w_uk=options["w_kc"],
        static_w_uk=True,
    )
    attention._kv_cache_saved_early = True
    q_latent, q_rope = query.split([cache.spec.latent_dim, cache.spec.rope_dim], -1)
    return q_nope, q_rope, k_rope, q_latent


def is_rotated(original: Callable, attention: Any, batch: Any) -> bool:
    """SGLang asks whether to leave the rope to the backend."""
    return attention._kv_cache_saved_early or original(attention, batch)
