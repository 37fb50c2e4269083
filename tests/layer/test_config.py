"""A config means what it means to the engines, in any of their spellings, or is refused by the name of its key."""

import math

import numpy as np
import pytest
import torch

import mla_core as mla
from mla_core.testing.measures import relative_error
from tests.layer.models import (
    KIMI_K3,
    MSCALE,
    SMALL,
    YARN,
    checkpoint,
    hidden_states,
    kimi_k3_formula,
    run_transformers,
)
from tests.layer.server import Server

PLAIN_SCALE = 192**-0.5
NUMBERS = {"factor": 40.0, "original_max_position_embeddings": 32}
LONGROPE = {"original_max_position_embeddings": 1024, "short_factor": [2.0] * 32}


@pytest.fixture(autouse=True)
def reference_ops(monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "torch")


def build(config, tensors=None, prefix=""):
    tensors = {prefix + name: tensor for name, tensor in (tensors or checkpoint(SMALL)).items()}
    return mla.MLAAttention(config, tensors, prefix=prefix, dtype=torch.float32, device="cpu")


def output(keys, **options):
    return Server(build(SMALL | keys, **options)).serve(hidden_states(70), [69, 70])


def yarn(**keys):
    return {"rope_parameters": {"rope_type": "yarn", **NUMBERS, **MSCALE} | keys}


def scaling(**keys):
    return {"rope_scaling": keys}


UNSHARPENED = {"rope_parameters": {"rope_type": "yarn", **NUMBERS, "attention_factor": 1.0}}
MISTRAL = {"factor": 40, "original_max_position_embeddings": 32, "beta": 32, "alpha": 1}
GROWTH = {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.1}

# A spelling; one that transformers checks in test_layer.py; and what it would be if it were misread.
SPELLINGS = {
    "apply_yarn_scaling": (yarn(apply_yarn_scaling=False), UNSHARPENED, yarn()),
    "apply_scale": (yarn(apply_scale=False), UNSHARPENED, yarn()),
    "a switch in words": (yarn(apply_yarn_scaling=" False"), UNSHARPENED, yarn()),
    "a switch that is on": (yarn(apply_yarn_scaling="TRUE", apply_scale=1), yarn(), UNSHARPENED),
    "attention_factor": (yarn(attention_factor=1.0), UNSHARPENED, yarn()),
    "deepseek_llama_scaling": (yarn(rope_type="deepseek_llama_scaling"), UNSHARPENED, yarn()),
    "Mistral's section": ({"yarn": MISTRAL | {"apply_scale": False}}, UNSHARPENED, {}),
    "Mistral's ramp": ({"yarn": MISTRAL | {"beta": 2, "alpha": 0.1}}, yarn(beta_fast=2, beta_slow=0.1), yarn()),
    "deepseek_yarn": (scaling(type=" DeepSeek_YaRN", **NUMBERS, **MSCALE), yarn(), {}),
    "two names for a type": (yarn(rope_type="deepseek_yarn", type="yarn"), yarn(), {}),
    "no type": (scaling(**NUMBERS, **MSCALE), yarn(), {}),
    "mscale_all_dim alone": (scaling(type="yarn", **NUMBERS, mscale_all_dim=1), yarn(), {}),
    "mscale alone": (yarn(mscale=0.5, mscale_all_dim=False), yarn(mscale=0.5, mscale_all_dim=1e-9), yarn()),
    "truncate": (yarn(truncate="false"), yarn(truncate=False), yarn()),
    "an outer trained length": (
        yarn() | {"original_max_position_embeddings": 256}, yarn(original_max_position_embeddings=256), yarn(),
    ),
    "su": (scaling(type="su", **LONGROPE), scaling(type="longrope", **LONGROPE), {}),
    "LongRoPE with no type": (scaling(**LONGROPE), scaling(type="longrope", **LONGROPE), {}),
    "short_mscale": (
        scaling(**LONGROPE, short_mscale=1.5), scaling(**LONGROPE, attention_factor=1.5), scaling(**LONGROPE),
    ),
    "rotary_emb_base": ({"rotary_emb_base": 100}, {"rope_theta": 100}, {}),
    "llama_4_scaling": (
        {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 32}}, scaling(**GROWTH), {},
    ),
    "use_mla_nope": ({"mla_use_nope": None, "use_mla_nope": True}, {"mla_use_nope": True}, {}),
    "a model's defaults": (
        {"model_type": " LongCat_Flash"}, {"mla_scale_q_lora": 1, "mla_scale_kv_lora": 1, "rope_theta": 1e7}, {},
    ),
} | {
    f"{key} is {word!r}": ({key: word}, {key: meant}, {key: not meant})
    for key in ("mla_use_nope", "rope_interleave", "mla_scale_q_lora", "mla_scale_kv_lora")
    for word, meant in (("false", False), ("0", False), (np.False_, False), ("Yes ", True))
}  # fmt: skip


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_spelling_gives_what_it_means(case):
    got, meant, misread = map(output, SPELLINGS[case])
    assert relative_error(got, meant) < 1e-4
    assert relative_error(got, misread) > 0.01


@pytest.mark.parametrize("switch", ["apply_yarn_scaling", "apply_scale"])
def test_mistrals_switch_equals_transformers(switch):
    model, prefix, hidden, want = run_transformers("mistral-large-3")
    config = model.config.to_dict()
    del config["rope_parameters"]["attention_factor"]
    config["rope_parameters"] |= {"mscale_all_dim": 1, switch: False}
    layer = mla.MLAAttention(config, model.state_dict(), prefix=prefix, dtype=torch.float32, device="cpu")
    assert layer.scale == pytest.approx(PLAIN_SCALE)
    assert relative_error(Server(layer).serve(hidden, [200]), want[:200]) < 2e-5


