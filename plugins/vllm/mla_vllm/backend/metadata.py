"""One step's metadata: vLLM's own, with the core's plans beside it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, max_decode_query_len

import mla_core as mla
from mla_vllm import NAME
from mla_vllm.backend import lora, routing
from mla_vllm.backend.fusion import FusedAttention
from mla_vllm.backend.memory import FP8
from mla_vllm.backend.routing import SHORT_EXTEND, Route

logger = init_logger("vllm.mla_core")  # vLLM prints only the loggers under its own name.

FEW_ROWS = 32  # Up to here a 16-bit query over an FP8 cache is about as fast as an FP8 one.


@dataclass
class Metadata(MLACommonMetadata):
    plan: Callable[[], mla.Step] | None = None
    extend: mla.ExtendPlan | None = None  # If the core runs this step's prefills, their plan.

    @functools.cached_property
    def step(self) -> mla.Step:
        """The first layer plans for all. A graph therefore holds the planning, and a replay costs the host nothing."""
        assert self.plan
        return self.plan()


class Builder(MLACommonMetadataBuilder):
    """vLLM makes one for each group of layers and each micro-batch, so their plans never meet."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = SHORT_EXTEND
    supports_draft_decode_metadata_update = True
    supports_non_causal_multi_token_decode = supports_non_causal_multi_token_dcp = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, Metadata, supports_dcp_with_varlen=True)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        layer = layers[0]
        self.spec, self.decode_len = layer.impl.spec(self.page_size), max_decode_query_len(vllm_config)
        world = layer.impl.dcp_world_size  # A connector may have changed the interleave since the layers were made.
        self.shard = mla.Shard(layer.impl.dcp_rank, world, self.cp_kv_cache_interleave_size) if world > 1 else None
        self.planner = mla.MetadataBuilder(self.spec, **layer.impl.planner_options)
        # Other layers, such as Kimi's, call the prefill backend themselves.
        self.impl, is_shared = layer.impl, isinstance(layer, MLAAttention)
        self.our_prefill = layer.prefill_backend.get_name() == NAME or (is_shared and self.impl.prefers_our_prefill)
        self.shares_extends = (
            self.impl.shares_prefixes and is_shared and (self.our_prefill or self.spec.layout != "plain")
        )
        if layer.impl.batch_invariant:  # Where the scheduler cuts a prompt would show in the bits of any prefill.
            self.reorder_batch_threshold = self.planner.max_tokens
        self.usual_threshold = self.reorder_batch_threshold
        self.lora_projection = next((layer.kv_b_proj for layer in layers if lora.is_adapted(layer)), None)
        self._warm_up(layer, layer.impl)

    def _warm_up(self, layer: Any, impl: Any) -> None:
        """vLLM's own trial batches would leave some kernels to a request."""
        impl.scratch()
        prefills = (self.our_prefill or self.spec.layout != "plain") and not impl.batch_invariant
        projects = isinstance(layer, FusedAttention) and layer.projected_tokens
        choice = mla.warm_up(
            mla.KVCache.allocate(self.spec, pages=1, device=self.device, scale=layer._k_scale),
            self.planner,
            impl.dtype,
            decode_len=self.decode_len,
            q_scale=layer._q_scale if impl.query_dtype == FP8 else None,
            rotary=layer.rotary if isinstance(layer, FusedAttention) else None,
            head_dims=(impl.qk_nope_head_dim, impl.v_head_dim) if prefills else None,
            return_lse=self.shard is not None,
            w_uk=layer.W_UK_T if projects else None,
            w_uv=layer.W_UV if projects else None,
            causal=not self.non_causal_multi_token_decode,
            shard=self.shard,
        )
        logger.info_once("MLA_CORE: %s", choice.summary)
        logger.info_once("MLA_CORE: prefill by %s", NAME if self.our_prefill else layer.prefill_backend.get_name())
        if choice.warning:
            logger.warning_once("MLA_CORE: %s", choice.warning)
        is_wide = impl.cache_dtype == FP8 != impl.query_dtype and impl.decode_heads * self.decode_len > FEW_ROWS
        if is_wide and current_platform.is_device_capability(90):
            logger.warning_once(
                "MLA_CORE keeps the query in 16 bits, where vLLM's own backend rounds it to FP8. At this many heads "
                "that can be slower; MLA_FP8_QUERY=on trades the accuracy for speed."
            )
        if self.lora_projection is not None:
            logger.info_once("MLA_CORE: steps with a LoRA adapter prefill more slowly, unless you %s", lora.WAY_OUT)
        if current_platform.is_rocm():
            logger.warning_once("MLA_CORE has never been run with vLLM's ROCm paths; check its output.")

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        self.reorder_batch_threshold, shared_prefixes = self._route(common_attn_metadata)
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        self.reorder_batch_threshold = self.usual_threshold
        metadata.plan = functools.partial(self._plan, common_attn_metadata, metadata.num_decodes)
        # Under context parallelism, vLLM's own prefill gathers a prefix from all ranks.
        if (prefill := metadata.prefill) is None or self.shard:
            return metadata
        prefixes = prefill.chunked_context and prefill.chunked_context.context_lens_list
        # vLLM's own prefill reads a prefix as plain rows.
        if self.our_prefill or (prefixes and self.spec.layout != "plain"):
            lens = prefill.query_lens_cpu, prefixes or [0] * metadata.num_prefills
            options = {"heads": self.num_heads, "shared_prefixes": shared_prefixes}
            metadata.extend = mla.ExtendPlan(self.spec, prefill.block_table, *lens, **options)
        return metadata

    def _route(self, batch: CommonAttentionMetadata) -> Route:
        if batch.max_query_len <= self.decode_len or batch.causal is False or self.impl.batch_invariant:
            return Route(self.usual_threshold, [])
        if self.lora_projection is not None and lora.is_active(self.lora_projection):
            return Route(self.planner.max_tokens, [])
        if self.shard:  # The costs leave out what ranks send one another, and the reserved memory counts on this.
            return Route(self.usual_threshold, [])
        return routing.choose(batch, self.spec, self.impl, self.decode_len, self.shares_extends)

    def _plan(self, batch: CommonAttentionMetadata, decodes: int) -> mla.Step:
        longest = max(batch.max_query_len, 1)
        if longest > self.decode_len:  # That bound counts the batch's prefills too, and would widen the tiles.
            longest = max(int(batch.query_start_loc_cpu[: decodes + 1].diff().max()), self.decode_len)
        inputs = batch.block_table_tensor[:decodes], batch.seq_lens[:decodes], batch.query_start_loc[: decodes + 1]
        return self.planner.build(*inputs, longest, causal=batch.causal is not False, shard=self.shard)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The drafter has advanced the lengths in place, so its next layer plans again."""
        metadata.__dict__.pop("step", None)
