"""The rotary embedding that a config asks for, and its table of cosines and sines."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from mla_core.cache.update import Rotary
from mla_core.layer.section import Section
from mla_core.runtime import checks

MAX_POSITIONS = 1 << 24  # Angles are computed in float32, which holds no larger position exactly.

# Each name that an engine takes, and the kind that it means.
_KINDS = {
    "default": "default",
    "yarn": "yarn",
    "deepseek_yarn": "yarn",
    "deepseek_llama_scaling": "yarn",  # vLLM's name for a YaRN that leaves the softmax scale alone.
    "longrope": "longrope",
    "su": "longrope",
}
_MISTRAL_NAMES = {"beta": "beta_fast", "alpha": "beta_slow"}
_OTHER_ROTATIONS = ("mrope_section", "xdrope_section", "use_fope", "is_deepseek_v4")


class Rope(NamedTuple):
    """A rotation, and what it means for the rest of the layer."""

    style: str
    frequencies: tuple[float, ...]  # Radians per position, for each pair of columns.
    magnitude: float = 1.0  # Of the cosines and sines.
    scale_factor: float = 1.0  # Multiplies the softmax scale.
    max_positions: int = MAX_POSITIONS


@functools.cache
def rotary(rope: Rope, positions: int, device: torch.device) -> Rotary:
    """The table that `update_cache` takes. All layers share it, and it is never freed: a graph may point at it."""
    angles = torch.outer(
        torch.arange(positions, device=device), torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    )
    return Rotary(torch.cat([angles.cos(), angles.sin()], 1) * rope.magnitude, rope.style)


def rope_parameters(config: Section) -> Section:
    """The rope's own section of a config, under whichever name it has."""
    if mistral := config.section("yarn").values:
        renamed = {_MISTRAL_NAMES.get(key, key): value for key, value in mistral.items()}
        return Section("config['yarn']", {"rope_type": "yarn", "mscale_all_dim": 1, **renamed})
    values = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    return Section("config's rope_scaling or rope_parameters", values)


def read_rope(config: Section) -> Rope:
    """The rotation of a layer that has one."""
    parameters, pairs = rope_parameters(config), config.size("qk_rope_head_dim") // 2
    _check_whole_width(config, parameters)
    for section in (config, parameters):
        section.refuse(_OTHER_ROTATIONS, "such rotation")
    if nested := [key for key, value in parameters.values.items() if isinstance(value, dict)]:
        raise ValueError(f"{parameters.name} has a section {nested[0]!r}; it must be this layer's section alone")

    theta = _theta(config, parameters)
    style = "gptj" if config.flag("rope_interleave", default=True) else "neox"
    plain = Rope(style, tuple(theta ** (-pair / pairs) for pair in range(pairs)))
    match _kind(parameters):
        case "yarn":
            return _yarn(plain, theta, config, parameters)
        case "longrope":
            return _longrope(plain, config, parameters)
    return plain


def trained_length(config: Section, parameters: Section) -> int:
    """The context length before it was stretched. Where a config has it twice, transformers takes the outer one."""
    key = "original_max_position_embeddings"
    return (config if key in config else parameters).size(key)


def _theta(config: Section, parameters: Section) -> float:
    outer = config.values.get(config.spelling("rope_theta", "rotary_emb_base"), 10000.0)
    theta = checks.positive("config['rope_theta']", parameters.values.get("rope_theta", outer))
    if (displaced := config.section("rope_parameters").number("rope_theta", theta)) != theta:
        raise ValueError(
            f"config's rope_parameters has rope_theta {displaced}, but its rope_scaling or yarn takes the place of "
            f"that section, and means {theta}; it must have only one of them"
        )
    return theta


def _names(parameters: Section) -> list[str]:
    keys = (key for key in ("rope_type", "type") if key in parameters)
    return [checks.choice("config's rope_type", parameters.values[key], _KINDS) for key in keys]


