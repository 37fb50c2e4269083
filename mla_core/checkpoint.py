"""What a checkpoint's config says about its attention, read as the engines read it but without them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mla_core.layer.section import Section
from mla_core.runtime import checks

NESTS = ("text_config", "language_config", "llm_config")  # Where a model with images keeps its language model.
# A nested config is saved without what equals its class's defaults, as DeepSeek-VL2's is.
CLASS_DEFAULTS = {
    kind: {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": heads}
    for kind, heads in (("deepseek_v2", 32), ("deepseek_v3", 128))
}
UNNAMED = {"deepseek_vl_v2": ["DeepseekVLV2ForCausalLM"]}  # Published without architectures, which the engines supply.
DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "half": "float16"}
V4_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class Model(NamedTuple):
    architecture: str
    attention: str  # "mla", "sparse", "compressed" or "other"
    dtype: str  # That of its activations on a GPU.
    config: Mapping[str, Any]  # The language model's.
    asks_for_fp8: bool = False  # Whether its quantisation names an FP8 cache, which an engine may use unasked.
    names_dtype: bool = True  # Whether the config names `dtype`. If not, the engines each choose their own.


def read_model(path: Path) -> Model:
    """From a checkpoint's folder, its `config.json`, or Mistral's `params.json`."""
    file = _find(path)
    whole = _read(file, "config")
    if _is_mistrals(whole):
        whole = _from_mistral(whole)
    text = whole.section(nest) if (nest := whole.spelling(*NESTS)) in whole else whole
    text = Section(text.name, CLASS_DEFAULTS.get(_word(text.values.get("model_type")), {}) | dict(text.values))
    if not (names := whole.entries("architectures") or UNNAMED.get(_word(whole.values.get("model_type")))):
        raise ValueError(f"{file} has no 'architectures', by which the engines choose a model's class")
    if (architecture := str(names[0]).strip()) == "Mistral3ForConditionalGeneration" and "kv_lora_rank" in text:
        raise ValueError(
            f"{file} has {architecture} in 'architectures', which neither engine runs with MLA; "
            "they need the model in Mistral's own format, so give its params.json"
        )
    for key in ("rope_parameters", "rope_scaling"):
        text.section(key)
    named = [section.values[key] for section in (text, whole) for key in ("dtype", "torch_dtype") if key in section]
    dtype = DTYPES.get(_word(named[0]).removeprefix("torch.")) if named else None
    config = dict(text.values) | ({"compress_ratios": ratios} if (ratios := _ratios(text)) else {})
    attention, fp8 = _attention(Section(text.name, config)), _asks_for_fp8(file.parent, whole, text)
    return Model(architecture, attention, dtype or "bfloat16", config, fp8, names_dtype=dtype is not None)


def _find(path: Path) -> Path:
    """Mistral publishes both files. The engines then read its own, unless the weights are only in the other format."""
    config, params = path / "config.json", path / "params.json"
    is_converted = any(path.glob("model*.safetensors")) and not any(path.glob("consolidated*.safetensors"))
    if params.is_file() and not is_converted and _is_mistrals(_read(params, "config")):
        return params
    for file in (config, params, path):
        if file.is_file():
            return file
    problem = f"has no {config.name} or {params.name}" if path.is_dir() else "does not exist"
    raise ValueError(f"{path} {problem}; for a model on the Hub, first run `hf download MODEL config.json`")


def _read(file: Path, name: str) -> Section:
    try:
        return Section(name, json.loads(file.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error


def _is_mistrals(config: Section) -> bool:
    return "n_heads" in config and "dim" in config and "architectures" not in config


def _from_mistral(params: Section) -> Section:
    """Both engines name the class from the features."""
    if "dsa" in params:
        architecture = "MistralLarge4ForCausalLM"
    elif "vision_encoder" in params:
        architecture = "PixtralForConditionalGeneration"
    elif params.section("moe").values.get("num_shared_experts"):
        architecture = "MistralLarge3ForCausalLM"
    else:
        architecture = "MixtralForCausalLM" if "moe" in params else "MistralForCausalLM"
    named = {"architectures": [architecture], "num_attention_heads": params.size("n_heads")}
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
