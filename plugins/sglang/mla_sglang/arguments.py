"""The default page size, and what stops start-up. Each refusal gives the reason and the way out."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups.mamba_hook import _platform_supports_mamba_cache_extra_buffer
from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution, supports_mamba_cache_extra_buffer
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, uses_compressed_kv_attention
from sglang.srt.environ import envs

from mla_core import settings
from mla_sglang import NAME

DEFAULT_PAGE_SIZE = 64
MAX_TREE = 64  # A token's mask is one word.

# These reach the cache only through SGLang's shared MLA layer. Other models mask, scale or store in ways of their own.
MODELS = frozenset(
    {
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
        "DeepseekV3ForCausalLMNextN",
        "Glm4MoeLiteForCausalLM",
        "KimiK25ForConditionalGeneration",
        "KimiK3ForConditionalGeneration",
        "KimiK3LinearForCausalLM",
        "KimiLinearForCausalLM",
    }
)

# Each must keep its neutral value: the backend either lacks the feature or has never been run with it.
UNSUPPORTED: dict[str, Any] = {
    "attn_cp_size": 1,
    "cuda_graph_persistence": None,
    "dcp_size": 1,
    "dllm_algorithm": None,
    "enable_amd_monokernel": False,
    "enable_flexkv": False,
    "enable_kv_cache_sharding": False,
    "enable_lmcache": False,
    "enable_lora": False,
    "enable_multi_layer_eagle": False,
    "enable_nvidia_megakernel": False,
    "enable_page_major_kv_layout": False,
    "enable_prefill_cp": False,
    "enable_torch_compile": False,
    "enable_two_batch_overlap": False,
    "enable_unified_cache_external_linker": False,
    "enable_unified_memory": False,
    "kv_canary": "none",
    "lora_paths": [],  # It turns LoRA on after the last step.
    "prefill_only_disable_kv_cache": False,
    "speculative_adaptive": False,
    "speculative_draft_window_size": None,
    "training_free_loop": None,
    "use_ray": False,  # Its workers load no plugin.
}


def choose_page_size(args: Any, step: Callable) -> None:
    """Sets the page size as --page-size would, so that all that SGLang derives from it follows."""
    view, model, variable = resolved_view(args), model_config_of(args), settings.page_size()
    refuse(model_refusals(model))  # Before this step, which gives some models a backend of their own.
    if view.page_size is None:
        declare_resolution(args, NAME, page_size=variable or _default_page_size(view, model))
    elif variable and variable != view.page_size:
        refuse([f"MLA_PAGE_SIZE is {variable}, but --page-size is {view.page_size}: give only one of them"])
    step(args)


def _default_page_size(view: Any, model: Any) -> int:
    """A hybrid model's radix cache takes pages only if it can save the recurrent state at their ends."""
    if view.disable_radix_cache or mambaish_config(model) is None:
        return DEFAULT_PAGE_SIZE
    saves_states = (
        view.mamba_radix_cache_strategy != "no_buffer"
        and not view.enable_linear_replayssm
        and supports_mamba_cache_extra_buffer(view, model.hf_config)
        and _platform_supports_mamba_cache_extra_buffer()
    )
    return math.gcd(DEFAULT_PAGE_SIZE, view.mamba_track_interval) if saves_states else 1


def allow_paged_trees(args: Any, step: Callable) -> None:
    """This step allows trees on pages only to the names on a local list, so ours stands in for one that is."""
    backend = resolved_view(args).attention_backend
    declare_resolution(args, NAME, attention_backend="triton")
    step(args)
    declare_resolution(args, NAME, attention_backend=backend)


def check_options(args: Any, step: Callable) -> None:
    view = resolved_view(args)
    settings.fp8_query()  # A mistyped value fails here, before any weights are read.
    refuse([*_features(view), *_other_backends(view), *_layout(view)])
    step(args)


