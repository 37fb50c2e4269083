"""The checkpoints of the engine tests, and what each needs of any backend."""

import functools
import json
import re

import torch
from safetensors.torch import load_file, save_file

from ci.models import checkpoints

HIDDEN = checkpoints.SIZES["hidden_size"]
BLOCK = 128
IS_QUANTISED = re.compile(r"((?<!weights)(?<!eh)_proj(_with_mqa)?|indexer\.w(k|q_b))\.weight$")
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def twelve_heads(path):
    """Without YaRN, so that its rope reaches as far as its config says."""
    checkpoints.deepseek(path, heads=12, query_lora=False, yarn=False)
    return write(path, read(path)[0] | {"max_position_embeddings": 4096})


def narrow(make, path):
    """Its `kv_b_proj` is the same in int8 and in FP8, as `ci.engines.vllm.narrow_weights` stores it."""
    config, weights = read(make(path))
    for name, weight in weights.items():
        if name.endswith("kv_b_proj.weight"):
            weight.copy_((weight * 128).round().clamp(-15, 15) / 128)
    return write(path, config, weights)


def rounded_to_blocks(make, path):
    """Block-FP8 holds its weights exactly, so transformers reads them as they are."""
    config, weights = read(make(path))
    for name in filter(IS_QUANTISED.search, weights):
        weights[name].copy_(in_blocks(weights[name])[2])
    return write(path, config, weights)


def as_block_fp8(rounded, path):
    """The same model as DeepSeek publishes its own: e4m3, with a scale for each block of 128 by 128."""
    config, weights = read(rounded)
    for name in list(filter(IS_QUANTISED.search, weights)):
        weights[name], weights[f"{name}_scale_inv"], _ = in_blocks(weights[name])
    return write(path, config | {"quantization_config": BLOCK_FP8}, weights)


def in_blocks(weight):
    """The stored values, their scales, and the product. Neighbouring blocks have other scales."""
    rows, columns = (torch.arange(size) // BLOCK for size in weight.shape)
    largest = weight.float().abs().max().log2().ceil().clamp(min=1)
    scales = 2.0 ** (largest - 6 - (rows[:, None] + 2 * columns) % 3)
    stored = (weight / scales).to(torch.float8_e4m3fn)
    return stored, scales[::BLOCK, ::BLOCK].contiguous(), stored.float() * scales


CHECKPOINTS = {
    "deepseek": checkpoints.deepseek,
    "long": functools.partial(checkpoints.published, model="deepseek-v3", heads=16),
    "narrow": functools.partial(narrow, checkpoints.deepseek),
    "mtp": functools.partial(checkpoints.deepseek, mtp=True),
    "scales": functools.partial(checkpoints.deepseek, scales=True),
    "mtp-scales": functools.partial(checkpoints.deepseek, mtp=True, scales=True),
    "12-heads": twelve_heads,
    "experts": checkpoints.with_experts,
    "fp8-blocks": functools.partial(rounded_to_blocks, checkpoints.with_experts),
    "kimi-linear": checkpoints.kimi_linear,
    "fp8-weights": checkpoints.deepseek,
    "fp8-cache": checkpoints.deepseek,
}
UNSCALED = {"scales": "deepseek", "mtp-scales": "mtp"}

MTP = {"method": "mtp", "num_speculative_tokens": 3}
_DRAFTS = {"speculative_config": MTP, "disable_log_stats": False}
_FP8 = {"kv_cache_dtype": "fp8", "hf_overrides": {"quantization_config": checkpoints.FP8_CACHE}}
OPTIONS = {
    "mtp": _DRAFTS,
    "scales": _FP8,
    "mtp-scales": _DRAFTS | _FP8,
    "kimi-linear": {"enable_prefix_caching": True, "max_model_len": 2048},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
    "fp8-weights": {"quantization": "fp8"},
}


def as_kimi_k3(kimi_linear, path):
    """The same function in Kimi K3's form, which transformers lacks: a query LoRA, an output gate, a vision config.

    The LoRA's first matrix is the identity, and the gate lets half through.
    """
    config, weights = read(kimi_linear)
    prefix = "model.layers.1.self_attn."
    weights[prefix + "q_b_proj.weight"] = weights.pop(prefix + "q_proj.weight")
    weights[prefix + "q_a_proj.weight"] = torch.eye(HIDDEN)
    weights[prefix + "q_a_layernorm.weight"] = torch.ones(HIDDEN)
    weights[prefix + "o_proj.weight"] *= 2
    weights[prefix + "g_proj.weight"] = torch.zeros(weights[prefix + "o_proj.weight"].T.shape)
    config = {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "text_config": config | {"q_lora_rank": HIDDEN, "mla_use_output_gate": True},
        "vision_config": {"vt_num_hidden_layers": 1},
    }
    return write(path, config, {f"language_model.{name}": weight for name, weight in weights.items()})


def dspark_drafter(deepseek, path):
    """A drafter of one layer, a copy of the model's first, whose block of tokens attends to itself in full."""
    config, weights = read(deepseek)
    draft = {name.removeprefix("model."): weight for name, weight in weights.items() if ".layers.0." in name}
    draft |= {f"{name}.weight": torch.ones(HIDDEN) for name in ("context_norm", "final_norm")}
    draft |= {f"markov_head.markov_w{n}.weight": torch.zeros(config["vocab_size"], 64) for n in (1, 2)}
    draft["context_proj.weight"] = torch.eye(HIDDEN)
    config |= {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark", "num_hidden_layers": 1}
    config |= {"target_layer_ids": [0], "num_target_layers": 1, "target_hidden_size": HIDDEN}
    config |= {"markov_rank": 64, "mask_token_id": 2, "n_routed_experts": 0}
    return write(path, config, draft)


def dense_drafter(sparse, path):
    """A sparse model's draft layer without its indexer, as an EAGLE drafter."""
    config, weights = read(sparse)
    own = {name.removeprefix("model.layers.2."): weight for name, weight in weights.items() if ".layers.2." in name}
    outer = {"enorm": "enorm", "hnorm": "hnorm", "fc": "eh_proj", "norm": "shared_head.norm"}
    outer |= {"embed_tokens": "embed_tokens", "lm_head": "shared_head.head"}
    draft = {f"{name}.weight": own.pop(f"{source}.weight") for name, source in outer.items()}
    draft |= {f"layers.0.{name}": weight for name, weight in own.items() if ".indexer." not in name}
    config = {key: value for key, value in config.items() if not key.startswith("index_") and "layer_types" not in key}
    config |= {"architectures": ["EagleDeepSeekMTPModel"], "model_type": "deepseek_v3", "num_hidden_layers": 1}
    return write(path, config, draft)


def read(path):
    return json.loads((path / "config.json").read_text()), load_file(path / "model.safetensors")


def write(path, config, weights=None):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    if weights:
        save_file(weights, path / "model.safetensors")
    return path
