"""A whole model with no checkpoint: a published config, and weights that an engine draws where they lie."""

import itertools
import json
import zlib
from pathlib import Path
from typing import Any

import torch

LITE: dict[str, Any] = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "torch_dtype": "bfloat16",
    "vocab_size": 102400,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "attention_bias": False,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 4096,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
    "intermediate_size": 10944,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}
TINY = LITE | {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "rope_scaling": LITE["rope_scaling"] | {"factor": 4, "original_max_position_embeddings": 1024},
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
}
# Four of DeepSeek-V3.2's layers with experts, as one of eight tensor-parallel ranks holds them.
SPARSE = LITE | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "vocab_size": 129280 // 8,
    "num_hidden_layers": 4,
    "hidden_size": 7168,
    "num_attention_heads": 128 // 8,
    "num_key_value_heads": 128 // 8,
    "q_lora_rank": 1536,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "rope_scaling": LITE["rope_scaling"] | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 2048 // 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 0.25,  # Of 2.5. Else rounding, where it swaps a random expert, hides what attention does.
}
GAINS = {"q_proj": 1.75, "q_b_proj": 1.5, "o_proj": 0.3, "down_proj": 0.4}
EXPERT_BYTES = 3 << 30  # Roughly. That is sixty times an H100's L2, so sharing them saves no traffic.


def write_config(config: dict[str, Any], folder: Path) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def token_bytes(config: dict[str, Any], dtype: torch.dtype) -> int:
    """Of the cache, in all layers. An indexer's key is FP8, with a float32 scale."""
    latent = (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * dtype.itemsize
    return config["num_hidden_layers"] * (latent + (config["index_head_dim"] + 4 if "index_topk" in config else 0))


@torch.no_grad()
def draw_weights(model: torch.nn.Module) -> None:
    """Weights at unit scale, seeded by their names. Under an engine's dummies of 0.001, any attention would agree."""
    for name, weight in model.named_parameters():
        if weight.ndim < 2:
            weight.fill_(name.endswith("norm.weight"))
        else:
            deviation = 1 if "embed" in name else GAINS.get(name.split(".")[-2], 1) / weight.shape[-1] ** 0.5
            weight.normal_(
                0, deviation, generator=torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            )


def share_experts(method: Any) -> None:
    """Has the layers that an engine's `method` makes take turns at `EXPERT_BYTES` of experts, so two engines fit."""
    create, layers, sets = method.create_weights, itertools.count(), dict[Any, torch.Tensor]()

    def create_and_share(self: Any, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        create(self, layer, *args, **kwargs)
        weights = {name: layer.get_parameter(name) for name in ("w13_weight", "w2_weight")}
        turn = next(layers) % max(round(EXPERT_BYTES / sum(weight.nbytes for weight in weights.values())), 1)
        for name, weight in weights.items():
            weight.data = sets.setdefault((turn, name), weight.data)

    method.create_weights = create_and_share
