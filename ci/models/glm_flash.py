"""A small random checkpoint of GLM-5.3-Flash, for `pooled_keys.batches`."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from ci.models import pooled_keys
from ci.models.checkpoints import SHARPNESS, Weights
from ci.models.pooled_keys import FACTS, HIDDEN, IS_SILENT, ONE, RANK, VOCABULARY, wire

GROUPS, HEAD = 512, 256
LAYER = "model.language_model.layers"
TEXT: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "pad_token_id": None,
    "hidden_size": HIDDEN,
    "intermediate_size": 256,
    "rms_norm_eps": 1e-5,  # In its recurrent layers vLLM takes no other.
    "num_hidden_layers": 3,
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense"] * 3,
    "max_position_embeddings": 8192,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "linear_num_heads": 4,
    "index_topk": GROUPS * pooled_keys.GROUP,
    "index_kpool": pooled_keys.GROUP,
    # Only vLLM reads these.
    "mhc": True,
    "mla_use_nope": True,
    "indexer_rope_interleave": True,
    "num_nextn_predict_layers": 1,
}
VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": HIDDEN}


def glm_flash(path: Path, *, mtp: bool = False) -> Path:
    """A recurrent layer between two sparse ones. With `mtp`, drafts are mostly right if their attention is."""
    torch.manual_seed(0)
    config = transformers.Glm5NextConfig(text_config=TEXT, vision_config=VISION | {"projection_intermediate_size": 64})
    model = transformers.Glm5NextForConditionalGeneration(config)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            gain = SHARPNESS if name.endswith("q_b_proj") else 1.0
            torch.nn.init.normal_(module.weight, std=gain * module.in_features**-0.5)
    model.to(torch.bfloat16).save_pretrained(path)
    weights = load_file(path / "model.safetensors")
    weights["model.language_model.embed_tokens.weight"].copy_(pooled_keys.embedding())
    for name, weight in weights.items():
        if name.startswith(LAYER) and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:FACTS] = 0
    for layer in (0, 2):
        _plant(_within(weights, f"{LAYER}.{layer}.self_attn."))
    if mtp:
        _add_draft_layer(weights)
    save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
    return path


def _within(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _plant(attention: Weights) -> None:
    """A group is silent only if all its tokens are, and the first column of a silent key repels every query."""
    pooled_keys.rank_keys(*(attention[f"indexer.{name}.weight"] for name in ("wk", "wq_b", "weights_proj")))
    gate = attention["indexer.index_kpool_compress_gate"].zero_()
    gate[:, RANK], gate[:, IS_SILENT] = 8, -40
    wire(attention["q_a_proj.weight"], 0, ONE, 1)
    wire(attention["kv_a_proj_with_mqa.weight"], 0, IS_SILENT, 8)
    wire(attention["q_b_proj.weight"], slice(0, None, HEAD), 0, -16)
    wire(attention["kv_b_proj.weight"], slice(0, None, 2 * HEAD), 0, 16)


def _add_draft_layer(weights: Weights) -> None:
    """A copy of the first layer. The others are turned down, and no stream of the model is mixed with another."""
    for name, weight in weights.items():
        if name.startswith((f"{LAYER}.1", f"{LAYER}.2")) and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight /= 16
        elif name.endswith(("hc_attn_scale", "hc_ffn_scale")):
            weight.zero_()
    draft = {name: weight for name, weight in _within(weights, f"{LAYER}.0.").items() if "hc_" not in name}
    draft |= {f"{name}.weight": draft["input_layernorm.weight"] for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["eh_proj.weight"] = torch.eye(HIDDEN, 2 * HIDDEN, dtype=torch.bfloat16)
    weights |= {f"{LAYER}.3.{name}": weight.clone() for name, weight in draft.items()}
