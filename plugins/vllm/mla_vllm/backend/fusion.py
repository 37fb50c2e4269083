"""Rope and the cache write in one launch; and in a small step of decodes, the up-projections as well.

vLLM's MLA layer rotates in an outer module and writes the cache in an inner one, and offers a backend no hook for
either. So the outer module gives up its rope, and the inner one rotates and stores just before it attends.
"""

import functools
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    RotaryEmbedding,
    YaRNScalingRotaryEmbedding,
)

import mla_core as mla
from mla_vllm import NAME
from mla_vllm.backend.memory import FP8

# These do no more than look a position up in `cos_sin_cache`. Their subclasses may.
TABLE_ROPES = (RotaryEmbedding, DeepseekScalingRotaryEmbedding, YaRNScalingRotaryEmbedding)


class FusedWrapper(MultiHeadLatentAttentionWrapper):
    def forward(self, positions: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.mla_attn.inbox.append(positions)
        return super().forward(positions, *args, **kwargs)


class FusedAttention(MLAAttention):
    """The positions travel as `mqa_q_prepared`, the one argument that also turns vLLM's own cache write off."""

    inbox: list[torch.Tensor]
    rope: Any

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().forward(*args, **kwargs, mqa_q_prepared=self.inbox.pop())

    def forward_impl(
        self,
        q: torch.Tensor,
        latent: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        *,
        mqa_q_prepared: torch.Tensor,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Runs inside vLLM's attention op, the last reader of `q` and `k_pe`, so it may rotate them in place."""
        if attn_metadata is None:  # Nothing attends, and there may be no cache yet.
            return super().forward_impl(q, latent, k_pe, kv_cache, None, **kwargs)
        impl, positions, k_rope = self.impl, mqa_q_prepared, k_pe.squeeze(1)
        cache = impl.cache(kv_cache, self._k_scale)
        slots = get_forward_context().slot_mapping[self.layer_name]
        decodes, prepared = attn_metadata.num_decode_tokens, None
        if 0 < decodes == attn_metadata.num_actual_tokens <= self.projected_tokens:
            output = kwargs["output"]
            inputs = (tensor[:decodes] for tensor in (q, slots, latent, k_rope, positions, output))
            self._attend_and_project(cache, attn_metadata.step, *inputs)
            return output
        if decodes and impl.query_dtype == FP8:  # The same launch can quantise the query.
            if self.dcp_manager:  # Its rope is not rotated yet, so the ranks' queries are gathered afterwards.
                absorbed = self._prepare_mqa_query(q[:decodes], qrep_decode=False, gather_query=False)
            else:
                absorbed = self._prepare_mqa_query(q[:decodes], qrep_decode=False)
            keys = slots[:decodes], latent[:decodes], k_rope[:decodes]
            prepared = mla.update_cache(
                cache, *keys, *absorbed, rotary=self.rotary, positions=positions[:decodes], q_scale=self._q_scale
            )
            if self.dcp_manager:
                prepared = self.dcp_manager.query_gather(prepared)
        if prepared is None or attn_metadata.num_prefills:
            q_rope = q[..., self.qk_nope_head_dim :]
            mla.update_cache_(cache, slots[: len(q)], latent, k_rope, q_rope, rotary=self.rotary, positions=positions)
        return super().forward_impl(q, latent, k_pe, kv_cache, attn_metadata, mqa_q_prepared=prepared, **kwargs)

    def _attend_and_project(
        self,
        cache: mla.KVCache,
        step: mla.Step,
        q: torch.Tensor,
        slots: torch.Tensor,
        latent: torch.Tensor,
        k_rope: torch.Tensor,
        positions: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        """The whole absorbed path. The matrices are vLLM's own, which it reloads in place."""
        impl, parts = self.impl, q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        q_scale, out = self._q_scale if impl.query_dtype == FP8 else None, output.unflatten(1, (self.num_heads, -1))
        options: dict[str, Any] = {"rotary": self.rotary, "positions": positions, "q_scale": q_scale}
        q = mla.update_cache(cache, slots, latent, k_rope, *parts, w_uk=self.W_UK_T, static_w_uk=True, **options)
        mla.decode(q, cache, step, scale=impl.scale, q_scale=q_scale, out=out, workspace=impl.scratch(), w_uv=self.W_UV)

    @property
    def projected_tokens(self) -> int:
        """Up to so many decodes, the core multiplies by W_UK and W_UV. vLLM adds a LoRA only to its own products."""
        return 0 if self.impl.adapted else self.impl.projected_tokens

    @functools.cached_property
    def rotary(self) -> mla.Rotary:
        return rotary_of(self.rope)


def rotary_of(rope: Any) -> mla.Rotary:
    return mla.Rotary(rope.cos_sin_cache, style="neox" if rope.is_neox_style else "gptj")


@functools.cache
def watch_for_layers() -> None:
    """vLLM's own way to replace the outer module has one slot, which we would have to take before any flag is read."""
    torch.nn.modules.module.register_module_module_registration_hook(_fuse)


def _fuse(outer: Any, name: str, inner: Any) -> None:
    """Exact types only: a model's subclass may use the rope or the cache in its own way."""
    if type(outer) is not MultiHeadLatentAttentionWrapper or type(inner) is not MLAAttention:
        return
    if get_current_vllm_config().compilation_config.pass_config.fuse_attn_quant:
        return  # That pass rebuilds the attention op, and would drop the positions.
    rope = outer.rotary_emb
    if (
        inner.attn_backend.get_name() == NAME
        and not inner.dcp_q_replicate  # It has a second query to rotate.
        and type(rope) in TABLE_ROPES
        and rope.rotary_dim == inner.qk_rope_head_dim
    ):
        outer.__class__, inner.__class__ = FusedWrapper, FusedAttention
        outer.rotary_emb, inner.rope, inner.inbox = None, rope, []
        inner.impl.supports_quant_query_input = False  # `forward_impl` quantises it, not vLLM.
