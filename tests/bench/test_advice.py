"""`mla-core info MODEL`, on configs as checkpoints have them."""

import json
import re

import pytest

from mla_core import cli

WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
FP8_WEIGHTS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
V3 = {"architectures": ["DeepseekV3ForCausalLM"], "num_attention_heads": 128, "torch_dtype": "bfloat16", **WIDTHS}
V3 |= FP8_WEIGHTS | {"rope_scaling": {"type": "yarn", "factor": 40}}
V32 = V3 | {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}
K25 = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": V3 | {"num_attention_heads": 64}}
V4 = {"architectures": ["DeepseekV4ForCausalLM"], "num_attention_heads": 64, "compress_ratios": [0, 4, 128]}
V4 |= {"index_topk": 512}
V41 = {"architectures": ["DeepseekV41ForCausalLM"], "text_config": V4 | {"compress_ratios": [0, 2, 1]}}
GLM_FLASH = {"architectures": ["Glm5NextForConditionalGeneration"], "text_config": V32 | {"qk_rope_head_dim": 0}}
K31 = {"architectures": ["KimiK31ForConditionalGeneration"], "text_config": V3 | {"dsa_config": {"index_topk": 2048}}}
MISTRAL = {"dim": 7168, "n_heads": 128, "moe": {"num_shared_experts": 1}, "yarn": {"factor": 36}, **WIDTHS}
VL2_TEXT = {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}
VL2 = {"model_type": "deepseek_vl_v2", "language_config": VL2_TEXT}
SMALL_4 = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": V3 | {"model_type": "mistral4"}}
MINICPM3 = V3 | {"architectures": ["MiniCPM3ForCausalLM"], "kv_lora_rank": 256, "qk_rope_head_dim": 32}
AWQ = {"torch_dtype": "float16", "quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemm"}}
LLAMA = {"architectures": ["LlamaForCausalLM"], "num_attention_heads": 32}
TAKES, MAY = "takes it", "may take it"


@pytest.fixture
def info(tmp_path, capsys):
    def info(config, *options):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        status = cli.main(["info", str(tmp_path), "--gpu", "H100", *options])
        out, err = capsys.readouterr()
        assert bool(status) == bool(err) == (not out)
        return err or out

    return info


def verdict(text, engine):
    return next(line for line in text.splitlines() if line.startswith(engine)).removeprefix(engine).strip()


