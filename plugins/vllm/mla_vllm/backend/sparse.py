"""The sparse backend: each token attends to the keys that the model's own indexer chose for it.

vLLM turns their positions into rows of the cache. It also runs the indexer and writes the cache, except where `indexer`
takes that over.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, MultipleOf, max_decode_query_len
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

import mla_core as mla
from mla_vllm import NAME, SPARSE_NAME, rules
from mla_vllm.backend import deferred, indexer, lora, refusals
from mla_vllm.backend.memory import FP8, CacheViews, EngineMemory, Query
from mla_vllm.backend.routing import SHORT_EXTEND
from mla_vllm.rules import DROP, FOUR_BITS

logger = init_logger("vllm.mla_core")

WAYS_OUT = {
    "non-sparse not supported": f"use --attention-backend {NAME}, which serves dense and sparse layers",
    "non-MLA not supported": f"{DROP} or, if the model has MLA, {refusals.DRAFTER}",
    "non-causal attention not supported": refusals.DRAFTER,
    "kv_cache_dtype not supported": "use --kv-cache-dtype auto, fp8_ds_mla, fp8_e4m3 or nvfp4_ds_mla",
    "block_size not supported": rules.PAGE_WAY_OUT,
    **refusals.UNSUPPORTED,
}


class SparseBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_ds_mla", FOUR_BITS]

    @staticmethod
    def get_name() -> str:
        return SPARSE_NAME

    @staticmethod
    def get_impl_cls() -> type:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(indexer.PAGE)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **options: Any) -> list[str]:
        config, page_size = get_current_vllm_config(), options["block_size"] or mla.settings.page_size()
        inherited = super().validate_configuration(**options | {"block_size": page_size})
        reasons = [f"{reason}: {WAYS_OUT.get(reason, DROP)}" for reason in inherited]
        dtypes = options["dtype"], "fp8_ds_mla" if options["kv_cache_dtype"] == "fp8" else options["kv_cache_dtype"]
        if dtypes[1] == "fp8_ds_mla":
            reasons += rules.packed_refusals(str(dtypes[0]).removeprefix("torch."))
        if options["use_sparse"]:
            model = config.model_config
            top_k = getattr(model.hf_text_config, "index_topk", 0)
            reasons += rules.sparse_refusals(model.architecture, top_k, options["use_batch_invariant"])
        if indexer.is_needed():
            reasons += indexer.refusals(config, dtypes[1])
        return [*reasons, *refusals.refusals(config, *dtypes)]


class SparseImpl(EngineMemory, SparseMLACommonImpl):
    supports_pcp = False
    group_conversion_decode_only = True  # Sharing one conversion costs a second stream, which a lone layer is spared.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.our_indexer, self.batch_invariant = indexer.is_needed(), envs.VLLM_BATCH_INVARIANT
        # Under ShardQ a rank gets a share of a long prefill's tokens, with the heads of all ranks.
        self.supports_shardq = not self.our_indexer
        super().__init__(*args, **kwargs)
        # A dense prefill would make a token's bits depend on its step. It also unpacks the cache with vLLM's own
        # kernels, which want a rope part, and Blackwell for four bits.
        cannot_unpack = self.kv_cache_dtype == FOUR_BITS or (self.spec(1).is_packed and not self.qk_rope_head_dim)
        self.supports_dense_mha_prefill = not (self.our_indexer or cannot_unpack)
        self.supports_quant_query_input = bool(mla.settings.fp8_query()) and self.kv_cache_dtype == "fp8_e4m3"
        self.query_dtype = FP8 if self.supports_quant_query_input else self.dtype
        ranks = get_tensor_model_parallel_world_size() if self.use_shardq else 1
        self.head_counts = sorted({self.num_heads, ranks * self.num_heads})
        self.scratch_bytes = mla.workspace_bytes(self.spec(1), self.head_counts[-1], 1, 1, self.device)
        self.rows = CacheViews(self._rows)
        most = mla.max_projected_tokens(self.spec(1), self.num_heads, self.device)
        self.projected_tokens = 0 if self.batch_invariant else most  # A choice by the batch's size would show in bits.

    def prepare_for_batch(self, attn_metadata: Any) -> None:
        """While vLLM measures memory, DeepSeek-V3.2's layer calls this in place of `reserve_workspace`."""
        super().prepare_for_batch(attn_metadata)
        if attn_metadata is None:
            self.reserve_workspace()

    def _rows(self, storage: torch.Tensor, scale: torch.Tensor) -> mla.KVCache:
        """The cache as pages of one token. vLLM's indices count the rows between padded pages too, as slots then do."""
        rows, _ = flat_kv_row_view(storage.view(self.cache_dtype), storage.shape[1])
        return mla.KVCache(self.spec(1), rows.unsqueeze(1), scale)

    def forward_mqa(self, q: Query, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any) -> Any:
        """Under ShardQ, ranks exchange their results before W_UV."""
        attend, _ = super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)
        first = q[0] if isinstance(q, tuple) else q
        # A rank's share of the tokens comes with metadata that does not say so, but with the heads of all ranks.
        is_exchanged = attn_metadata.shardq is not None or first.shape[1] != self.num_heads
        if not is_exchanged and len(first) <= deferred.projected_tokens(layer):
            return deferred.Unprojected(attend), None
        return attend(out=first.new_empty((*first.shape[:2], self.kv_lora_rank), dtype=self.dtype)), None

    def _forward_mqa_kernel(
        self, q: Query, kv_cache: torch.Tensor, rows: torch.Tensor, counts: torch.Tensor, *, layer: Any, **unused: Any
    ) -> tuple[Callable[..., torch.Tensor], None]:
        """Leaves the call to `forward_mqa`, which knows where its result goes."""
        first = q[0] if isinstance(q, tuple) else q
        if self.our_indexer:  # A negative length gives NaN, where vLLM would count no keys.
            counts = counts.masked_fill(self.topk_indices_buffer[: len(counts), 0] == indexer.NO_ANSWER, -1)
        attend = functools.partial(
            mla.sparse_attention,
            q,
            self.rows(kv_cache, layer._k_scale, layer.kv_cache),
            rows,
            lengths=counts,
            scale=self.scale,
            q_scale=layer._q_scale if first.dtype == FP8 else None,
            workspace=self.scratch(),
            batch_invariant=self.batch_invariant,
        )
        return attend, None


