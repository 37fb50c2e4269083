"""Every change to SGLang's code for a dense model. They are made when the first backend is built."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import is_in_breakable_cuda_graph
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

from mla_sglang import NAME
from mla_sglang.backend import projections
from mla_sglang.backend.attention import Backend, DraftSteps
from mla_sglang.hooking import apply


def choose_path(attention: Any, batch: Any) -> AttnForwardMethod:
    """A prefill graph holds one path for all batches, and only the absorbed one suits them all."""
    if not batch.forward_mode.is_extend_without_speculative() or is_in_breakable_cuda_graph():
        return AttnForwardMethod.MLA
    expands = get_attn_backend().resolve(batch.forward_mode).forward_metadata.expands
    return AttnForwardMethod.MHA if expands else AttnForwardMethod.MLA


def leave_rope_to_us(original: Callable, attention: Any, batch: Any) -> bool:
    if attention.current_attention_backend == NAME:
        return attention.rotary_emb is not None
    return original(attention, batch)


def add_draft_backends(original: Callable, factory: Any, phase: str, table: dict, *args: Any, **options: Any) -> Any:
    """The drafter looks its backends up in tables of its own."""

    def create() -> tuple[str, Any]:
        runner, steps = factory.draft_model_runner, factory.speculative_num_steps
        return NAME, DraftSteps(runner, steps) if options.get("stamps_children") else Backend(runner)

    return original(factory, phase, table | {NAME: create}, *args, **options)


def capture_draft_extend(original: Callable, worker: Any) -> None:
    """This phase gets a graph only if its backend's class is on a local list, so ours stands in for one that is."""
    if not isinstance(worker.draft_extend_attn_backend, Backend):
        return original(worker)
    module: Any = importlib.import_module("sglang.srt.speculative.eagle_worker_v2")
    listed, module.TritonAttnBackend = module.TritonAttnBackend, Backend
    try:
        return original(worker)
    finally:
        module.TritonAttnBackend = listed


def merge_prefills_too(original: Callable, attention: Any, batch: Any) -> bool:
    """On the absorbed path, a prefill attends to each rank's keys as a decode does, and no keys are gathered."""
    return original(attention, batch) or (
        attention.current_attention_backend == NAME and batch.forward_mode.is_extend()
    )


def lse_is_natural(original: Callable, attention_backend: str | None) -> bool:
    return attention_backend == NAME or original(attention_backend)


ABSORBED = "models.deepseek_common.attention_forward_methods.forward_mla"
MIXIN = f"{ABSORBED}.DeepseekMLAForwardMixin"
HOOKS: dict[str, Callable] = {
    f"{MIXIN}._fuse_rope_for_trtllm_mla": leave_rope_to_us,
    f"{MIXIN}._can_fuse_bmm_into_attention": projections.put_off,
    f"{MIXIN}.prepare_q_latent_and_absorb_without_q_lora": projections.plan_without_query_lora,
    f"{MIXIN}.forward_absorb_core": projections.attend,
    "speculative.draft_utils.DraftBackendFactory._create_backend": add_draft_backends,
    "speculative.eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs": capture_draft_extend,
}
DCP_HOOKS: dict[str, Callable] = {
    f"{MIXIN}.is_dcp_mla_decode_phase": merge_prefills_too,
    f"{ABSORBED}.is_mla_dcp_lse_base_on_e": lse_is_natural,
}


@functools.cache
def install() -> None:
    apply(HOOKS)
    AttentionBackendRegistry.register(NAME, choose_path)
    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)  # The latent and rope parts then arrive apart.


@functools.cache
def install_for_dcp() -> None:
    apply(DCP_HOOKS)
