"""The rules answer from plain values, where SGLang is not installed too. `test_refusals` asks them through SGLang."""

import subprocess
import sys

import pytest

from mla_sglang import rules

WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
DEEPSEEK = rules.Model("DeepseekV3ForCausalLM", "mla", "bfloat16", WIDTHS)
MISTRAL = rules.Model("MistralLarge3ForCausalLM", "mla", "bfloat16", WIDTHS | {"llama_4_scaling": {"beta": 0.1}})
LLAMA = rules.Model("LlamaForCausalLMEagle3", "other", "bfloat16", {})
CHAIN = {"speculative_algorithm": "EAGLE3"}
TREE = CHAIN | {"speculative_eagle_topk": 2}
SPLIT = {"enable_two_batch_overlap": True}
OTHER_PREFILL = {"prefill_attention_backend": "fa3"}
WINDOW = {"speculative_draft_window_size": 64}


def refusals(options, model=DEEPSEEK, drafter=None):
    options = {"attention_backend": "mla_core"} | options
    return [*rules.model_refusals(model), *rules.option_refusals(options.get, model, drafter)]


def with_config(**config):
    return DEEPSEEK._replace(config=WIDTHS | config)


ACCEPTED = {
    "no flags": ({},),
    "a model that no list names": ({}, DEEPSEEK._replace(architecture="NextYearsForCausalLM")),
    "scaled queries": ({}, MISTRAL),
    "flags that are off": ({name: off for name, (off, _) in rules.UNSUPPORTED.items()},),
    "copies of plain rows": (dict.fromkeys(rules.COPY_ROWS, "on"),),
    "the model's dtype by name": ({"kv_cache_dtype": "bf16"},),
    "shards, FP8 and a chain": (CHAIN | {"dcp_size": 8, "kv_cache_dtype": "fp8_e4m3"},),
    "split batches": (SPLIT,),
    "another drafter's own settings": (
        TREE | WINDOW | {"speculative_draft_attention_backend": "fa3", "speculative_draft_kv_cache_dtype": "fp8_e5m2"},
        DEEPSEEK,
        LLAMA,
    ),
}
REFUSED = {
    "a latent's width": ("latent_dim", {}, with_config(kv_lora_rank=384)),
    "a rope of three axes": ("time, height and width", {}, with_config(rope_scaling={"mrope_section": [8, 12, 12]})),
    "float32": ("use --dtype bfloat16", {"device": "cuda"}, DEEPSEEK._replace(dtype="float32")),
    "another 16-bit cache": ("--kv-cache-dtype auto", {"kv_cache_dtype": "bf16"}, DEEPSEEK._replace(dtype="float16")),
    "the drafter's cache": (
        "--speculative-draft-kv-cache-dtype",
        CHAIN | {"speculative_draft_kv_cache_dtype": "nvfp4"},
    ),
    "transformers' layers": ("--model-impl transformers", {"model_impl": "transformers"}),
    "scaling, split": ("query scaling: drop --enable-two-batch-overlap", SPLIT, MISTRAL),
    "scaling, other prefill": ("query scaling: drop --prefill-attention-backend", OTHER_PREFILL, MISTRAL),
    "shards, other prefill": ("drop --prefill-attention-backend", OTHER_PREFILL | {"dcp_size": 2}),
    "drafts, split": ("verifies drafts: drop --enable-two-batch-overlap", CHAIN | SPLIT),
    "a tree on shards": ("use --speculative-eagle-topk 1", TREE | {"dcp_size": 2}),
    "another drafter on shards": ("drop --dcp-size", CHAIN | {"dcp_size": 2}, DEEPSEEK, LLAMA),
    "an MLA drafter's window": ("drop --speculative-draft-window-size", CHAIN | WINDOW),
    "a sparse drafter": ("sparse attention", CHAIN, DEEPSEEK, DEEPSEEK._replace(attention="sparse")),
    "our name for another drafter": (
        "LlamaForCausalLMEagle3 does not use MLA: drop --speculative-draft-attention-backend",
        CHAIN | {"speculative_draft_attention_backend": "mla_core"},
        DEEPSEEK,
        LLAMA,
    ),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(case):
    assert refusals(*ACCEPTED[case]) == []


@pytest.mark.parametrize("case", REFUSED)
def test_refused_for_one_reason(case):
    words, *arguments = REFUSED[case]
    [message] = refusals(*arguments)
    assert words in message


@pytest.mark.parametrize("name", rules.UNSUPPORTED)
def test_an_unsupported_flag_is_named_with_its_reason(name):
    assert refusals({name: 2}) == [
        f"--{name.replace('_', '-')} is not supported, since {rules.UNSUPPORTED[name][1]}: drop it"
    ]


def test_other_layouts_keep_their_lists(monkeypatch):
    monkeypatch.setenv("MLA_CACHE_LAYOUT", "shuffled")
    assert refusals({}) == []
    assert "MistralLarge3ForCausalLM gets only plain pages" in refusals({}, MISTRAL)[0]
    for name in rules.COPY_ROWS:
        assert f"--{name.replace('_', '-')} expects plain pages" in refusals({name: "on"})[0]


def test_the_rules_import_nothing_of_sglang():
    script = "import sys; sys.modules['sglang'] = None; import mla_sglang.rules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_flag_that_no_gpu_has_run_is_warned_of():
    assert not list(rules.option_warnings(rules.UNTRIED.get))
    [warning] = rules.option_warnings({"dcp_size": 8}.get)
    assert warning.startswith("--dcp-size has never been run on a GPU")