class SparseBuilder(SparseMLACommonMetadataBuilder):
    """`sparse_attention` plans for itself, so vLLM's metadata is all there is."""

    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        layer, longest = layers[0], vllm_config.scheduler_config.max_num_batched_tokens
        # Only prompts within the top-k would be expanded, so little is lost if a LoRA keeps all steps absorbed.
        threshold = longest if any(map(lora.is_adapted, layers)) else SHORT_EXTEND
        self._init_reorder_batch_threshold(threshold, supports_spec_as_decode=True)
        self._report(layer.impl)
        self._warm_up(layer, layer.impl)

    def _report(self, impl: SparseImpl) -> None:
        spec, heads, query_dtype = impl.spec(1), impl.num_heads, impl.query_dtype
        choice = mla.choose_decode(spec, heads, device=self.device, query_dtype=query_dtype, sparse=True)
        shape = f"{heads} heads, {self.topk_tokens} keys in {spec.format if spec.is_packed else spec.dtype}"
        logger.info_once("%s: %s, query in %s; %s", SPARSE_NAME, shape, query_dtype, choice.summary)
        if impl.our_indexer:
            logger.info_once("%s: the core's indexer selects the keys", SPARSE_NAME)
        if choice.warning:
            logger.warning_once("%s: %s", SPARSE_NAME, choice.warning)

    def _warm_up(self, layer: Any, impl: SparseImpl) -> None:
        """Only the head count decides the kernel, but vLLM's own trial batches may be too small to be shared out."""
        impl.scratch()
        cache = mla.KVCache.allocate(impl.spec(1), pages=1, device=self.device, scale=layer._k_scale)
        our_prefill = layer.prefill_backend and layer.prefill_backend.get_name() == NAME
        sizes = {"max_requests": 1, "max_tokens": 1, "device": self.device, "batch_invariant": impl.batch_invariant}
        for heads in impl.head_counts:
            mla.warm_up(
                cache,
                mla.MetadataBuilder(cache.spec, heads, **sizes),
                impl.dtype,
                q_scale=layer._q_scale if impl.query_dtype == FP8 else None,
                head_dims=(impl.qk_nope_head_dim, impl.v_head_dim) if our_prefill and heads == impl.num_heads else None,
                sparse=True,
                w_uv=layer.W_UV if heads == impl.num_heads and deferred.projected_tokens(layer) else None,
            )

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def update_draft_decode_metadata(self, metadata: SparseMLACommonMetadata) -> None:
        """The drafter's graph must map its tokens to requests itself; the buffer holds the last built batch's map."""
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)
