"""What would give wrong tokens stops start-up with the reason and the way out."""

import json
import os
from unittest import mock

import pytest

pytest.importorskip("transformers")

from ci.engines.sglang import engine as sglang_engine
from mla_core.testing.offline import GPUS
from tests.conftest import is_hopper
from tests.sglang_plugin.engines import DCP, FP8, KIMI, MTP, NO_OVERLAP, TREE
from tests.vllm_plugin import info

pytestmark = pytest.mark.slow

SEGMENTED = {"MLA_CACHE_LAYOUT": "segmented"}
SHUFFLED = {"MLA_CACHE_LAYOUT": "shuffled"}
INDEXER = {"index_topk": 64, "index_head_dim": 128}
COMPRESSED = INDEXER | {"head_dim": 512, "sliding_window": 128, "compress_ratios": [4, 128]}


def model(architecture, **config):
    return {"json_model_override_args": json.dumps({"architectures": [architecture], **config})}


def unsupported(name, value=True, **others):
    return {}, {name: value, **others}, f"--{name.replace('_', '-')} is not supported, since "


SPARSE, V4 = model("DeepseekV32ForCausalLM", **INDEXER), model("DeepseekV4ForCausalLM", **COMPRESSED)
ARGUMENTS = {
    "unknown layout": ({"MLA_CACHE_LAYOUT": "tiled"}, {}, "MLA_CACHE_LAYOUT is 'tiled'; it must be one of plain, "),
    "page size in words": ({"MLA_PAGE_SIZE": "big"}, {}, "MLA_PAGE_SIZE is 'big'; it must be a whole number"),
    "unknown query setting": ({"MLA_FP8_QUERY": "maybe"}, {}, "MLA_FP8_QUERY is 'maybe'; it must be one of auto, "),
    "pages off the layout": (SHUFFLED, {"page_size": 24}, "page size is 24, but the shuffled layout needs a multiple"),
    "two page sizes": ({"MLA_PAGE_SIZE": "32"}, {"page_size": 64}, "is 32, but --page-size is 64: give only one"),
    "host cache": (SEGMENTED, {"enable_hierarchical_cache": True}, "--enable-hierarchical-cache expects plain pages"),
    "other prefill": (SHUFFLED, {"prefill_attention_backend": "triton"}, "-backend expects plain pages: unset MLA_"),
    "other decode": ({}, {"decode_attention_backend": "triton"}, "decoding uses triton: use --attention-backend"),
    "other drafter": ({}, MTP | {"speculative_draft_attention_backend": "triton"}, "needs one backend for all phases"),
    "other verifier": ({}, MTP | {"prefill_attention_backend": "triton"}, "needs one backend for all phases"),
    "huge tree": ({}, TREE | {"speculative_eagle_topk": 8, "speculative_num_draft_tokens": 65}, "at most 64 drafts"),
    "n-gram drafts": ({}, {"speculative_algorithm": "NGRAM", "page_size": 1}, "NGRAM is not supported: use NEXTN"),
    "plan stream": ({"SGLANG_ENABLE_OVERLAP_PLAN_STREAM": "1"}, MTP, "unset SGLANG_ENABLE_OVERLAP_PLAN_STREAM"),
    "full prefill graphs": ({}, {"cuda_graph_backend_prefill": "full"}, "use --cuda-graph-backend-prefill breakable"),
    "no MLA": ({}, model("LlamaForCausalLM"), "LlamaForCausalLM does not use MLA: drop --attention-backend"),
    "DeepSeek-V4, another prefill": ({"SGLANG_DSV4_Q8KV8_PREFILL": "1"}, V4, "SGLANG_DSV4_Q8KV8_PREFILL chooses"),
    "DeepSeek-V4, another format": ({"SGLANG_DSV4_KV_LAYOUT": "v41"}, V4, "SGLANG_DSV4_KV_LAYOUT asks for a format"),
    "DeepSeek-V4, deterministic": unsupported("enable_deterministic_inference", **V4),
    "sparse, pooled keys": ({}, model("GlmMoeDsaForCausalLM", **INDEXER, index_kpool=4), "pools its keys"),
    "sparse, another route": ({}, SPARSE | {"dsa_prefill_backend": "tilelang"}, "drop --dsa-prefill-backend"),
    "sparse, another prefill": ({}, SPARSE | {"prefill_attention_backend": "dsa"}, "drop --prefill-attention-backend"),
    "sparse, HiSparse": unsupported("enable_hisparse", **SPARSE),
    "sparse, compiled": unsupported("enable_torch_compile", **SPARSE),
    "sparse, deterministic": unsupported("enable_deterministic_inference", **SPARSE),
    **({} if is_hopper() else {"sparse, off Hopper": ({}, SPARSE, "off Hopper, SGLang gives this model other")}),
    "off the layouts' list": (SEGMENTED, model("MiniCPM3ForCausalLM"), "MiniCPM3ForCausalLM gets only plain pages"),
    "a latent's width": ({}, model("DeepseekV3ForCausalLM", kv_lora_rank=384), "keys that the kernels do not take"),
    "cache format": ({}, {"kv_cache_dtype": "bf16"}, "for float32: use --kv-cache-dtype auto or fp8_e4m3"),
    "FP8, other prefill": ({}, FP8 | {"prefill_attention_backend": "triton"}, "drop --prefill-attention-backend"),
    "tree on shards": ({}, TREE | DCP, "use --speculative-eagle-topk 1"),
    "prefill graphs on shards": ({}, DCP | {"cuda_graph_backend_prefill": "breakable"}, "--disable-prefill-cuda-graph"),
    "LMCache": (SEGMENTED, {"enable_lmcache": True}, "--enable-lmcache expects plain pages"),
    "disaggregation": (SEGMENTED, {"disaggregation_mode": "decode"}, "--disaggregation-mode expects plain pages"),
    "Ray": unsupported("use_ray"),
    "canary": unsupported("kv_canary", "log"),
}


