"""Small random checkpoints in published formats, built so that a fault in attention shows in the output."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from ci.models import sparse_weights

Weights = dict[str, torch.Tensor]

SIZES: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 3,  # No experts, in a draft layer either.
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
EXPERTS: dict[str, Any] = {
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 1.5,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
SHARPNESS = 2.5  # The deviation of attention scores: a query's weight falls on a handful of keys.
KEY_SIZE = 2.0**-12  # Below FP8's smallest number.
FP8_KEYS = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
FP8_CACHE = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": FP8_KEYS}


def _long_context(mscale: float) -> dict[str, Any]:
    stretch = {"factor": 40.0, "original_max_position_embeddings": 4096, "mscale": mscale, "mscale_all_dim": mscale}
    return {"max_position_embeddings": 163840, "rope_parameters": YARN | stretch}


# Each model's config class, its heads, and what else its attention has that `SIZES` does not say.
PUBLISHED: dict[str, tuple[str, int, dict[str, Any]]] = {
    "deepseek-v3": ("DeepseekV3Config", 128, {"q_lora_rank": 128, **_long_context(1.0)}),
    "deepseek-v2-lite": ("DeepseekV2Config", 16, {"q_lora_rank": None, **_long_context(0.707)}),
    "glm-4.7-flash": (
        "Glm4MoeLiteConfig",
        20,
        {"q_lora_rank": 128, "qk_nope_head_dim": 192, "v_head_dim": 256, "mlp_layer_types": ["dense", "dense"]},
    ),
}


def published(path: Path, model: str, heads: int | None = None) -> Path:
    """Two dense layers with the heads, head widths and rope of a published model. `heads` gives a rank's share."""
    config_class, all_heads, attention = PUBLISHED[model]
    heads = heads or all_heads
    sizes = SIZES | attention | {"num_attention_heads": heads, "num_key_value_heads": heads}
    _random_model(getattr(transformers, config_class)(**sizes), path)
    return path


def with_fp8_scales(source: Path, path: Path, modules: dict[str, str]) -> Path:
    """The same model, but FP8 holds it only with its scales. `modules` says where an engine wants "k", "v" and "q"."""
    config, weights = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    _shrink_keys(weights, config, modules)
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_CACHE}))
    return _save(weights, path)


def deepseek(
    path: Path, *, heads: int = 16, query_lora: bool = True, yarn: bool = True, mtp: bool = False, scales: bool = False
) -> Path:
    """A DeepSeek-V3 of two layers. `mtp` adds a draft layer; `scales` adds FP8 scales that cannot be done without."""
    config = transformers.DeepseekV3Config(
        **SIZES,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=128 if query_lora else None,
        max_position_embeddings=1024,
        rope_parameters=dict(YARN) if yarn else None,
        num_nextn_predict_layers=int(mtp),
    )
    weights = _random_model(config, path)
    if scales:
        _shrink_keys(weights, config.to_dict(), dict.fromkeys("kvq", ""))
    if mtp:
        _add_draft_layer(weights)
    return _save(weights, path)