def refuse(reasons: Iterable[str]) -> None:
    if reasons := list(reasons):
        raise ValueError(f"{NAME} cannot start. " + "; ".join(reasons))


def model_refusals(model: Any) -> Iterator[str]:
    name = model.hf_config.architectures[0]
    if uses_compressed_kv_attention(model.hf_config):
        yield (
            f"{name} attends to a sliding window and a compressed cache, in layers that only SGLang's own backend "
            "serves: drop the flag"
        )
    elif model.attention_arch != AttentionArch.MLA:
        yield f"{name} does not use MLA: choose another attention backend"
    elif is_deepseek_dsa(model.hf_config):
        yield (
            f"{name} uses sparse attention, whose indexer is part of SGLang's own backend: "
            "use --attention-backend dsa, or vLLM with --attention-backend MLA_CORE_SPARSE"
        )
    elif name not in MODELS or getattr(model.hf_text_config, "llama_4_scaling", None):
        yield f"{name} may attend in a way of its own: choose another attention backend"


def _features(view: Any) -> Iterator[str]:
    for name, neutral in UNSUPPORTED.items():
        if getattr(view, name) not in (neutral, None):
            yield f"--{name.replace('_', '-')} is not supported: drop it"
    if view.speculative_algorithm not in (None, "EAGLE"):  # NEXTN has become EAGLE by now.
        yield f"--speculative-algorithm {view.speculative_algorithm} is not supported: use NEXTN or EAGLE"
    elif (view.speculative_eagle_topk or 1) > 1 and (view.speculative_num_draft_tokens or 0) > MAX_TREE:
        yield f"a tree holds at most {MAX_TREE} drafts: lower --speculative-num-draft-tokens"
    if view.speculative_algorithm and envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.get():
        yield "planning on a second stream is not supported: unset SGLANG_ENABLE_OVERLAP_PLAN_STREAM"
    for phase, usual in (("decode", "full"), ("prefill", "breakable")):
        if (kind := getattr(view.cuda_graph_config, phase).backend) not in (usual, "disabled"):
            yield f"{kind} {phase} graphs are not supported: use --cuda-graph-backend-{phase} {usual} or disabled"
    if settings.kernels() == "torch" and view.device == "cuda" and view.cuda_graph_config.decode.backend != "disabled":
        yield "MLA_KERNELS is torch, which a CUDA graph cannot hold: add --disable-decode-cuda-graph"
    if view.device not in ("cuda", "cpu") or torch.version.hip:
        yield "SGLang takes other paths off NVIDIA GPUs: choose another attention backend"


def _other_backends(view: Any) -> Iterator[str]:
    prefill, decode = attention_backends_of(view)
    if decode != NAME:
        yield f"decoding uses {decode}: use --attention-backend {NAME} or --decode-attention-backend {NAME}"
    elif view.speculative_algorithm and {prefill, view.speculative_draft_attention_backend or NAME} != {NAME}:
        yield f"speculation needs one backend for all phases: give only --attention-backend {NAME}"


def _layout(view: Any) -> Iterator[str]:
    layout, variable = settings.cache_layout(), settings.page_size()
    if variable and variable != view.page_size:
        yield f"MLA_PAGE_SIZE is {variable}, but the prefill backend needs {view.page_size}: unset it"
    if layout == "shuffled" and view.page_size % 16:
        yield f"the page size is {view.page_size}, but the shuffled layout needs a multiple of 16"
    readers_of_rows = {
        "--prefill-attention-backend": attention_backends_of(view)[0] != NAME,
        "--enable-hierarchical-cache": view.enable_hierarchical_cache,
        "--disaggregation-mode": view.disaggregation_mode != "null",
    }
    for flag, is_given in readers_of_rows.items():
        if is_given and layout != "plain":
            yield f"MLA_CACHE_LAYOUT is {layout}, but {flag} expects plain pages: unset MLA_CACHE_LAYOUT, or drop it"
