"""What DeepSeek-V4 rules out, from plain values."""

import pytest

from mla_sglang import rules
from tests.sglang_plugin.test_rules import refusals

V4 = rules.Model("DeepseekV4ForCausalLM", "compressed", "bfloat16", {"compress_ratios": [0, 4, 128]})
V41 = V4._replace(config={"compress_ratios": [0, 2, 1]})
MTP = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}

REFUSED = {
    "MTP for V4.1": ("EAGLE is not supported: use DSPARK", MTP, V41),
    "another model": ("not DeepSeek-V4's layers", {}, V4._replace(architecture="Ernie5_5ForCausalLM")),
    "float16": ("use --dtype bfloat16", {}, V4._replace(dtype="float16")),
    "a 16-bit cache": ("drop --kv-cache-dtype", {"kv_cache_dtype": "bf16"}, V4),
    "another kernel": ("kernels itself: drop --dsv4-attn-backend", {"dsv4_attn_backend": "trtllm"}, V4),
    "another prefill": ("kernels itself: drop --dsv4-prefill-backend", {"dsv4_prefill_backend": "cutedsl_h16"}, V4),
    "a split prompt": ("--enable-prefill-cp is not supported", {"enable_prefill_cp": True}, V4),
    "shards": ("--dcp-size is not supported", {"dcp_size": 2}, V4),
    "determinism": ("--enable-deterministic-inference is not", {"enable_deterministic_inference": True}, V4),
    "a tree": ("use --speculative-eagle-topk 1", MTP | {"speculative_eagle_topk": 2}, V4),
    "EAGLE3": ("use NEXTN or EAGLE or DSPARK", {"speculative_algorithm": "EAGLE3"}, V4),
}


@pytest.mark.parametrize("options", [{}, MTP, {"kv_cache_dtype": "fp8_e4m3", "dsv4_prefill_backend": "auto"}])
def test_usual_commands_are_accepted(options):
    assert refusals(options, V4) == []


@pytest.mark.parametrize(("model", "algorithm"), [(V4, "NEXTN"), (V41, "DSPARK")])
def test_advice_names_a_drafter_that_the_model_has_and_warns_of_prefill(model, algorithm):
    advice = rules.advise(model, "sm90", "plain", False, 4)
    assert advice["refusals"] == [] and f"--speculative-algorithm {algorithm} " in advice["flags"]
    assert "of FlashMLA's speed" in advice["warning"]


@pytest.mark.parametrize("case", REFUSED)
def test_one_reason_is_given(case):
    words, *arguments = REFUSED[case]
    (reason,) = refusals(*arguments)
    assert words in reason


@pytest.mark.parametrize("arch", ["sm80", "sm100", "sm120", "hip"])
def test_only_hopper_is_served(arch):
    assert not list(rules.device_refusals(V4, "sm90"))
    assert "off Hopper" in next(rules.device_refusals(V4, arch))
