"""Checkpoints of the other model families, and of drafters and adapters, each in the format that SGLang loads.

Where transformers lacks a family, its checkpoint holds the weights of a DeepSeek that gives the same answers.
"""

import json
import re
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from ci.models import checkpoints
from ci.models.checkpoints import SIZES, YARN
from tests.sglang_plugin import models

# transformers has the class, but does not offer it as a causal model.
transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content[transformers.Mistral4Config] = transformers.Mistral4ForCausalLM

HEADS = 4
FEW_HEADS = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
LORA_RANK = 16
EAGLE3_INPUTS = {"eagle_aux_hidden_state_layer_ids": [0, 1]}

MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_a_proj": "attention.wq_a",
    "self_attn.q_a_layernorm": "attention.q_a_norm",
    "self_attn.q_b_proj": "attention.wq_b",
    "self_attn.kv_a_proj_with_mqa": "attention.wkv_a_with_mqa",
    "self_attn.kv_a_layernorm": "attention.kv_a_norm",
    "self_attn.kv_b_proj": "attention.wkv_b",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
BAILING_NAMES = {"embed_tokens": "word_embeddings", "self_attn.o_proj": "attention.dense", "self_attn": "attention"}
# A query's factor steps up after each 64 positions, so a prompt that loses it on either path goes wrong.
QUERY_SCALING = {"original_max_position_embeddings": 64, "beta": 0.3}


def renamed(weights, names):
    for old, new in names.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    return weights


def read_config(path):
    return json.loads((path / "config.json").read_text())


def old_rope(kind="yarn"):
    """As the published configs that bring their own class have it."""
    scaling = {name: value for name, value in YARN.items() if not name.startswith("rope_")}
    return {"rope_theta": YARN["rope_theta"], "rope_scaling": scaling | {"type": kind}}


def small(path, **options):
    return checkpoints.deepseek(path, heads=HEADS, **options)