def _kind(parameters: Section) -> str:
    """Numbers with no type ask for the scaling that they belong to."""
    kinds = {_KINDS[name] for name in _names(parameters)}
    if len(kinds) > 1:
        raise ValueError(f"{parameters.name} has a rope_type and a type, {_names(parameters)}; they must agree")
    if kinds:
        return kinds.pop()
    return "longrope" if "short_factor" in parameters else "yarn" if "factor" in parameters else "default"


def _check_whole_width(config: Section, parameters: Section) -> None:
    """Refuses a config that rotates only some of the rope columns."""
    width, model = config.size("qk_rope_head_dim"), config.values["model_type"]
    if parameters.number("rope_dim", width) != width:
        raise ValueError(f"{parameters.name} has rope_dim {parameters.values['rope_dim']}; it must be {width}")
    if model.startswith("bailing"):  # Its fraction is for the linear attention layers.
        return
    whole = width + config.size("qk_nope_head_dim") if model.startswith("mistral") else width
    for section in (config, parameters):
        key = section.spelling("partial_rotary_factor", "rotary_pct", "rotary_emb_fraction")
        if (fraction := section.number(key, 1)) != 1 and round(fraction * whole) != width:
            raise ValueError(f"{section.name} has {key} {fraction}, but this layer rotates all {width} rope columns")


def _yarn(plain: Rope, theta: float, config: Section, parameters: Section) -> Rope:
    """YaRN leaves the pairs that turn often within the trained length, slows those that do not, and blends between."""
    trained, pairs = trained_length(config, parameters), len(plain.frequencies)
    stretch = parameters.number("factor", 0) or config.size("max_position_embeddings") / trained

    def pair_that_turns(key: str, times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * parameters.number(key, times)), theta)

    fast, slow = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if parameters.flag("truncate", default=True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    most_kept = parameters.number("extrapolation_factor", 1, zero=0)
    kept = (most_kept * (1 - min(max((pair - fast) / (slow - fast or 1e-3), 0), 1)) for pair in range(pairs))
    slowed = (frequency * (k + (1 - k) / stretch) for frequency, k in zip(plain.frequencies, kept, strict=True))
    return Rope(plain.style, tuple(slowed), *_yarn_temperature(parameters, stretch))


def _yarn_temperature(parameters: Section, stretch: float) -> tuple[float, float]:
    """YaRN sharpens the scores: the rope columns' through the table's magnitude, and all through the softmax scale."""
    own, common = (
        1 + 0.1 * parameters.number(key, default, zero=0) * math.log(max(stretch, 1))
        for key, default in (("mscale", 1), ("mscale_all_dim", 0))
    )
    magnitude = own / common * parameters.number("attn_factor", 1)
    stated = parameters.number("attention_factor", 0)
    if stated and not math.isclose(stated, magnitude, rel_tol=1e-4):
        if "mscale" in parameters or "mscale_all_dim" in parameters:
            raise ValueError(
                f"{parameters.name} has attention_factor {stated}, but its mscale and mscale_all_dim give "
                f"{magnitude:.6g}; transformers takes the one and the engines the other, so they must agree"
            )
        magnitude = stated
    # Mistral's switch, as SGLang spells it, as Mistral does, and in vLLM's two ways.
    switches = [parameters.flag(key, default=True) for key in ("apply_yarn_scaling", "apply_scale")]
    applies = all(switches) and stated != 1 and "deepseek_llama_scaling" not in _names(parameters)
    return magnitude, common**2 if applies else 1.0


def _longrope(plain: Rope, config: Section, parameters: Section) -> Rope:
    """LongRoPE within the trained length. Past that it changes every angle, those of cached keys too."""
    trained, divisors = trained_length(config, parameters), parameters.numbers("short_factor", len(plain.frequencies))
    slowed = (frequency / divisor for frequency, divisor in zip(plain.frequencies, divisors, strict=True))
    stretch = max(config.size("max_position_embeddings") / trained, 1)
    usual = math.sqrt(1 + math.log(stretch) / math.log(trained))
    magnitude = parameters.number(parameters.spelling("short_mscale", "attention_factor"), usual)
    return Rope(plain.style, tuple(slowed), magnitude, max_positions=trained)
