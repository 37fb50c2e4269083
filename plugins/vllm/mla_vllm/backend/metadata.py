"""One step's metadata: vLLM's own, with the core's plans beside it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len

import mla_core as mla
from mla_vllm import NAME
from mla_vllm.backend import warm_up
from mla_vllm.backend.fusion import FusedAttention

logger = init_logger("vllm.mla_core")  # vLLM prints only the loggers under its own name.

# Up to this many new tokens, attending to the latents costs less than expanding a long prefix.
SHORT_EXTEND = 128


def batch_limits(config: VllmConfig) -> dict[str, int]:
    scheduler, padded = config.scheduler_config, config.compilation_config.max_cudagraph_capture_size or 0
    requests = max(scheduler.max_num_seqs, padded)
    tokens = max(scheduler.max_num_batched_tokens, padded, requests * max_decode_query_len(config))
    return {"max_requests": requests, "max_tokens": tokens}


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    plan: Callable[[], mla.Step]

    @functools.cached_property
    def step(self) -> mla.Step:
        """The first layer plans for all. A graph therefore holds the planning, and a replay costs the host nothing."""
        return self.plan()


@dataclass
class Metadata(MLACommonMetadata):
    extend: mla.ExtendPlan | None = None  # If the core runs this step's prefills, their plan.


class Builder(MLACommonMetadataBuilder):
    """vLLM makes one for each group of layers and each micro-batch, so their plans never meet."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = SHORT_EXTEND
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, Metadata)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self.spec = layer.impl.spec(self.page_size)
        self.decode_len = max_decode_query_len(vllm_config)
        self.planner = mla.MetadataBuilder(self.spec, heads=self.num_heads, **layer.impl.limits, device=device)
        self.our_prefill = layer.prefill_backend.get_name() == NAME
        self._report(layer.impl.query_dtype)
        if device.type != "cpu":  # The interpreter compiles nothing.
            warm_up.decode(layer, self.planner, self.reorder_batch_threshold)
            if isinstance(layer, FusedAttention):
                warm_up.store(layer, self.spec)
            if self.our_prefill or self.spec.layout != "plain":
                warm_up.prefill(layer, self.spec)

    def _report(self, query_dtype: torch.dtype) -> None:
        choice = mla.choose_decode(
            self.spec, heads=self.num_heads, max_query_len=self.decode_len, device=self.device, query_dtype=query_dtype
        )
        shape = f"{self.num_heads} heads, {self.spec.layout} pages of {self.page_size} in {self.spec.dtype}"
        logger.info_once("MLA_CORE: %s, query in %s; %s", shape, query_dtype, choice.summary)
        if choice.warning:
            logger.warning_once("MLA_CORE: %s", choice.warning)
        if current_platform.is_rocm():
            logger.warning_once("MLA_CORE has never been run with vLLM's ROCm paths; check its output.")

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def build(self, *args: Any, **kwargs: Any) -> Metadata:
        metadata = super().build(*args, **kwargs)
        if (prefill := metadata.prefill) is None:
            return metadata
        prefixes = prefill.chunked_context and prefill.chunked_context.context_lens_list
        # vLLM's own prefill reads a prefix as plain rows.
        if self.our_prefill or (prefixes and self.spec.layout != "plain"):
            lens = prefill.query_lens_cpu, prefixes or [0] * metadata.num_prefills
            metadata.extend = mla.ExtendPlan(self.spec, prefill.block_table, *lens, heads=self.num_heads)
        return metadata

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        max_query_len: int,
        **unused: Any,
    ) -> DecodeMetadata:
        if max_query_len > self.decode_len:  # That bound counts the batch's prefills too, and would widen the tiles.
            max_query_len = max(int(query_start_loc_cpu.diff().max()), self.decode_len)
        inputs = block_table_tensor, seq_lens_device, query_start_loc_device
        plan = functools.partial(self.planner.build, *inputs, max_query_len=max(max_query_len, 1))
        return DecodeMetadata(block_table_tensor, seq_lens_device, None, plan)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The drafter has advanced the lengths in place, so its next layer plans again: a copy has no `step` yet."""
        metadata.decode = replace(metadata.decode)
