"""Runs while SGLang settles its arguments: sets the defaults, and applies the rules before any weights are read."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups.mamba_hook import _platform_supports_mamba_cache_extra_buffer
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution, supports_mamba_cache_extra_buffer
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, ModelConfig, is_deepseek_dsa, uses_compressed_kv_attention
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_platform

from mla_core import settings
from mla_sglang import BACKEND_OPTIONS, INNER_NAMES, NAME, rules
from mla_sglang.launch import Model, Options

DEFAULT_PAGE_SIZE = 64
STOCK_DRAFT_BACKEND = "triton"  # It takes any page size, trees and graphs, on every GPU.


def describe(model: Any) -> Model:
    """SGLang's `ModelConfig`, as the rules read it."""
    config, dtype = model.hf_text_config.to_dict(), str(model.dtype).removeprefix("torch.")
    with_attention = functools.partial(Model, model.hf_config.architectures[0], dtype=dtype, config=config)
    if uses_compressed_kv_attention(model.hf_config):
        return with_attention("compressed")
    if model.attention_arch != AttentionArch.MLA:
        return with_attention("other")
    config.update(kv_lora_rank=model.kv_lora_rank, qk_rope_head_dim=model.qk_rope_head_dim)
    return with_attention("sparse" if is_deepseek_dsa(model.hf_config) else "mla")


def adjust_to_model(args: Any, step: Callable) -> None:
    model = describe(model_config_of(args))
    rules.refuse(rules.model_refusals(model))  # Before this step, which gives some models their own backend.
    if model.attention in INNER_NAMES:
        _take_inner_name(args, model)
    else:
        _choose_page_size(args)
    step(args)


def _take_inner_name(args: Any, model: Model) -> None:
    """SGLang goes on as if it had been given its own backend, and the routes through it that the plugin hooks."""
    option = _options(args, model)
    # Before SGLang has its own say on these, which would name no flag of ours.
    reasons = [*rules.inner_refusals(option, model), *rules.device_refusals(model, _arch(resolved_view(args)))]
    rules.refuse([*reasons, *(_v4_variables() if model.attention == "compressed" else ())])
    names = {name: INNER_NAMES[model.attention] for name in BACKEND_OPTIONS if getattr(args, name) == NAME}
    declare_resolution(args, NAME, **names, **rules.KINDS[model.attention].routes(option))


def _options(args: Any, model: Model) -> Options:
    """The arguments as settled so far, but for those that an inner name has changed."""
    view = resolved_view(args)
    given = (*BACKEND_OPTIONS, *rules.KINDS[model.attention].ROUTES) if model.attention in INNER_NAMES else ()
    return lambda name: getattr(args if name in given else view, name)


def _choose_page_size(args: Any) -> None:
    """Sets the page size as --page-size would, so that all that SGLang derives from it follows."""
    view, model, variable = resolved_view(args), model_config_of(args), settings.page_size()
    if view.page_size is None:
        declare_resolution(args, NAME, page_size=variable or _default_page_size(view, model))
    elif variable and variable != view.page_size:
        rules.refuse([f"MLA_PAGE_SIZE is {variable}, but --page-size is {view.page_size}: give only one of them"])


def _default_page_size(view: Any, model: Any) -> int:
    """A hybrid model's radix cache takes pages only if it can save the recurrent state at their ends."""
    if view.disable_radix_cache or mambaish_config(copy.copy(model)) is None:  # It memoises what cannot be pickled.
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
    if backend in INNER_NAMES.values():
        return step(args)
    declare_resolution(args, NAME, attention_backend="triton")
    step(args)
    declare_resolution(args, NAME, attention_backend=backend)


def check_options(args: Any, step: Callable) -> None:
    view, model, drafter = resolved_view(args), describe(model_config_of(args)), _drafter(args)
    settings.fp8_query()  # A mistyped value fails here, before any weights are read.
    of_options = rules.option_refusals(_options(args, model), model, drafter)
    rules.refuse([*of_options, *rules.device_refusals(model, _arch(view)), *_platform_refusals(view, model)])
    for warning in rules.option_warnings(functools.partial(getattr, view), model):
        logging.getLogger(__name__).warning(warning)
    if not rules.drafts_with_mla(drafter) and view.speculative_draft_attention_backend is None:
        declare_resolution(args, NAME, speculative_draft_attention_backend=STOCK_DRAFT_BACKEND)
    step(args)


def _drafter(args: Any) -> Model | None:
    """A draft layer in the model's own checkpoint has the model's attention."""
    view = resolved_view(args)
    path, revision = view.speculative_draft_model_path, view.speculative_draft_model_revision
    known = rules.algorithms(describe(model_config_of(args)))
    if view.speculative_algorithm not in known or path in (None, view.model_path):
        return None
    return describe(ModelConfig.from_server_args(args, model_path=path, model_revision=revision, is_draft_model=True))


def _platform_refusals(view: Any, model: Model) -> Iterator[str]:
    """These depend on the device, and on what SGLang has made of its environment."""
    if view.speculative_algorithm and model.attention == "mla" and envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.get():
        yield "planning on a second stream is not supported: unset SGLANG_ENABLE_OVERLAP_PLAN_STREAM"
    for phase, usual in (("decode", "full"), ("prefill", "breakable")):
        if (kind := getattr(view.cuda_graph_config, phase).backend) not in (usual, "disabled"):
            yield f"{kind} {phase} graphs are not supported: use --cuda-graph-backend-{phase} {usual} or disabled"
    if view.dcp_size > 1 and view.cuda_graph_config.prefill.backend != "disabled":
        yield "a prefill graph has no place for the LSEs that --dcp-size merges: add --disable-prefill-cuda-graph"
    if settings.kernels() == "torch" and view.device == "cuda" and view.cuda_graph_config.decode.backend != "disabled":
        yield "MLA_KERNELS is torch, which a CUDA graph cannot hold: add --disable-decode-cuda-graph"


def _v4_variables() -> Iterator[str]:
    from sglang.srt.layers.attention.dsv4.sparse_prefill_utils import use_dsv4_q8kv8_sparse_prefill

    if use_dsv4_q8kv8_sparse_prefill():
        yield "SGLANG_DSV4_Q8KV8_PREFILL chooses another kernel for prefills: unset it"
    if envs.SGLANG_DSV4_KV_LAYOUT.get().lower().startswith("v41"):
        yield "SGLANG_DSV4_KV_LAYOUT asks for a format that SGLang writes only on Blackwell: unset it"


def _arch(view: Any) -> str:
    if view.device != "cuda":
        return view.device
    return "hip" if torch.version.hip else f"sm{get_platform().device_sm}"
