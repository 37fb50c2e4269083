"""What a model's `config.json` says about its attention layers. Keys mean what they mean to transformers."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch

from mla_core.cache.update import Rotary
from mla_core.expanded.prefill import MAX_KEY_WIDTH, MAX_VALUE_WIDTH, check_width
from mla_core.formats.spec import CacheSpec
from mla_core.runtime import checks

MAX_POSITIONS = 1 << 24  # Angles are computed in float32, which holds no larger position exactly.


class Rope(NamedTuple):
    style: str
    frequencies: tuple[float, ...]  # Radians per position, for each pair of columns.
    magnitude: float


class Geometry(NamedTuple):
    """The whole layer's, before it is cut into ranks."""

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
    query_growth: tuple[float, int] | None  # (b, n): a query is multiplied by 1 + b ln(1 + position // n).
    gated: bool


def read_config(config: Mapping[str, Any]) -> Geometry:
    checks.instance("config", config, Mapping)
    config = config.get("text_config") or config
    checks.instance("config['text_config']", config, Mapping)
    hidden, heads, latent, nope, value = (
        _size(config, key)
        for key in ("hidden_size", "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    rope_dim = _size(config, "qk_rope_head_dim", least=0)
    query_rank = _size(config, "q_lora_rank") if config.get("q_lora_rank") else None
    CacheSpec(latent_dim=latent, rope_dim=rope_dim)  # Refuses widths that no cache has.
    check_width("config['qk_nope_head_dim']", nope, MAX_KEY_WIDTH - rope_dim)
    check_width("config['v_head_dim']", value, MAX_VALUE_WIDTH)
    positions = _size(config, "max_position_embeddings" if "model_max_length" not in config else "model_max_length")
    # A sparse model attends to every key for as long as there are no more than its top-k.
    positions = min(positions, int(_number(config, "index_topk", positions)), MAX_POSITIONS)

    model = config.get("model_type")
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    checks.instance("config's rope_scaling or rope_parameters", scaling, Mapping)
    scale, latent_factor, rope, growth = (nope + rope_dim) ** -0.5, 1.0, None, None
    if rope_dim and not config.get("mla_use_nope", model == "kimi_linear"):
        style = "gptj" if config.get("rope_interleave", model != "minicpm3") else "neox"
        rope, sharpening, most = _read_rope(config, scaling, style)
        scale, positions = scale * sharpening, min(positions, most)
    if beta := _number(scaling, "llama_4_scaling_beta", 0):
        growth = (beta, _size(scaling, "original_max_position_embeddings"))
    if query_rank and config.get("mla_scale_q_lora", model == "longcat_flash"):
        scale *= math.sqrt(hidden / query_rank)
    if config.get("mla_scale_kv_lora", model == "longcat_flash"):
        latent_factor = math.sqrt(hidden / latent)
    sizes = (hidden, heads, query_rank, latent, nope, rope_dim, value, positions)
    return Geometry(*sizes, rope, scale, latent_factor, growth, bool(config.get("mla_use_output_gate")))


@functools.cache
def rotary(rope: Rope, positions: int, device: torch.device) -> Rotary:
    """One table for all layers. It is never freed, since a captured graph may point at it."""
    angles = torch.outer(
        torch.arange(positions, device=device), torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    )
    return Rotary(torch.cat([angles.cos(), angles.sin()], 1) * rope.magnitude, rope.style)


def _size(config: Mapping[str, Any], key: str, least: int = 1) -> int:
    if key not in config:
        raise ValueError(f"config has no {key!r}; it must be the config.json of a model with latent attention")
    checks.integer(f"config[{key!r}]", config[key], least)
    return config[key]


def _number(config: Mapping[str, Any], key: str, default: float) -> float:
    """A config says "not set" with null or 0 too."""
    value = config.get(key)
    return checks.positive(f"config's {key}", float(value) if isinstance(value, Real) else value) if value else default


def _read_rope(config: Mapping[str, Any], scaling: Mapping[str, Any], style: str) -> tuple[Rope, float, int]:
    """The rotation, a factor for the softmax scale, and the number of positions that the rotation is right for."""
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    kind = checks.choice("config's rope_type", kind, ("default", "yarn", "longrope"))
    theta = checks.positive("config['rope_theta']", scaling.get("rope_theta", config.get("rope_theta", 10000.0)))
    pairs = config["qk_rope_head_dim"] // 2
    frequencies = [theta ** (-pair / pairs) for pair in range(pairs)]
    if kind == "default":
        return Rope(style, tuple(frequencies), 1.0), 1.0, MAX_POSITIONS

    trained = _size({**config, **scaling}, "original_max_position_embeddings")
    stretch = scaling.get("factor") or _size(config, "max_position_embeddings") / trained
    log_stretch = math.log(max(checks.positive("config's rope factor", stretch), 1))
    if kind == "longrope":  # Past the trained length it changes every angle, those of cached keys too.
        if len(divisors := scaling.get("short_factor", ())) != pairs:
            raise ValueError(f"config's short_factor has {len(divisors)} entries; it must have {pairs}")
        slowed = (frequency / divisor for frequency, divisor in zip(frequencies, divisors, strict=True))
        magnitude = _number(scaling, "attention_factor", math.sqrt(1 + log_stretch / math.log(trained)))
        return Rope(style, tuple(slowed), magnitude), 1.0, trained

    # YaRN leaves the pairs that turn often within the trained length, slows those that do not, and blends between.
    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), theta)

    fast, slow = pair_that_turns(_number(scaling, "beta_fast", 32)), pair_that_turns(_number(scaling, "beta_slow", 1))
    if scaling.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    blends = (min(max((pair - fast) / (slow - fast or 1e-3), 0), 1) for pair in range(pairs))
    slowed = (frequency * (1 - blend + blend / stretch) for frequency, blend in zip(frequencies, blends, strict=True))
    own, common = (1 + 0.1 * _number(scaling, key, 0) * log_stretch for key in ("mscale", "mscale_all_dim"))
    magnitude = own / common if scaling.get("mscale") and scaling.get("mscale_all_dim") else 1 + 0.1 * log_stretch
    return Rope(style, tuple(slowed), _number(scaling, "attention_factor", magnitude)), common**2, MAX_POSITIONS
