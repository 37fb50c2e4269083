"""The shared checkpoints, with what SGLang wants otherwise than vLLM."""

import functools
import json
import re
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from ci.engines.sglang.engine import ON_GPU
from ci.models import checkpoints

EXPERTS = 8
# SGLang's draft layer always has experts, and on a GPU its fused norm needs more than 256 columns.
DRAFT_SIZES = {
    "hidden_size": 512,
    "moe_intermediate_size": checkpoints.SIZES["intermediate_size"],
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}
SMALL_TOWER = {"num_hidden_layers": 1, "vt_hidden_size": 1152, "text_hidden_size": 256}
FP8_KEYS = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}

BLOCK = 128
BYTES = {"fp8-weights": torch.float8_e4m3fn, "int8-weights": torch.int8}
QUANTISED = ("kv_b_proj", "o_proj")
UNQUANTISED = ["fused_qkv_a_proj_with_mqa", "q_b_proj", "gate_proj", "up_proj", "down_proj"]


def edit(path, change_weights=dict, **config):
    file = path / "model.safetensors"
    save_file({name: w.clone() for name, w in change_weights(load_file(file)).items()}, file, {"format": "pt"})
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | config))
    return path


def with_draft_experts(weights):
    """The draft layer's MLP becomes the shared expert, and the routed ones add nothing."""
    mlp = "model.layers.2.mlp."
    for name in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
        weights[f"{mlp}shared_experts.{name}"] = shared = weights.pop(mlp + name)
        weights |= {f"{mlp}experts.{expert}.{name}": torch.zeros_like(shared) for expert in range(EXPERTS)}
    weights[mlp + "gate.weight"] = weights["lm_head.weight"][:EXPERTS] / 8
    weights[mlp + "gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    return weights


def mtp(path, heads=16):
    with mock.patch.dict(checkpoints.SIZES, DRAFT_SIZES):
        checkpoints.deepseek(path, heads=heads, mtp=True)
    return edit(path, with_draft_experts, topk_method="noaux_tc", scoring_func="sigmoid")


def with_scale_names(weights):
    """ModelOpt's names, the only published ones that SGLang loads."""
    kept = {name: weight for name, weight in weights.items() if not name.endswith("q_scale")}
    return {re.sub(r"([kv])_scale$", r"\1_proj.\1_scale", name): w.squeeze() for name, w in kept.items()}


def scales(path):
    scheme = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": FP8_KEYS}
    return edit(checkpoints.deepseek(path, scales=True), with_scale_names, quantization_config=scheme)


def quantise(matrix, rows, dtype):
    """The matrix in bytes, a scale for each block of `rows` x `BLOCK`, and the values that these stand for."""
    most = 127 if dtype == torch.int8 else 448
    blocks = matrix.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, rows))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / most
    stored = ((blocks / scales).round() if dtype == torch.int8 else blocks / scales).to(dtype)
    return stored.view_as(matrix), scales.squeeze((-3, -1)), (stored.float() * scales).view_as(matrix)


def quantised(path, dtype):
    """Block scales, as DeepSeek publishes its weights. Only two matrices have them, so that rounding hides no fault."""

    def in_blocks(weights):
        for name in [name for name in weights if name.split(".")[-2] in QUANTISED]:
            weights[name], weights[f"{name}_scale_inv"], _ = quantise(weights[name], BLOCK, dtype)
        return weights

    method = "blockwise_int8" if dtype == torch.int8 else "fp8"
    scheme = {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK], "ignored_layers": UNQUANTISED}
    return edit(checkpoints.deepseek(path), in_blocks, quantization_config={"quant_method": method, **scheme})


def with_rounding(reference, dtype, inputs=False):
    """The transformers model with the values of `quantised`. With `inputs`, it rounds those too, as SGLang does."""
    for name, module in reference.named_modules():
        if name.endswith(QUANTISED):
            module.weight.data = quantise(module.weight.data, BLOCK, dtype)[2]
            if inputs:
                module.register_forward_pre_hook(lambda _, arguments: quantise(arguments[0], 1, dtype)[2])
    return reference


def glm(path):
    """GLM-4.7-Flash's heads: 20 of them, with keys of 192 + 64 and values of 256."""
    with mock.patch.dict(checkpoints.SIZES, qk_nope_head_dim=192, v_head_dim=256):
        checkpoints.deepseek(path, heads=20)
    return edit(path, architectures=["Glm4MoeLiteForCausalLM"])


def deepseek_v2(path):
    return edit(checkpoints.deepseek(path, heads=12, query_lora=False), architectures=["DeepseekV2ForCausalLM"])


def kimi(path):
    """SGLang's recurrent layers need a GPU, so without one both layers are MLA."""
    config = transformers.KimiLinearConfig

    def without_recurrence(linear_attn_config, **sizes):
        return config(linear_attn_config=linear_attn_config | {"kda_layers": [], "full_attn_layers": [1, 2]}, **sizes)

    with mock.patch.object(checkpoints.transformers, "KimiLinearConfig", config if ON_GPU else without_recurrence):
        return checkpoints.kimi_linear(path)


def with_vision(path, architecture, model_type, **config):
    """The language model inside the class that published checkpoints name. No test sends an image."""
    text_config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text("{}")

    def nested(weights):
        return {f"language_model.{name}": weight for name, weight in weights.items()}

    return edit(path, nested, architectures=[architecture], model_type=model_type, text_config=text_config, **config)


def as_kimi_k25(path):
    return with_vision(path, "KimiK25ForConditionalGeneration", "kimi_k25", vision_config=SMALL_TOWER)


CHECKPOINTS = {
    "deepseek": checkpoints.deepseek,
    "long": functools.partial(checkpoints.published, model="deepseek-v3", heads=16),
    "mtp": mtp,
    "scales": scales,
    **{name: functools.partial(quantised, dtype=dtype) for name, dtype in BYTES.items()},
    "12-heads": deepseek_v2,
    "glm": glm,
    "kimi": kimi,
    "kimi-k3": lambda path: with_vision(kimi(path), "KimiK3ForConditionalGeneration", "kimi_k3"),
    "deepseek-k25": lambda path: as_kimi_k25(checkpoints.deepseek(path)),
}