def test_yarn_sharpens_the_softmax_by_default():
    layer = build(SMALL | {"rope_parameters": YARN | MSCALE})
    assert layer.scale == pytest.approx(PLAIN_SCALE * (1 + 0.1 * math.log(40)) ** 2)


@pytest.mark.parametrize("small", ["q_a_proj", "kv_a_proj_with_mqa"])
@pytest.mark.parametrize(
    ("keys", "epsilon"),
    [({"rms_norm_eps": 1e-5}, 1e-5), ({"norm_eps": 1e-4}, 1e-4), ({"model_type": "kimi_linear"}, 1e-5), ({}, 1e-6)],
)
def test_both_norms_take_the_configs_epsilon(keys, epsilon, small):
    tensors, hidden = checkpoint(SMALL), hidden_states(40)
    tensors[f"{small}.weight"] /= 256
    got = Server(build(KIMI_K3 | {"num_attention_heads": 2} | keys, tensors)).serve(hidden, [39, 40])
    assert relative_error(got, kimi_k3_formula(tensors, hidden, epsilon)) < 2e-5
    assert relative_error(got, kimi_k3_formula(tensors, hidden, epsilon * 10)) > 0.05


WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
HARMLESS = [
    {"sliding_window": None},
    {"sliding_window": -1},
    {"sliding_window": 4096},
    {"sliding_window": 128, "model_max_length": 128},
    {"sliding_window": 16, "use_sliding_window": "false"},
    {"sliding_window": 16, "layer_types": ["linear_attention", "full_attention"]},
    WINDOWS,
    {"is_causal": True, "learnable_sink": "false", "param_sink_number": 0, "partial_rotary_factor": 1.0},
    {"model_type": "mistral4", "partial_rotary_factor": 1 / 3},
    scaling(rope_type="default", factor=40.0),
]


@pytest.mark.parametrize("keys", HARMLESS, ids=str)
def test_a_key_that_changes_nothing_is_taken(keys):
    assert torch.equal(output(keys, prefix="model.layers.1.self_attn."), output({}))


def test_a_nested_top_k_bounds_the_positions():
    assert build(SMALL | {"dsa_config": {"index_topk": 100}}).max_positions == 100


REFUSED = [
    ({"sliding_window": 16}, "sliding_window'] is 16.* set model_max_length to 16"),
    ({"sliding_window": 16, "use_sliding_window": True}, "sliding_window'] is 16"),
    ({"sliding_window": "16"}, "sliding_window must be a number"),
    ({"sliding_window_size": 16}, "sliding_window_size"),
    ({"attention_chunk_size": 16}, "attention_chunk_size"),
    (WINDOWS, "layer_types'] has 'sliding_attention'"),
    ({"layer_types": "sliding_attention"}, "layer_types'] must be a list"),
    ({"is_causal": "false"}, "is_causal"),
    ({"mla_use_nope": "never"}, "mla_use_nope'] must be true or false"),
    ({"mla_use_output_gate": "false"}, "g_proj.weight, which this layer would ignore"),
    ({"rope_interleave": 2}, "rope_interleave'] must be true or false"),
    ({"rms_norm_eps": "1e-5"}, "rms_norm_eps must be a number"),
    ({"rms_norm_eps": True}, "rms_norm_eps must be a number"),
    ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
    ({"q_lora_rank": "32"}, "q_lora_rank'] must be an integer"),
    ({"rope_theta": 0}, "rope_theta'] is 0"),
    (yarn(factor="40"), "factor must be a number"),
    (yarn(type="default"), "rope_type and a type"),
    (yarn(attention_factor=1.5), "attention_factor 1.5, but its mscale"),
    (yarn(rope_theta=5e4) | scaling(**NUMBERS), "rope_parameters has rope_theta 50000"),
    (scaling(factor=4.0), "original_max_position_embeddings"),
    (scaling(type="linear", factor=4.0), "rope_type is 'linear'"),
    (scaling(**LONGROPE | {"short_factor": ["2"] * 32}), "short_factor must be a number"),
    (scaling(mrope_section=[8, 12, 12]), "mrope_section"),
    (scaling(rope_dim=32), "rope_dim 32"),
    (scaling(partial_rotary_factor=0.5), "partial_rotary_factor 0.5"),
    ({"rotary_pct": 0.5}, "rotary_pct 0.5"),
    ({"rope_parameters": {"full_attention": YARN}}, "section 'full_attention'"),
    ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
    ({"learnable_sink": True}, "learnable_sink'] is True, but this layer has no sinks"),
    ({"gated_attention_proj_granularity_type": "head_wise"}, "granularity_type"),
    ({"use_mla_scaling_factor": "true"}, "use_mla_scaling_factor"),
    ({"ssmax_scaling": True}, "ssmax_scaling"),
    ({"compress_ratios": [4, 128]}, "compress_ratios"),
]


@pytest.mark.parametrize(("keys", "message"), REFUSED, ids=[message for _, message in REFUSED])
@pytest.mark.parametrize("prefix", ["", "model.layers.0.self_attn."])
def test_what_would_be_misread_is_refused_by_name(keys, message, prefix):
    with pytest.raises((TypeError, ValueError), match=message):
        build({"text_config": SMALL | keys}, prefix=prefix)
