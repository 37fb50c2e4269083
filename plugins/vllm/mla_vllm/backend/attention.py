"""The attention backend: what it accepts, and one layer's cache write, decode and prefill."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonImpl
from vllm.v1.attention.backend import MultipleOf, max_decode_query_len

import mla_core as mla
from mla_vllm import NAME
from mla_vllm.backend import fusion, refusals
from mla_vllm.backend.memory import FP8, EngineMemory, Query
from mla_vllm.backend.metadata import Builder, Metadata
from mla_vllm.backend.routing import SHORT_EXTEND


class Backend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(refusals.page_multiple())]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return mla.settings.page_size() or default_block_size

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **options: Any) -> list[str]:
        inherited = super().validate_configuration(**options | {"block_size": None})  # Ours says more about it.
        ours = refusals.refusals(get_current_vllm_config(), options["dtype"], options["kv_cache_dtype"])
        return [*(refusals.with_way_out(reason, options["kv_cache_dtype"]) for reason in inherited), *ours]


class Impl(EngineMemory, MLACommonImpl):
    supports_pcp = False
    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, self.batch_invariant = get_current_vllm_config(), envs.VLLM_BATCH_INVARIANT
        self.any_pages = self.spec(64)  # vLLM settles the page size later. Nothing that is chosen here depends on it.
        self.decode_heads = self.num_heads * self.dcp_world_size  # A rank attends to its keys for the heads of all.
        # An FP8 query has one static scale, which nothing calibrates after absorption, so only "on" asks for it.
        self.supports_quant_query_input = bool(mla.settings.fp8_query()) and self.cache_dtype == FP8
        self.query_dtype = FP8 if self.supports_quant_query_input else self.dtype
        self.shares_prefixes = bool(config.cache_config.enable_prefix_caching) and mla.settings.share_prefixes()
        self.prefers_our_prefill = config.attention_config.mla_prefill_backend is None and self._is_prefill_faster()
        self.planner_options = self._planner_options(config)
        # Ranks merge before W_UV. A choice by the batch's size would show in a row's bits.
        projects = self.dcp_world_size == 1 and not self.batch_invariant
        self.projected_tokens = mla.max_projected_tokens(self.any_pages, self.num_heads, self.device) if projects else 0
        # vLLM's trial run holds so much for the expanded keys and values, while it asks the backend to reserve its own.
        keys = Builder.determine_chunked_prefill_workspace_size(config)
        self.trial_bytes = keys * self.num_heads * (self.qk_nope_head_dim + self.v_head_dim) * self.dtype.itemsize
        self.scratch_bytes = mla.workspace_bytes(self.any_pages, **self.planner_options)
        fusion.watch_for_layers()

    def _is_prefill_faster(self) -> bool:
        try:
            choice = mla.choose_prefill(self.any_pages, (self.qk_nope_head_dim, self.v_head_dim), self.device)
        except ValueError:  # The core's prefill takes no such heads.
            return False
        return choice.warning is None and self.dcp_world_size == 1

    def _planner_options(self, config: VllmConfig) -> dict[str, Any]:
        scheduler, padded = config.scheduler_config, config.compilation_config.max_cudagraph_capture_size or 0
        requests = max(scheduler.max_num_seqs, padded)
        tokens = max(scheduler.max_num_batched_tokens, padded, requests * max_decode_query_len(config))
        sizes = {"heads": self.decode_heads, "max_requests": requests, "max_tokens": tokens}
        pays = mla.sharing_pays(self.any_pages, self.decode_heads, max_decode_query_len(config), self.query_dtype)
        shares = self.shares_prefixes and pays and self.dcp_world_size == 1
        return sizes | {"device": self.device, "batch_invariant": self.batch_invariant, "share_prefixes": shares}

    def reserve_workspace(self) -> None:
        """vLLM's trial run expands a prefill in its own way. It misses `extend`, and a step that is absorbed."""
        super().reserve_workspace()
        sizes, world = self.planner_options, self.dcp_world_size
        tokens = sizes["max_tokens"]
        if world > 1 and not (self.batch_invariant or self.adapted):
            tokens = min(tokens, sizes["max_requests"] * SHORT_EXTEND)
        # Between ranks, the result is copied once more, and a rank's own heads are held twice beside it.
        heads = 2 * self.num_heads if world == 1 else 3 * self.decode_heads + 2 * self.num_heads
        size = tokens * heads * self.head_size * self.dtype.itemsize
        if world == 1:
            widths = {"nope_dim": self.qk_nope_head_dim, "value_dim": self.v_head_dim}
            extend = mla.extend_bytes(self.any_pages, self.num_heads, tokens, self.device, **widths)
            size = max(size, 0 if self.batch_invariant else extend) - self.trial_bytes
        torch.empty(max(size, 0), dtype=torch.uint8, device=self.device)

    def forward_mqa(self, q: Query, kv_cache: torch.Tensor, attn_metadata: Metadata, layer: Any) -> Any:
        first, sharded = q[0] if isinstance(q, tuple) else q, self.dcp_world_size > 1
        result = mla.decode(  # type: ignore[call-overload]
            q,
            self.cache(kv_cache, layer._k_scale, layer.kv_cache),
            attn_metadata.step,
            scale=self.scale,
            q_scale=layer._q_scale if first.dtype == FP8 else None,
            out=first.new_empty((first.shape[0], self.decode_heads, self.kv_lora_rank), dtype=self.dtype),
            workspace=self.scratch(),
            return_lse=sharded,
        )
        return result if sharded else (result, None)

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        if attn_metadata.extend is None or output_scale is not None:  # That comes only without a prefix.
            super().forward_mha(q, kv_c_normed, k_pe, kv_cache, attn_metadata, k_scale, output, output_scale)
        else:
            cache, out = self.cache(kv_cache, k_scale), output.view(-1, self.num_heads, self.v_head_dim)
            mla.extend(
                q, kv_c_normed, k_pe.squeeze(1), cache, attn_metadata.extend, self.up_project, scale=self.scale, out=out
            )

    def up_project(self, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        expanded = self.kv_b_proj(latent)[0].view(len(latent), self.num_heads, -1)
        return expanded.split([self.qk_nope_head_dim, self.v_head_dim], -1)