@pytest.mark.parametrize(
    ("config", "options", "vllm", "sglang"),
    [
        (V3, "", TAKES, TAKES),
        (K25, "--gpu rtx4090", TAKES, TAKES),
        (V3, "--gpu mi300x --dtype fp8", "float8_e4m3fnuz", "off NVIDIA GPUs"),
        (V32, "--gpu h20", TAKES, TAKES),
        (V32, "--gpu A40", TAKES, "off Hopper"),
        (V32 | {"dtype": " Float16"}, "--dtype fp8", "only to bfloat16", "use --dtype bfloat16"),
        (V3 | {"architectures": ["KimiLinearForCausalLM"]}, "--dtype fp8", "only on Blackwell", TAKES),
        (V3 | {"architectures": ["NextYearsForCausalLM"]}, "", MAY, MAY),
        (V3 | {"kv_lora_rank": 384}, "", "latent_dim is 384", "latent_dim is 384"),
        (V4, "", TAKES, TAKES),
        (V4, "--gpu a100", "hyper-connections, indexer and output projection need DeepGEMM", "off Hopper"),
        (V4, "--gpu mi300x", "only on Hopper, and this is gfx942", "off Hopper"),
        (V4, "--dtype fp16", "take only bfloat16", "take only bfloat16"),
        (V4 | {"architectures": ["NextYearsForCausalLM"]}, "", "may differ from DeepSeek-V4's", "not DeepSeek-V4's"),
        (V41, "--gpu h200", TAKES, TAKES),
        (V41, "--gpu rtx4090", "indexer needs DeepGEMM", "off Hopper"),
        (GLM_FLASH, "--dtype fp8", TAKES, "of its own kind"),
        (GLM_FLASH, "--gpu A40", "pooled indexer needs DeepGEMM", "of its own kind"),
        (K31, "", "an indexer and a cache writer of its own", "of its own kind"),
        (V32 | {"architectures": ["HYV4ForCausalLM"]}, "", "which has sinks", "of its own kind"),
        (V32 | {"architectures": ["MistralLarge4ForCausalLM"]}, "", "one another's cache", "of its own kind"),
        (MISTRAL, "", MAY, MAY),
        (MISTRAL | {"dsa": {"index_topk": 2048}}, "", "one another's cache", "of its own kind"),
        ({"dim": 4096, "n_heads": 32}, "", "MistralForCausalLM runs without MLA", "does not use MLA"),
        (VL2, "", MAY, MAY),
        (VL2 | {"language_config": VL2_TEXT | {"use_mla": False}}, "", "without MLA", "does not use MLA"),
        (MINICPM3, "", "without MLA", MAY),
        (V3 | {"is_causal": False}, "", "without MLA", TAKES),
        (V3 | AWQ, "", TAKES, TAKES),
        (V3 | {"rope_scaling": None, "rope_parameters": {"rope_type": "yarn"}}, "", TAKES, TAKES),
        (V3 | {"rope_scaling": {"mrope_section": [16, 8, 8]}}, "", TAKES, "time, height and width"),
        (LLAMA, "", "without MLA", "does not use MLA"),
    ],
)
def test_each_engines_verdict(config, options, vllm, sglang, info):
    text = info(config, *options.split())
    for engine, wanted in (("vLLM", vllm), ("SGLang", sglang)):
        got = verdict(text, engine)
        assert wanted in got and got.startswith("refuses") == (wanted not in (TAKES, MAY))


def test_the_flags_the_cache_and_the_kernels(info):
    text = info(V3, "--tp", "8", "--dtype", "fp8", "--drafts", "1")
    assert "MLA_CORE --kv-cache-dtype fp8 --speculative-config" in text and "mla_core --kv-cache-dtype fp8_e4m3" in text
    assert text.count("576 bytes a token") == text.count("for 16 heads") == text.count("32 rows") == 2
    assert "656 bytes a token" in info(V32, "--dtype", "fp8") and "1152 bytes a token" in info(V32)


def test_deepseek_v4s_tokens_and_what_the_flag_displaces(info):
    text = info(V4, "--tp", "8", "--drafts", "1")
    assert "584 bytes a token of the window" in text and "for 8 heads" in text and '"method": "mtp"' in text
    assert "0.75x from 64" in text
    assert '"method": "dspark"' in (text := info(V41, "--drafts", "4")) and "specialised for Hopper" in text


def test_deepseek_v4_as_transformers_saves_it(info):
    kinds = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    assert info(V4 | {"compress_ratios": None, "layer_types": kinds}) == info(V4)


def test_a_folder_in_mistrals_format(tmp_path, capsys):
    (tmp_path / "params.json").write_text(json.dumps(MISTRAL))
    assert cli.main(["info", str(tmp_path), "--gpu", "h100", "--tp", "8"]) == 0
    assert "MistralLarge3ForCausalLM" in (text := capsys.readouterr().out) and "for 16 heads" in text


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ((), "PixtralForConditionalGeneration"),
        (("consolidated-1", "model-1"), "PixtralForConditionalGeneration"),
        (("model-1",), "Mistral's own format"),
    ],
)
def test_the_weights_choose_between_mistrals_two_configs(weights, words, info, tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(MISTRAL | {"vision_encoder": {"patch_size": 14}}))
    for name in weights:
        (tmp_path / f"{name}.safetensors").touch()
    assert words in info(SMALL_4)


def test_another_programs_params_do_not_hide_the_config(info, tmp_path):
    (tmp_path / "params.json").write_text('{"learning_rate": 0.001}')
    assert verdict(info(V3), "vLLM") == TAKES


