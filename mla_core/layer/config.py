"""What a model's `config.json` says about its attention layers.

A key means what it means to vLLM and SGLang. One that turns on something that the layer lacks is an error.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mla_core.expanded.prefill import MAX_KEY_WIDTH, MAX_VALUE_WIDTH, check_width
from mla_core.formats.spec import CacheSpec
from mla_core.layer.rope import MAX_POSITIONS, Rope, read_rope, rope_parameters, trained_length
from mla_core.layer.section import Section
from mla_core.runtime import checks

# What a model's config class assumes of a key that the file leaves out, where it differs from DeepSeek's.
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "glm4_moe_lite": {"rms_norm_eps": 1e-5},
    "glm_moe_dsa": {"rms_norm_eps": 1e-5},
    "kimi_linear": {"rms_norm_eps": 1e-5, "mla_use_nope": True},
    "longcat_flash": {"rms_norm_eps": 1e-5, "rope_theta": 1e7, "mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "minicpm3": {"rms_norm_eps": 1e-5, "rope_interleave": False},
}

# What other MLA layers in the engines have, and the keys that turn it on.
_LACKING = {
    "sinks": ("learnable_sink", "param_sink_number"),
    "gate but that of mla_use_output_gate": (
        "attention_gate_type",
        "gated_attention",
        "gated_attention_proj_granularity_type",
        "gated_mla",
    ),
    "rescaling but that of mla_scale_q_lora and mla_scale_kv_lora": (
        "apply_mla_qkv_lora_rescale",
        "use_mla_scaling_factor",
    ),
    "learnt scaling of queries or angles": ("lerope", "ssmax_scaling"),
    "norm after attention": ("attn_post_proj_norm",),
    "compressed or shared keys": ("compress_ratios", "kv_source_layers"),
    "choice of rope by layer": ("full_nope", "no_rope_layers"),
    "cap on scores": ("attn_logit_softcapping",),
}


class Geometry(NamedTuple):
    """The sizes and options of a whole layer, before it is cut into ranks."""

    hidden_dim: int
    heads: int
    query_rank: int | None
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    max_positions: int
    rope: Rope | None
    scale: float
    latent_factor: float
    norm_epsilon: float
    query_growth: tuple[float, int] | None  # (b, n): a query is multiplied by 1 + b ln(1 + position // n).
    gated: bool


def read_config(values: Mapping[str, Any], prefix: str) -> Geometry:
    """The geometry of the layer whose tensors' names begin with `prefix`."""
    checks.instance("prefix", prefix, str)
    config = _text_config(values)
    hidden, heads, latent, nope, value = map(
        config.size, ("hidden_size", "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    rope_dim = config.size("qk_rope_head_dim", least=0)
    query_rank = config.size("q_lora_rank") if config.values.get("q_lora_rank") else None
    CacheSpec(latent_dim=latent, rope_dim=rope_dim)  # Refuses widths that no cache has.
    check_width("config['qk_nope_head_dim']", nope, MAX_KEY_WIDTH - rope_dim)
    check_width("config['v_head_dim']", value, MAX_VALUE_WIDTH)
    for feature, keys in _LACKING.items():
        config.refuse(keys, feature)

    rotates = rope_dim and not config.flag(config.spelling("mla_use_nope", "use_mla_nope", "mla_nope"))
    rope = read_rope(config) if rotates else None
    positions = _max_positions(config, rope)
    _check_mask(config, prefix, positions)
    scale = (nope + rope_dim) ** -0.5 * (rope.scale_factor if rope else 1)
    if query_rank and config.flag("mla_scale_q_lora"):
        scale *= math.sqrt(hidden / query_rank)
    return Geometry(
        *(hidden, heads, query_rank, latent, nope, rope_dim, value, positions),
        rope=rope,
        scale=scale,
        latent_factor=math.sqrt(hidden / latent) if config.flag("mla_scale_kv_lora") else 1.0,
        norm_epsilon=config.number(config.spelling("rms_norm_eps", "norm_eps"), 1e-6, zero=0.0),
        query_growth=_query_growth(config),
        gated=config.flag("mla_use_output_gate"),
    )


def _text_config(values: Mapping[str, Any]) -> Section:
    """The language model's part of a config, with its model's defaults filled in."""
    config = Section("config", values)
    values = config.section("text_config").values or values
    model = str(values.get("model_type")).strip().lower()
    return Section("config", {**_MODEL_DEFAULTS.get(model, {}), **values, "model_type": model})


def _max_positions(config: Section, rope: Rope | None) -> int:
    """The longest request that the layer gets right. A sparse model attends to every key only up to its top-k."""
    stated = config.size("model_max_length" if "model_max_length" in config else "max_position_embeddings")
    top_k = (int(section.number("index_topk", stated)) for section in (config, config.section("dsa_config")))
    return min(stated, *top_k, rope.max_positions if rope else MAX_POSITIONS)


def _check_mask(config: Section, prefix: str, positions: int) -> None:
    """Refuses a layer in which a token does not see exactly the tokens up to itself."""
    if not config.flag("is_causal", default=True):
        raise ValueError("config['is_causal'] is false, but this layer has no bidirectional attention")
    kinds = [str(kind).strip().lower() for kind in config.entries("layer_types")]
    if number := re.search(r"layers\.(\d+)", prefix):
        kinds = kinds[int(number[1]) :][:1] or kinds  # A draft layer is not on the list.
    if local := [kind for kind in kinds if re.search("sliding|chunked|compressed", kind)]:
        raise ValueError(f"config['layer_types'] has {local[0]!r}, but this layer has no sliding_window or the like")
    if kinds or not config.flag("use_sliding_window", default=True):
        return
    for key in ("sliding_window", "sliding_window_size", "attention_chunk_size"):
        if config.values.get(key) != -1 and (window := config.number(key, positions)) < positions:
            raise ValueError(
                f"config[{key!r}] is {window:.0f}, but this layer attends to all of up to {positions} tokens; "
                f"to keep within the window, set model_max_length to {window:.0f}"
            )


def _query_growth(config: Section) -> tuple[float, int] | None:
    """Mistral's scaling of queries by position, as the engines spell it or as transformers does."""
    section, parameters = config.section("llama_4_scaling"), rope_parameters(config)
    if rate := section.number("beta", 0):
        return rate, section.size("original_max_position_embeddings")
    if rate := parameters.number("llama_4_scaling_beta", 0):
        return rate, trained_length(config, parameters)
    return None
