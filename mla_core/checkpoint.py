"""What a checkpoint's config says about its attention, read as the engines read it but without them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mla_core.layer.section import Section
from mla_core.runtime import checks

NESTS = ("text_config", "language_config", "llm_config")  # Where a model with images keeps its language model.
FILES = ("config.json", "params.json")  # The second is Mistral's.
# A nested config is saved without what equals its class's defaults, as DeepSeek-VL2's is.
CLASS_DEFAULTS = {kind: {"kv_lora_rank": 512, "qk_rope_head_dim": 64} for kind in ("deepseek_v2", "deepseek_v3")}
V4_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class Model(NamedTuple):
    architecture: str
    attention: str  # "mla", "sparse", "compressed" or "other"
    dtype: str  # That of its activations on a GPU.
    config: Mapping[str, Any]  # The language model's.
    asks_for_fp8: bool = False  # Whether its quantisation names an FP8 cache, which an engine then uses unasked.


def read_model(path: Path) -> Model:
    """From a checkpoint's folder, its `config.json`, or Mistral's `params.json`."""
    file = next((file for file in (*(path / name for name in FILES), path) if file.is_file()), None)
    if file is None:
        problem = f"has no {' or '.join(FILES)}" if path.is_dir() else "does not exist"
        raise ValueError(f"{path} {problem}; for a model on the Hub, first run `hf download MODEL config.json`")
    whole = _read(file, "config")
    if "n_heads" in whole and "architectures" not in whole and "moe" in whole:
        whole = _from_mistral(whole)
    text = whole.section(nest) if (nest := whole.spelling(*NESTS)) in whole else whole
    text = Section(text.name, CLASS_DEFAULTS.get(str(text.values.get("model_type")), {}) | dict(text.values))
    if not (names := whole.entries("architectures") or text.entries("architectures")):
        raise ValueError(f"{file} has no 'architectures', by which the engines choose a model's class")
    for key in ("rope_parameters", "rope_scaling"):
        text.section(key)
    dtypes = [section.values[key] for section in (text, whole) for key in ("dtype", "torch_dtype") if key in section]
    is_half = bool(dtypes) and _word(dtypes[0]).removeprefix("torch.") in ("float16", "half")
    dtype, fp8 = "float16" if is_half else "bfloat16", _asks_for_fp8(file.parent, whole, text)
    config = dict(text.values) | ({"compress_ratios": ratios} if (ratios := _ratios(text)) else {})
    return Model(str(names[0]).strip(), _attention(Section(text.name, config)), dtype, config, fp8)


def _read(file: Path, name: str) -> Section:
    try:
        return Section(name, json.loads(file.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error


def _from_mistral(params: Section) -> Section:
    """Both engines name the class from the features."""
    architecture = "MistralLarge4" if "dsa" in params else "MistralLarge3" if "kv_lora_rank" in params else "Mixtral"
    named = {"architectures": [f"{architecture}ForCausalLM"], "num_attention_heads": params.size("n_heads")}
    return Section(params.name, {**params.values, **named})


def _ratios(text: Section) -> list[int]:
    """DeepSeek-V4's for each layer, or 0 for one with a window alone. transformers saves them as layer types."""
    rates = V4_RATIOS | dict(text.section("compress_rates").values)
    by_type = [rates.get(str(kind), 0) for kind in text.entries("layer_types")]
    ratios = text.entries("compress_ratios") or (by_type if any(by_type) else [])
    for ratio in ratios:
        checks.integer(f"an entry of {text.name}['compress_ratios']", ratio, 0)
    return ratios


def _attention(text: Section) -> str:
    """Also checks the sizes that this kind needs."""
    if "compress_ratios" in text:
        attention = "compressed"
    elif "kv_lora_rank" in text and text.flag("use_mla", default=True):
        attention = "sparse" if any(key in text for key in ("index_topk", "dsa_config", "dsa")) else "mla"
        text.size("kv_lora_rank"), text.size("qk_rope_head_dim", least=0)
    else:
        return "other"
    text.size("num_attention_heads")
    if "index_topk" in text:
        text.size("index_topk")
    return attention


def _asks_for_fp8(folder: Path, *configs: Section) -> bool:
    """ModelOpt says so in the config or in a file beside it, and compressed-tensors in the config."""
    blocks = [config.section("quantization_config") for config in configs]
    if (beside := folder / "hf_quant_config.json").is_file():
        blocks.append(_read(beside, beside.name))
    for block in (*blocks, *(block.section("quantization") for block in blocks)):
        scheme = block.values.get(block.spelling("kv_cache_scheme", "kv_cache_quant_algo"))
        if isinstance(scheme, Mapping):
            scheme = f"{scheme.get('type')}{scheme.get('num_bits')}"
        if _word(scheme) in ("fp8", "float8"):
            return True
    return False


def _word(value: object) -> str:
    return str(value).strip().lower()
