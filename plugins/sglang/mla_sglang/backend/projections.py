"""Takes the products with W_UK and W_UV from SGLang's shared layer, in the steps for which the core's are faster.

SGLang can put its first product off until it attends, by a *fusion plan*, which it otherwise uses for sparse prefills.
These hooks ask for one, and hand the backend the unabsorbed query that it holds.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_mla import _finish_absorb_output

from mla_sglang import NAME
from mla_sglang.backend.layers import Layer


def put_off(original: Callable, attention: Any, batch: Any) -> bool:
    """A prefill is left out: a graph or a rank's padding gives its attention a buffer as wide as the latents."""
    if attention.current_attention_backend != NAME:
        return original(attention, batch)
    mode = batch.forward_mode
    return (
        (mode.is_decode() or mode.is_target_verify())
        and len(batch.positions) <= get_attn_backend().resolve(mode).projected_tokens
        and Layer(attention, attention.attn_mqa).up_projections is not None
    )


def plan_without_query_lora(
    original: Callable, attention: Any, *args: Any, fuse_bmm_attention: bool = False, **options: Any
) -> Any:
    """For such a model, SGLang leaves the plan to a subclass."""
    parts = original(attention, *args, fuse_bmm_attention=fuse_bmm_attention, **options)
    if not fuse_bmm_attention or attention.current_attention_backend != NAME:
        return parts
    q_nope = parts.q[..., : attention.qk_nope_head_dim]
    return parts._replace(fusion_plan=attention._make_mla_bmm_fusion_plan(parts.q, q_nope))


def attend(
    original: Callable,
    attention: Any,
    q_pe: torch.Tensor,
    k_pe: torch.Tensor,
    q_nope_out: torch.Tensor,
    k_nope: torch.Tensor,
    forward_batch: Any,
    zero_allocator: Any,
    positions: torch.Tensor,
    topk_indices: torch.Tensor | None,
    llama_4_scaling: torch.Tensor | None,
    fusion_plan: Any = None,
    attention_output_gate: torch.Tensor | None = None,
) -> Any:
    if fusion_plan is None or attention.current_attention_backend != NAME:
        state = (forward_batch, zero_allocator, positions, topk_indices, llama_4_scaling)
        return original(attention, q_pe, k_pe, q_nope_out, k_nope, *state, fusion_plan, attention_output_gate)
    options: dict[str, Any] = {"q_rope": q_pe, "k_rope": k_pe, "w_uk": attention.w_kc, "w_uv": attention.w_vc}
    if (rope := attention.rotary_emb) is not None:
        options.update(cos_sin_cache=rope.cos_sin_cache, is_neox=rope.is_neox_style, llama_4_scaling=llama_4_scaling)
    values = attention.attn_mqa(fusion_plan.q_nope_t.transpose(0, 1), k_nope, k_nope, forward_batch, **options)
    return _finish_absorb_output(attention, values, attention_output_gate, topk_indices)
