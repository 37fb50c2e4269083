"""What DeepSeek-V4 rules out, from plain values."""

import pytest

from mla_sglang import rules
from tests.sglang_plugin.test_rules import refusals

V4 = rules.Model("DeepseekV4ForCausalLM", "compressed", "bfloat16", {"compress_ratios": [0, 4, 128]})
V41 = V4._replace(config={"compress_ratios": [0, 2, 1]})
MTP = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}

REFUSED = {
    "V4.1": ("is DeepSeek-V4.1", {}, V41),
    "another model": ("not DeepSeek-V4's layers", {}, V4._replace(architecture="Ernie5_5ForCausalLM")),
    "float16": ("use --dtype bfloat16", {}, V4._replace(dtype="float16")),
    "a 16-bit cache": ("drop --kv-cache-dtype", {"kv_cache_dtype": "bf16"}, V4),
    "another kernel": ("--dsv4-attn-backend trtllm chooses", {"dsv4_attn_backend": "trtllm"}, V4),
    "another prefill": ("--dsv4-prefill-backend cutedsl_h16 chooses", {"dsv4_prefill_backend": "cutedsl_h16"}, V4),
    "a split prompt": ("--enable-prefill-cp is not supported", {"enable_prefill_cp": True}, V4),
    "shards": ("--dcp-size is not supported", {"dcp_size": 2}, V4),
    "determinism": ("--enable-deterministic-inference is not", {"enable_deterministic_inference": True}, V4),
    "a tree": ("use --speculative-eagle-topk 1", MTP | {"speculative_eagle_topk": 2}, V4),
    "DSpark": ("DSPARK is not supported", {"speculative_algorithm": "DSPARK"}, V4),
}


@pytest.mark.parametrize("options", [{}, MTP, {"kv_cache_dtype": "fp8_e4m3", "dsv4_prefill_backend": "auto"}])
def test_usual_commands_are_accepted(options):
    assert refusals(options, V4) == []


@pytest.mark.parametrize("case", REFUSED)
def test_one_reason_is_given(case):
    words, *arguments = REFUSED[case]
    (reason,) = refusals(*arguments)
    assert words in reason


@pytest.mark.parametrize(
    ("variable", "harmless", "refused"),
    [("SGLANG_DSV4_Q8KV8_PREFILL", "0", "True"), ("SGLANG_DSV4_KV_LAYOUT", "auto", "V41")],
)
def test_variables_that_choose_other_kernels_are_refused(variable, harmless, refused, monkeypatch):
    monkeypatch.setenv(variable, harmless)
    assert refusals({}, V4) == []
    monkeypatch.setenv(variable, refused)
    (reason,) = refusals({}, V4)
    assert reason.startswith(variable) and reason.endswith("unset it")


@pytest.mark.parametrize("arch", ["sm80", "sm100", "sm120", "hip"])
def test_only_hopper_is_served(arch):
    assert not list(rules.device_refusals(V4, "sm90"))
    assert "off Hopper" in next(rules.device_refusals(V4, arch))