def mistral(path, **widths):
    """transformers' format, which SGLang does not load."""
    rope = YARN | {"factor": 16.0, "original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.3}
    sizes = SIZES | FEW_HEADS | widths | {"q_lora_rank": 128, "max_position_embeddings": 1024}
    checkpoints._random_model(transformers.Mistral4Config(**sizes, rope_parameters=rope), path)
    return path


def in_bfloat16(reference):
    """Only the weights: the rope's frequencies stay in float32, as SGLang's do."""
    for weight in reference.parameters():
        weight.data = weight.data.bfloat16()
    return reference


def in_mistrals_format(path, **more):
    config, weights = read_config(path), load_file(path / "model.safetensors")
    for file in path.iterdir():
        file.unlink()
    same = ("vocab_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "num_shared_experts": 1, "expert_hidden_dim": 128}
    params = {name: config[name] for name in (*same, "max_position_embeddings")} | {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": 2,
        "n_heads": HEADS,
        "n_kv_heads": HEADS,
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": YARN["rope_theta"],
        "yarn": {"factor": 16.0, "original_max_position_embeddings": 64, "beta": 32, "alpha": 1, "apply_scale": True},
        "llama_4_scaling": QUERY_SCALING,
        "moe": experts | {"first_k_dense_replace": 3, "route_every_n": 1},
    }
    (path / "params.json").write_text(json.dumps(params | more))
    save_file(renamed(weights, MISTRAL_NAMES), path / "consolidated.safetensors")
    return path


def mistral_small(path):
    return mistral(path, kv_lora_rank=256, qk_nope_head_dim=64)


def pixtral(path):
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    images = {"num_channels": 3, "image_size": 28, "patch_size": 14, "rope_theta": 1e4, "image_token_id": 1}
    return in_mistrals_format(mistral_small(path), vision_encoder=tower | images)


def longcat(path):
    """One layer, which has two of attention."""
    sizes = {name: SIZES[name] for name in ("vocab_size", "hidden_size")} | FEW_HEADS
    experts = {"n_routed_experts": 4, "zero_expert_num": 0, "moe_topk": 2, "expert_ffn_hidden_size": 128}
    config = transformers.LongcatFlashConfig(
        **sizes,
        **experts,
        num_layers=1,
        ffn_hidden_size=512,
        q_lora_rank=128,
        rms_norm_eps=1e-6,
        max_position_embeddings=1024,
        rope_parameters=dict(YARN),
    )
    checkpoints._random_model(config, path)
    return path


def longcat_flash(path):
    """Some releases of transformers write the count of attentions where SGLang reads that of layers."""
    config = {"num_hidden_layers": 1, "zero_expert_type": None, **old_rope("deepseek_yarn")}
    return as_family(longcat(path), "LongcatFlashForCausalLM", **config)


def minicpm3(path):
    factors = [1 + pair / 4 for pair in range(16)]
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 1024, "factor": 1.0}
    config = transformers.MiniCPM3Config(
        **{name: SIZES[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")},
        **FEW_HEADS,
        q_lora_rank=128,
        scale_emb=1,
        rms_norm_eps=1e-6,
        tie_word_embeddings=False,
        max_position_embeddings=1024,
        rope_parameters=rope | {"short_factor": factors, "long_factor": factors},
    )
    checkpoints._random_model(config, path)
    return path


def as_family(path, architecture, names=(), more_weights=dict, **config):
    """The same weights under another class."""
    kept = {name: value for name, value in read_config(path).items() if name != "rope_parameters"}
    (path / "config.json").write_text(json.dumps(kept | old_rope()))
    return models.edit(path, lambda w: more_weights(renamed(w, dict(names))), architectures=[architecture], **config)


def sarvam(path):
    return as_family(small(path), "SarvamMLAForCausalLM", num_experts=8, **old_rope("deepseek_yarn"))


def bailing(path, architecture="BailingMoeV2_5ForCausalLM", **config):
    """Without recurrent layers, which need a GPU."""
    sizes = {"model_type": "bailing_hybrid", "layer_group_size": 1, "num_experts": 1, "head_dim": 128}
    return as_family(small(path), architecture, BAILING_NAMES, **sizes, **config)


def bailing_v3(path):
    """Its gate halves each head's output, and `dense` doubles it again."""

    def with_gate(weights):
        for name in [name for name in weights if name.endswith("dense.weight")]:
            weights[name] = weights[name] * 2
            weights[name.replace("dense", "g_proj")] = weights[name].new_zeros(HEADS, SIZES["hidden_size"])
        return weights

    gate = {"gated_attention_proj_granularity_type": "head_wise", "short_conv_kernel_size": 4}
    return bailing(path, "BailingMoeV3ForCausalLM", more_weights=with_gate, **gate)


def gigachat(path):
    """Without recurrent layers, and with a draft layer for each of three steps. Its norms' gates change nothing."""

    def with_gates(weights):
        for name in [name for name in weights if ".layers.2." in name]:
            weights |= {name.replace(".2.", f".{layer}."): weights[name] for layer in (3, 4)}
        for name in [name for name in weights if name.endswith("norm.weight")]:
            zeros = weights[name].new_zeros(16, len(weights[name]))
            weights[name.replace("weight", "gate_up_projection.weight")] = zeros
            weights[name.replace("weight", "gate_down_projection.weight")] = zeros.T.contiguous()
        return weights

    norms = {"norm_type": "GatedNorm", "layernorm_type": "pre", "use_mla_scaling_factor": False}
    layers = {"full_attention_layers": [0, 1], "num_nextn_predict_layers": 3, "gated_attention": False}
    config = norms | layers | {"model_type": "gigachat3_5"}
    return as_family(small(path, mtp=True), "GigaChat35ForCausalLM", more_weights=with_gates, **config)


def kimi_vl(path):
    text = as_family(small(path, query_lora=False), "DeepseekV3ForCausalLM")
    tower = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    return models.with_vision(text, "KimiVLForConditionalGeneration", "kimi_vl", vision_config=tower)


def deepseek_vl2(path):
    language = read_config(as_family(small(path, query_lora=False), "DeepseekV2ForCausalLM")) | {"use_mla": True}
    (path / "config.json").write_text("{}")
    return models.edit(
        path,
        lambda weights: {f"language.{name}": weight for name, weight in weights.items()},
        model_type="deepseek_vl_v2",
        language_config=language,
        projector_config={"n_embed": SIZES["hidden_size"]},
        tile_tag="2D",
    )


def glm_mtp(path):
    with mock.patch.dict(SIZES, qk_nope_head_dim=192, v_head_dim=256):
        return models.edit(models.mtp(path, heads=5), architectures=["Glm4MoeLiteForCausalLM"])


def eagle3_target(path):
    """An EAGLE3 drafter has no embedding in its residual, so here that adds little, as does the second layer."""

    def turned_down(weights):
        weights["model.embed_tokens.weight"] /= 64
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            weights[f"model.layers.1.{name}.weight"] /= 64
        return weights

    return models.edit(small(path), turned_down)


def eagle3_mla(path):
    """The target's first layer, deaf to the target's hidden states: its drafts are right if its attention is."""

    def first_layer(weights):
        kept = {
            name.removeprefix("model."): w for name, w in weights.items() if not re.search("layers.1|lm_head", name)
        }
        for name in ("q_a_proj", "kv_a_proj_with_mqa"):
            name = f"layers.0.self_attn.{name}.weight"
            kept[name] = torch.cat([kept[name], torch.zeros_like(kept[name])], 1)
        hidden = kept["norm.weight"] = kept["norm.weight"] / 1024  # What one draft step hands the next is then faint.
        return kept | {
            "layers.0.hidden_norm.weight": hidden,
            "fc.weight": hidden.new_zeros(len(hidden), 2 * len(hidden)),
        }

    config = {
        "num_hidden_layers": 1,
        "num_nextn_predict_layers": None,
        "eagle_config": EAGLE3_INPUTS,
        "norm_output": True,
    }
    return models.edit(eagle3_target(path), first_layer, architectures=["Eagle3DeepseekV2ForCausalLM"], **config)


def eagle3_llama(path):
    """A random drafter with ordinary attention, as most published ones have."""
    width = SIZES["hidden_size"]
    sizes = {"vocab_size": 512, "hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=1, head_dim=64, eagle_config=EAGLE3_INPUTS)
    checkpoints._random_model(config, path)

    def with_two_inputs(weights):
        kept = {name.removeprefix("model."): w for name, w in weights.items() if "lm_head" not in name}
        kept = {name: w.repeat(1, 2) if re.search("[qkv]_proj", name) else w for name, w in kept.items()}
        return kept | {"layers.0.hidden_norm.weight": kept["norm.weight"], "fc.weight": torch.eye(width, 2 * width)}

    return models.edit(path, with_two_inputs, architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=None)


def adapter(path, heads=2):
    """It changes the up-projection by about as much as that is large."""
    draw = torch.Generator().manual_seed(0)
    shapes = {"lora_A": (LORA_RANK, SIZES["kv_lora_rank"]), "lora_B": (heads * 256, LORA_RANK)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.kv_b_proj.{name}.weight": (
            torch.randn(shape, generator=draw) * shape[1] ** -0.5
        ).bfloat16()
        for layer in range(2)
        for name, shape in shapes.items()
    }
    save_file(weights, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK // 2, "target_modules": ["kv_b_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return path


def step_counts(path):
    """For adaptive drafting: three steps for a request alone, and one or none in a batch."""
    counts = {"1": {"candidate_steps": [3]}, "2": {"candidate_steps": [1]}, "4": {"candidate_steps": [0]}}
    (path / "steps.json").write_text(json.dumps(counts))
    return path / "steps.json"


def with_adapter(reference, path):
    weights = load_file(path / "adapter_model.safetensors")
    for name, module in reference.named_modules():
        if name.endswith("kv_b_proj"):
            a, b = (weights[f"base_model.model.{name}.lora_{part}.weight"].float() for part in "AB")
            module.weight.data += b @ a / 2
    return reference


CHECKPOINTS = {
    "small": small,
    "small-no-query-lora": lambda path: small(path, query_lora=False),
    "two-heads": lambda path: checkpoints.deepseek(path, heads=2),
    "adapter": adapter,
    "step-counts": step_counts,
    "mistral-large": mistral,
    "mistral-large-3": lambda path: in_mistrals_format(mistral(path)),
    "mistral-small": mistral_small,
    "pixtral": pixtral,
    "longcat": longcat,
    "longcat-flash": longcat_flash,
    "minicpm": minicpm3,
    "sarvam": sarvam,
    "bailing": bailing,
    "bailing-v3": bailing_v3,
    "gigachat": gigachat,
    "small-drafted": lambda path: small(path, mtp=True),
    "kimi-vl": kimi_vl,
    "deepseek-vl2": deepseek_vl2,
    "small-mtp": lambda path: models.mtp(path, heads=HEADS),
    "glm-drafted": glm_mtp,
    "drafted": eagle3_target,
    "drafted-k25": lambda path: models.as_kimi_k25(eagle3_target(path)),
    "eagle3-mla": eagle3_mla,
    "eagle3-llama": eagle3_llama,
}
