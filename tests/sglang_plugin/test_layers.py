"""Which layers are admitted. Each is one of SGLang's own classes, with its attention modules and without weights."""

import pkgutil

import pytest
import torch

pytest.importorskip("transformers")

from ci.engines.sglang import engine as sglang_engine

pytestmark = pytest.mark.slow

SHARED = "deepseek_v2.DeepseekV2AttentionMLA"
# A class, what differs in its attention module and in itself, and the words of the refusal.
CASES = {
    "DeepSeek": (SHARED, {}, {}, None),
    "Kimi K3": ("kimi_k3.KimiK3MLAAttention", {}, {}, None),
    "Bailing 2.5": ("bailing_moe_linear.DsV3MLA", {}, {}, None),
    "Bailing 3": ("bailing_moe_v3.DsV3MLA", {}, {}, None),
    "Sarvam": ("sarvam_moe.SarvamMoEMLAAttention", {}, {}, None),
    "MiniCPM3": ("minicpm3.MiniCPM3AttentionMLA", {}, {}, None),
    "own writes": ("dots3_common.modeling.Dots3AttentionMLA", {}, {}, "reaches the cache by itself, in "),
    "own steps": ("mistral_large_4.MistralLarge4AttentionMLA", {}, {}, "replaces prepare_q_latent_without_q_lora"),
    "a gate on one path": ("ernie55.Ernie5_5MlaAttention", {}, {}, "gates its output on the absorbed path alone"),
    "ordinary heads": ("bailing_moe_linear.BailingMoEAttention", {"num_kv_heads": 4}, {}, "one head of 512 + 64"),
    "a window": (SHARED, {"sliding_window_size": 128}, {}, "attends to a sliding window"),
    "a cap": (SHARED, {"logit_cap": 30.0}, {}, "caps its scores"),
    "cross attention": (SHARED, {"is_cross_attention": True}, {}, "is not causal"),
    "another rope": (SHARED, {}, {"rotary_emb": torch.nn.Identity()}, "rotates with Identity"),
    "sinks": (SHARED, {}, {"learnable_sink_param": torch.zeros(4)}, "has attention sinks"),
    "shared keys": (SHARED, {}, {"save_kv_cache": False}, "reads another layer's cache"),
}


def verdicts():
    from sglang.srt.layers.radix_attention import RadixAttention

    from mla_sglang.backend import layers

    found = {}
    for case, (name, attention, attributes, _) in CASES.items():
        module = object.__new__(pkgutil.resolve_name(f"sglang.srt.models.{name}"))
        torch.nn.Module.__init__(module)
        sizes = {"num_heads": 4, "head_dim": 576, "v_head_dim": 512, "num_kv_heads": 1, "scaling": 1, "layer_id": 0}
        for attribute, value in (
            {"attn": RadixAttention(**sizes | attention), "rotary_emb": None} | attributes
        ).items():
            setattr(module, attribute, value)
        found[case] = "; ".join(layers.refusals(layers.find(torch.nn.Sequential(module)), 512, 64))
    return found


@pytest.fixture(scope="module")
def messages(checkpoint, tmp_path_factory):
    return sglang_engine.run(verdicts, log=tmp_path_factory.mktemp("layers") / "log")


@pytest.mark.parametrize("case", CASES)
def test_a_layer_is_admitted_or_refused_with_its_reason(case, messages):
    if words := CASES[case][-1]:
        assert words in messages[case]
        assert messages[case].endswith("drop --attention-backend mla_core")
    else:
        assert messages[case] == ""