def with_experts(path: Path, *, heads: int = 12) -> Path:
    """A DeepSeek-V3 whose two layers have experts. A token's id alone chooses them, so rounding cannot."""
    sizes = SIZES | EXPERTS | {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": 128}
    weights = _random_model(transformers.DeepseekV3Config(**sizes), path)
    _route_by_token(weights)
    return _save(weights, path)


def kimi_linear(path: Path, *, heads: int = 6) -> Path:
    """A Kimi-Linear of one recurrent layer and one MLA layer."""
    recurrent = {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 8,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    }
    config = transformers.KimiLinearConfig(
        **SIZES, num_attention_heads=heads, num_key_value_heads=heads, linear_attn_config=recurrent, mla_use_nope=True
    )
    weights = _random_model(config, path)  # transformers saves even a dense MLP under the experts' name.
    return _save({name.replace("block_sparse_moe", "mlp"): weight for name, weight in weights.items()}, path)


def sparse(path: Path, *, glm: bool = False, heads: int = 16, mtp: bool = False, experts: bool = False) -> Path:
    """A DeepSeek-V3.2 for `sparse_weights.batches`, or a GLM-5 whose second layer takes the first one's keys."""
    sizes = SIZES | {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": 128}
    sizes |= {"index_topk": sparse_weights.TOP_K, "index_n_heads": 32, "num_nextn_predict_layers": int(mtp)}
    sizes |= EXPERTS if experts else {}
    if glm:
        sizes |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-6}
        config = transformers.GlmMoeDsaConfig(**sizes, index_topk_pattern="FS", indexer_rope_interleave=True)
    else:
        config = transformers.DeepseekV32Config(**sizes, max_position_embeddings=1024, rope_parameters=dict(YARN))
    weights = _random_model(config, path)
    if experts:
        _route_by_token(weights, first_column=sparse_weights.FACTS)
    sparse_weights.plant(weights, config)
    if mtp:
        _add_draft_layer(weights)
    return _save(weights, path)


def _random_model(config: Any, path: Path) -> Weights:
    """Each matrix keeps the size of its input, except the query's."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            gain = SHARPNESS if name.endswith(("q_proj", "q_b_proj")) else 1.0
            torch.nn.init.normal_(module.weight, std=gain * module.in_features**-0.5)
    model.model.embed_tokens.weight.data.normal_().sign_()  # Already normalised, as a draft layer will see it.
    model.to(torch.bfloat16).save_pretrained(path)
    return load_file(path / "model.safetensors")


def _route_by_token(weights: Weights, first_column: int = 0) -> None:
    experts = EXPERTS["n_routed_experts"]
    columns = slice(first_column, first_column + experts)
    for name, weight in weights.items():
        if ".experts." in name:
            weight.normal_(std=weight.shape[1] ** -0.5)
        if name.endswith(("o_proj.weight", "down_proj.weight")):  # Some columns keep the embedding's signs,
            weight[columns] = 0
        elif name.endswith("mlp.gate.weight"):  # and each expert reads one, with a gain of its own.
            weight.zero_()[:, columns] = torch.linspace(0.5, 2, experts).diag()


def _shrink_keys(weights: Weights, config: dict[str, Any], modules: dict[str, str]) -> None:
    """Moves a power of two from the keys to the queries. The model is the same, but FP8 holds neither unscaled."""
    scales = {"k": 0.03 * KEY_SIZE, "v": 0.03 * KEY_SIZE, "q": 0.05 / KEY_SIZE}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn."
        weights[prefix + "kv_a_layernorm.weight"] *= KEY_SIZE
        weights[prefix + "kv_b_proj.weight"] /= KEY_SIZE
        weights[prefix + "kv_a_proj_with_mqa.weight"][config["kv_lora_rank"] :] *= KEY_SIZE
        query = weights[prefix + ("q_b_proj.weight" if config["q_lora_rank"] else "q_proj.weight")]
        query.unflatten(0, (config["num_attention_heads"], -1))[:, config["qk_nope_head_dim"] :] /= KEY_SIZE
        for name, module in modules.items():
            weights[f"{prefix}{module}{name}_scale"] = torch.tensor([scales[name]])


def _add_draft_layer(weights: Weights) -> None:
    """A copy of the first layer, while the second is turned down: drafts are mostly right if their attention is."""
    for name, weight in weights.items():
        if ".layers.1." in name and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight /= 8
    draft = {name.removeprefix("model.layers.0."): w for name, w in weights.items() if ".layers.0." in name}
    draft |= {f"{name}.weight": weights["model.norm.weight"] for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["eh_proj.weight"] = torch.eye(SIZES["hidden_size"], 2 * SIZES["hidden_size"], dtype=torch.bfloat16)
    draft["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    draft["shared_head.head.weight"] = weights["lm_head.weight"]
    weights |= {f"model.layers.2.{name}": weight.clone() for name, weight in draft.items()}


def _save(weights: Weights, path: Path) -> Path:
    save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
    return path