# Kimi-Linear's variables and options, then the page size and the radix cache's strategy that they lead to.
HYBRID = {
    "defaults": ({}, {"disable_overlap_schedule": False}, 64, "extra_buffer"),
    "no overlap": ({}, NO_OVERLAP, 64, "extra_buffer"),
    "the variable": ({"MLA_PAGE_SIZE": "16"}, NO_OVERLAP, 16, "extra_buffer"),
    "no pages": ({"MLA_PAGE_SIZE": "1"}, NO_OVERLAP, 1, "no_buffer"),
    "no buffer": ({}, NO_OVERLAP | {"mamba_radix_cache_strategy": "no_buffer"}, 1, "no_buffer"),
    "replayed states": ({}, NO_OVERLAP | {"enable_linear_replayssm": True}, 1, "no_buffer"),
    "another recurrent backend": ({}, {"linear_attn_backend": "cutedsl"}, 1, "no_buffer"),
    "states saved off the pages": ({}, {"mamba_track_interval": 96}, 32, "extra_buffer"),
    "no radix cache": ({}, {"disable_radix_cache": True, "linear_attn_backend": "cutedsl"}, 64, "auto"),
}


def resolve(path, **options):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    args = ServerArgs(model_path=str(path), **sglang_engine.OPTIONS | options)
    args.resolve_once()
    return args.resolved_dict()


def messages_of_arguments(path):
    messages = dict.fromkeys(ARGUMENTS, "accepted")
    for case, (variables, options, _) in ARGUMENTS.items():
        try:
            with mock.patch.dict(os.environ, variables):
                resolve(path, **options)
        except Exception as error:
            messages[case] = f"{type(error).__name__}: {error}"
    return messages


@pytest.fixture(scope="module")
def messages(checkpoint, tmp_path_factory):
    return sglang_engine.run(messages_of_arguments, checkpoint("mtp"), log=tmp_path_factory.mktemp("refusals") / "log")


@pytest.mark.parametrize("case", ARGUMENTS)
def test_arguments_are_refused(case, messages):
    assert messages[case].startswith("ValueError")
    assert ARGUMENTS[case][2] in messages[case]


BY_THE_CONFIG = ("sparse, pooled keys", "sparse, off Hopper", "off the layouts' list", "a latent's width")


@pytest.mark.parametrize("case", [case for case in BY_THE_CONFIG if case in ARGUMENTS])
def test_info_gives_the_same_reason(case, messages, checkpoint):
    variables, options, _ = ARGUMENTS[case]
    changes, gpu = json.loads(options["json_model_override_args"]), GPUS["sm90" if is_hopper() else "sm80"]
    info.assert_refuses("SGLang", checkpoint("mtp"), changes, variables, messages[case], gpu=gpu)


def pages_and_strategies(path):
    chosen = {}
    for case, (variables, options, *_) in HYBRID.items():
        with mock.patch.dict(os.environ, variables):
            args = resolve(path, **KIMI | options)
        chosen[case] = args["page_size"], args["mamba_radix_cache_strategy"]
    return chosen


def test_a_hybrid_models_page_size_suits_its_radix_cache(checkpoint, tmp_path):
    chosen = sglang_engine.run(pages_and_strategies, checkpoint("kimi"), log=tmp_path / "log")
    assert chosen == {case: row[2:] for case, row in HYBRID.items()}


def install_without_a_target():
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    from mla_sglang.backend import hooks

    del DraftBackendFactory._create_backend
    hooks.install()


def install_after_another_plugin():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    from mla_sglang.backend import hooks

    def list_the_backends(original, factory, phase, table):
        return list(table)

    target = f"{DraftBackendFactory.__module__}.DraftBackendFactory._create_backend"
    HookRegistry.register(target, list_the_backends, HookType.AROUND)
    HookRegistry.apply_hooks()
    hooks.install()
    return DraftBackendFactory._create_backend(None, "decode", {})


def test_another_plugins_hook_does_not_displace_ours(checkpoint, tmp_path):
    assert sglang_engine.run(install_after_another_plugin, log=tmp_path / "log") == ["mla_core"]


def test_a_hook_that_fails_is_not_swallowed(checkpoint, tmp_path):
    with pytest.raises(RuntimeError, match=r"could not hook \S+_create_backend: install an unmodified sglang==1\.0\.1"):
        sglang_engine.run(install_without_a_target, log=tmp_path / "log")
