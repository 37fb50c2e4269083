"""`mla-core info MODEL`, on configs as checkpoints have them."""

import json

import pytest

from mla_core import cli

WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
FP8_WEIGHTS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
V3 = {"architectures": ["DeepseekV3ForCausalLM"], "num_attention_heads": 128, "torch_dtype": "bfloat16", **WIDTHS}
V3 |= FP8_WEIGHTS | {"rope_scaling": {"type": "yarn", "factor": 40}}
V32 = V3 | {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}
K25 = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": V3 | {"num_attention_heads": 64}}
V4 = {"architectures": ["DeepseekV4ForCausalLM"], "num_attention_heads": 64, "compress_ratios": [0, 4, 128]}
V41 = {"architectures": ["DeepseekV41ForCausalLM"], "text_config": V4 | {"compress_ratios": [0, 2, 1]}}
GLM_FLASH = {"architectures": ["Glm5NextForConditionalGeneration"], "text_config": V32 | {"qk_rope_head_dim": 0}}
K31 = {"architectures": ["KimiK31ForConditionalGeneration"], "text_config": V3 | {"dsa_config": {"index_topk": 2048}}}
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
        (V32, "--gpu h20", TAKES, "uses sparse attention"),
        (V32, "--gpu A40", TAKES, "uses sparse attention"),
        (V32 | {"dtype": " Float16"}, "--dtype fp8", "only to bfloat16", "uses sparse attention"),
        (V3 | {"architectures": ["KimiLinearForCausalLM"]}, "--dtype fp8", "only on Blackwell", TAKES),
        (V3 | {"architectures": ["NextYearsForCausalLM"]}, "", MAY, MAY),
        (V3 | {"kv_lora_rank": 384}, "", "latent_dim is 384", "latent_dim is 384"),
        (V4, "", TAKES, "compressed cache"),
        (V4, "--gpu a100", "hyper-connections, indexer and output projection need DeepGEMM", "compressed cache"),
        (V4, "--gpu mi300x", "only on Hopper, and this is gfx942", "compressed cache"),
        (V4, "--dtype fp16", "take only bfloat16", "compressed cache"),
        (V4 | {"architectures": ["NextYearsForCausalLM"]}, "", "may differ from DeepSeek-V4's", "compressed cache"),
        (V41, "--gpu h200", TAKES, "compressed cache"),
        (V41, "--gpu rtx4090", "indexer needs DeepGEMM", "compressed cache"),
        (GLM_FLASH, "--dtype fp8", TAKES, "uses sparse attention"),
        (GLM_FLASH, "--gpu A40", "pooled indexer needs DeepGEMM", "uses sparse attention"),
        (K31, "", "an indexer and a cache writer of its own", "uses sparse attention"),
        (V32 | {"architectures": ["HYV4ForCausalLM"]}, "", "which has sinks", "uses sparse attention"),
        (V32 | {"architectures": ["MistralLarge4ForCausalLM"]}, "", "one another's cache", "uses sparse attention"),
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
    assert '"method": "dspark"' in (text := info(V41, "--drafts", "4")) and "specialised for Hopper" in text


def test_the_layout_counts(info, monkeypatch):
    monkeypatch.setenv("MLA_CACHE_LAYOUT", "segmented")
    assert verdict(info(V3), "vLLM") == TAKES and "unset MLA_CACHE_LAYOUT" in verdict(info(V32), "vLLM")


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("{", "", "is not JSON"),
        ("[]", "", "config must be a Mapping"),
        (WIDTHS, "", "has no 'architectures'"),
        (K25 | {"text_config": WIDTHS}, "", "config['text_config'] has no 'num_attention_heads'"),
        (V3 | {"kv_lora_rank": "512"}, "", "config['kv_lora_rank'] must be an integer"),
        (V3, "--tp 3", "must divide the model's 128 heads"),
        (V4, "--tp 3", "must divide the model's 64 heads"),
        (V3, "--shape 16x2", "--shape does not go with MODEL"),
    ],
)
def test_a_fault_is_named(config, options, message, info):
    assert message in info(config, *options.split())


def test_a_models_options_need_a_model(capsys):
    assert cli.main(["info", "--tp", "8"]) == 1 and "--tp needs MODEL" in capsys.readouterr().err