def test_a_nested_config_has_its_classs_defaults_but_not_its_architecture(info, monkeypatch):
    assert info(VL2).count("for 32 heads") == info(VL2).count("1152 bytes a token") == 2
    monkeypatch.setenv("MLA_CACHE_LAYOUT", "segmented")
    assert info(VL2).count("unset MLA_CACHE_LAYOUT") == 2


@pytest.mark.parametrize(
    ("config", "options", "flags"),
    [
        (V32, "", []),
        (V3 | AWQ, "--dtype fp8", []),
        (V32 | AWQ, "--dtype bf16", ["bfloat16"]),
        (V3, "--dtype fp16", ["float16"]),
        (V32 | {"torch_dtype": None}, "", ["bfloat16"]),
        (V32 | {"torch_dtype": "float32"}, "--dtype fp8", ["bfloat16"]),
    ],
)
def test_the_flags_name_a_dtype_that_the_config_does_not(config, options, flags, info):
    assert re.findall(r" --dtype (\w+)", info(config, *options.split())) == flags * 2


@pytest.mark.parametrize(
    ("block", "beside"),
    [
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}, None),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}, None),
        (None, {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}),
    ],
)
def test_a_quantisation_that_asks_for_an_fp8_cache_gets_one(block, beside, info, tmp_path):
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    config = V3 | {"quantization_config": block}
    assert (text := info(config)).count("576 bytes a token") == text.count("--kv-cache-dtype fp8") == 2
    assert "1152 bytes a token" in (text := info(config, "--dtype", "bf16")) and "name the 16-bit type" in text


def test_drafts_need_a_draft_layer(info):
    keys = ({}, {"num_nextn_predict_layers": 0}, {"num_nextn_predict_layers": 1}, {"dspark_block_size": 4})
    warns = ["a drafter from another checkpoint" in info(V4 | more, "--drafts", "1") for more in keys]
    assert warns == [True, True, False, False]


def test_a_name_on_the_hub_is_no_folder(capsys):
    assert cli.main(["info", "deepseek-ai/DeepSeek-V3"]) == 1 and "hf download" in capsys.readouterr().err


def test_the_layout_counts(info, monkeypatch):
    monkeypatch.setenv("MLA_CACHE_LAYOUT", "segmented")
    assert verdict(info(V3), "vLLM") == TAKES and "unset MLA_CACHE_LAYOUT" in verdict(info(V32), "vLLM")


def test_the_page_size_counts(info, monkeypatch):
    monkeypatch.setenv("MLA_PAGE_SIZE", "32")
    assert verdict(info(V3), "vLLM") == TAKES
    assert "a multiple of 64" in verdict(info(V32), "vLLM") and "has pages of 256" in verdict(info(V4), "vLLM")


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("{", "", "is not JSON"),
        ("[]", "", "config must be a Mapping"),
        (WIDTHS, "", "has no 'architectures'"),
        ({"text_config": V3}, "", "has no 'architectures'"),
        (SMALL_4, "", "so give its params.json"),
        (K25 | {"text_config": WIDTHS}, "", "config['text_config'] has no 'num_attention_heads'"),
        (V3 | {"kv_lora_rank": "512"}, "", "config['kv_lora_rank'] must be an integer"),
        (V3 | {"rope_scaling": "yarn"}, "", "config['rope_scaling'] must be a Mapping"),
        (V3 | {"quantization_config": "fp8"}, "", "config['quantization_config'] must be a Mapping"),
        (V4 | {"compress_ratios": [0, "4"]}, "", "config['compress_ratios'] must be an integer"),
        (V3, "--tp 3", "must divide the model's 128 heads"),
        (V4, "--tp 3", "must divide the model's 64 heads"),
        (V3, "--shape 16x2", "--shape does not go with MODEL"),
    ],
)
def test_a_fault_is_named(config, options, message, info):
    assert message in info(config, *options.split())


def test_a_models_options_need_a_model(capsys):
    assert cli.main(["info", "--tp", "8"]) == 1 and "--tp needs MODEL" in capsys.readouterr().err
