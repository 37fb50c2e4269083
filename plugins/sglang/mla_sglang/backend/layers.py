"""Finds the built model's attention layers, and checks that each reaches the cache only through the backend.

A *shared* layer is SGLang's `DeepseekV2AttentionMLA`, which the plugin hooks: the core rotates, and can expand.
Any other rotates and absorbs by itself, and so has only the absorbed path.
"""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import DeepseekScalingRotaryEmbedding
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

import mla_core as mla
from mla_sglang import NAME

# These do no more than look a position up in `cos_sin_cache`. Their subclasses may.
TABLE_ROPES = (RotaryEmbedding, DeepseekScalingRotaryEmbedding)
# The shared layer's methods that a model may override. Any other is a step of one path, which may be skipped.
OUTER_METHODS = {"__init__", "forward", "dispatch_attn_forward_method", "_fuse_rope_for_trtllm_mla"}
# The names by which a model's code gets at the pool, or at a backend's tables.
WAYS_TO_THE_CACHE = {"get_attn_backend", "get_kv_layers", "get_token_to_kv_pool", "token_to_kv_pool"}
# Methods that use one of them, but run only when `fa3` prefills.
NEVER_OURS = {"SarvamMoEMLAAttention._run_mha_prefill", "SarvamMoEMLAAttention._concat_and_cast_mha_k"}


class Layer(NamedTuple):
    module: Any
    attention: Any  # Its `RadixAttention` over the latents.

    @property
    def is_shared(self) -> bool:
        return isinstance(self.module, DeepseekV2AttentionMLA)

    @property
    def has_adapters(self) -> bool:
        """Whether LoRA has wrapped the up-projection. Some layers keep only its two halves."""
        return hasattr(getattr(self.module, "kv_b_proj", None), "base_layer")

    @property
    def up_projections(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """W_UK and W_UV, if SGLang's products with them are plain ones: with no adapter, and not in FP8."""
        if not self.is_shared or self.has_adapters or self.module.w_kc is None or self.module.w_kc.itemsize == 1:
            return None
        return self.module.w_kc, self.module.w_vc


def find(model: Any) -> list[Layer]:
    """A module's first `RadixAttention` is the absorbed one. `refusals` checks that."""
    firsts = ((module, next(_attentions(module), None)) for module in model.modules())
    return [Layer(module, attention) for module, attention in firsts if attention is not None]


def rotary(module: Any) -> mla.Rotary | None:
    rope = module.rotary_emb
    return None if rope is None else table_rotary(rope.cos_sin_cache, rope.is_neox_style)


@functools.lru_cache(maxsize=4)
def table_rotary(cos_sin: torch.Tensor, is_neox: bool) -> mla.Rotary:
    """A model's layers share one table, which SGLang replaces to lengthen or convert it."""
    return mla.Rotary(cos_sin, style="neox" if is_neox else "gptj")


def query_scaling(model: Any) -> Any:
    """Mistral's models scale a query by its position. This is their config for it, or None."""
    return next(filter(None, (getattr(module, "llama_4_scaling_config", None) for module in model.modules())), None)


def refusals(layers: list[Layer], latent_dim: int, rope_dim: int) -> Iterator[str]:
    if not layers:
        yield "this rank has no layer of MLA: use fewer pipeline stages"
    for layer in layers:
        faults = [*_attention_faults(layer.attention, latent_dim, rope_dim)]
        if layer.attention.tp_q_head_num != layers[0].attention.tp_q_head_num:
            faults.append("has other heads than the first layer")
        faults += _shared_faults(layer.module) if layer.is_shared else ()
        faults += (f"reaches the cache by itself, in {name}" for name in _own_ways(type(layer.module)))
        yield from (f"{type(layer.module).__name__} {fault}: drop --attention-backend {NAME}" for fault in faults)


def _attentions(module: Any) -> Iterator[Any]:
    return (child for child in module.children() if isinstance(child, RadixAttention))


def _attention_faults(attention: Any, latent_dim: int, rope_dim: int) -> Iterator[str]:
    if (attention.tp_k_head_num, attention.qk_head_dim, attention.v_head_dim) != (1, latent_dim + rope_dim, latent_dim):
        yield f"does not attend to the cache's one head of {latent_dim} + {rope_dim}"
    if attention.sliding_window_size > 0:
        yield "attends to a sliding window"
    if attention.logit_cap:
        yield "caps its scores"
    if attention.attn_type != AttentionType.DECODER or attention.is_cross_attention:
        yield "is not causal"


def _shared_faults(module: Any) -> Iterator[str]:
    if type(module.rotary_emb) not in (type(None), *TABLE_ROPES):
        yield f"rotates with {type(module.rotary_emb).__name__}, which is more than a table of positions"
    if getattr(module, "learnable_sink_param", None) is not None:
        yield "has attention sinks"
    if hasattr(module, "prepare_attention_output_gate"):
        yield "gates its output on the absorbed path alone"
    if not module.save_kv_cache:
        yield "reads another layer's cache"
    for name, _ in _own_methods(type(module)):
        if name not in OUTER_METHODS and hasattr(DeepseekV2AttentionMLA, name):
            yield f"replaces {name}, a step of SGLang's MLA"


def _own_methods(cls: type) -> Iterator[tuple[str, Any]]:
    """Those that neither the shared layer nor `Module` has written."""
    for owner in cls.__mro__:
        if owner not in DeepseekV2AttentionMLA.__mro__:
            members = ((name, getattr(member, "__func__", member)) for name, member in vars(owner).items())
            yield from ((name, inspect.unwrap(member)) for name, member in members if inspect.isfunction(member))


def _own_ways(cls: type) -> Iterator[str]:
    for name, method in _own_methods(cls):
        if method.__qualname__ not in NEVER_OURS and not WAYS_TO_THE_CACHE.isdisjoint(_names(method.__code__)):
            yield name


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that a function names, in nested functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
