"""The rules answer from plain values, where SGLang is not installed too. `test_refusals` asks them through SGLang."""

import subprocess
import sys

import pytest

from mla_sglang import BACKEND_OPTIONS, rules

WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
DEEPSEEK = rules.Model("DeepseekV3ForCausalLM", "mla", "bfloat16", WIDTHS)
MISTRAL = rules.Model("MistralLarge3ForCausalLM", "mla", "bfloat16", WIDTHS | {"llama_4_scaling": {"beta": 0.1}})
LLAMA = rules.Model("LlamaForCausalLMEagle3", "other", "bfloat16", {})
SPARSE = rules.Model("GlmMoeDsaForCausalLM", "sparse", "bfloat16", WIDTHS | {"index_topk": 2048})
CHAIN = {"speculative_algorithm": "EAGLE3"}
TREE = CHAIN | {"speculative_eagle_topk": 2}
SPLIT = {"enable_two_batch_overlap": True}
OTHER_PREFILL = {"prefill_attention_backend": "fa3"}
WINDOW = {"speculative_draft_window_size": 64}


def refusals(options, model=DEEPSEEK, drafter=None):
    options = {"attention_backend": "mla_core"} | options
    return [*rules.model_refusals(model), *rules.option_refusals(options.get, model, drafter)]


def with_config(model=DEEPSEEK, **config):
    return model._replace(config=model.config | config)


ACCEPTED = {
    "no flags": ({},),
    "a model that no list names": ({}, DEEPSEEK._replace(architecture="NextYearsForCausalLM")),
    "scaled queries": ({}, MISTRAL),
    "flags that are off": ({name: off for name, (off, _) in rules.UNSUPPORTED.items()},),
    "copies of plain rows": (dict.fromkeys(rules.COPY_ROWS, "on"),),
    "the model's dtype by name": ({"kv_cache_dtype": "bf16"},),
    "shards, FP8 and a chain": (CHAIN | {"dcp_size": 8, "kv_cache_dtype": "fp8_e4m3"},),
    "split batches": (SPLIT,),
    "sparse, with FP8 and a chain": (CHAIN | {"kv_cache_dtype": "fp8_e4m3", "dsa_topk_backend": "torch"}, SPARSE),
    "sparse, with its draft layer apart": (CHAIN, SPARSE, SPARSE._replace(architecture="GlmMoeDsaForCausalLMNextN")),
    "sparse, with our name for each phase": (dict.fromkeys(BACKEND_OPTIONS, "mla_core") | CHAIN, SPARSE),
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
    "a sparse drafter": ("the drafter has sparse attention", CHAIN, DEEPSEEK, SPARSE),
    "sparse, a dense drafter": ("the drafter has mla attention", CHAIN, SPARSE, DEEPSEEK),
    "sparse, pooled keys": ("pools its keys", {}, with_config(SPARSE, index_kpool=4)),
    "sparse, sinks": ("attention sinks", {}, with_config(SPARSE, learnable_sink=True)),
    "sparse, no rope": ("keys of 512 + 0", {}, with_config(SPARSE, qk_rope_head_dim=0)),
    "sparse, another family": ("of its own kind", {}, SPARSE._replace(architecture="KimiK31ForConditionalGeneration")),
    "sparse, float16": ("use --dtype bfloat16", {}, SPARSE._replace(dtype="float16")),
    "sparse, a tree": ("use --speculative-eagle-topk 1", TREE, SPARSE),
    "sparse, another route": ("itself: drop --dsa-decode-backend", {"dsa_decode_backend": "tilelang"}, SPARSE),
    "sparse, another prefill": ("drop --prefill-attention-backend", {"prefill_attention_backend": "dsa"}, SPARSE),
    "sparse, one phase": (
        "give --attention-backend mla_core, and drop --decode-attention-backend",
        {"attention_backend": None, "decode_attention_backend": "mla_core"},
        SPARSE,
    ),
    "sparse, the stock drafter": ("one backend", CHAIN | {"speculative_draft_attention_backend": "dsa"}, SPARSE),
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


@pytest.mark.parametrize("name", [*rules.UNSUPPORTED, *rules.sparse.UNSUPPORTED])
def test_a_sparse_model_has_further_unsupported_flags(name):
    [message] = refusals({name: 2}, SPARSE)
    assert message.startswith(f"--{name.replace('_', '-')} is not supported, since ")


@pytest.mark.parametrize(("variable", "value"), [("MLA_CACHE_LAYOUT", "segmented"), ("MLA_PAGE_SIZE", "32")])
def test_sglang_chooses_a_sparse_models_pages(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    [message] = refusals({}, SPARSE)
    assert message.startswith(f"{variable} is {value}, but SGLang ")


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm100", "sm120", "gfx942"])
def test_the_advice_takes_a_sparse_model_only_on_hopper(arch):
    advice = rules.advise(SPARSE, arch, "plain", True, 3)
    assert ["off Hopper" in reason for reason in advice["refusals"]] == [True] * (arch != "sm90")
    assert (advice["is_known"], advice["format"]) == (True, "fp8_ds_mla")


def test_the_advice_warns_of_slower_prefills_only_over_a_bfloat16_cache():
    warnings = [rules.advise(SPARSE, "sm90", "plain", fp8, 0)["warning"] for fp8 in (False, True)]
    assert warnings == [rules.sparse.SLOWER, None]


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
    assert not list(rules.option_warnings(rules.UNTRIED.get, SPARSE))
    options = {"enable_flexkv": True, "enable_multi_layer_eagle": True}
    for model, flags in ((DEEPSEEK, ["--enable-flexkv"]), (SPARSE, ["--enable-flexkv", "--enable-multi-layer-eagle"])):
        warnings = rules.option_warnings(options.get, model)
        assert [warning.partition(" has never been run on a GPU")[0] for warning in warnings] == flags
