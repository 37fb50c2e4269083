"""The attention backend: one layer's rope, cache write and attention, absorbed or expanded."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.models.deepseek_common.utils import _get_llama_4_scaling
from sglang.srt.runtime_context import attention_backends, get_exec, get_memory, get_parallel, get_spec

import mla_core as mla
from mla_sglang import NAME, arguments, rules
from mla_sglang.backend import layers
from mla_sglang.backend.metadata import Metadata, can_expand, count_pairs, sharable, should_expand, uses_adapters

logger = logging.getLogger(__name__)

FP8 = torch.float8_e4m3fn
PADDING_SLOT = 0
# The pool's ways to reach one token, all of which take a page for plain rows.
ROW_METHODS = ("set_kv_buffer", "set_mla_kv_buffer", "get_mla_kv_buffer", "get_cpu_copy")
# Heads x queries x keys. Up to here, an absorbed layer in a graph ends before the host has launched an eager one.
GRAPH_WORK = 1 << 28
SLOWER = "on which long prefills are slower"


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False
    verify_mask = None
    forward_metadata: Any

    def __init__(self, runner: Any, ahead: int = 0) -> None:
        """`ahead` counts the draft tokens that a decode sees beyond the batch's lengths."""
        super().__init__()
        model, drafting, layout = runner.model_config, get_spec(), mla.settings.cache_layout()
        rules.refuse(rules.model_refusals(arguments.describe(model)))
        self.layers, widths = layers.find(runner.model), (model.kv_lora_rank, model.qk_rope_head_dim)
        rules.refuse([*layers.refusals(self.layers, *widths), *_cache_refusals(runner, self.layers)])
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids = runner.runner_ids  # A model reads it off the backend.
        self.device, self.deterministic = runner.device, get_exec().deterministic.enable_deterministic_inference
        first, self.heads = self.layers[0].module, self.layers[0].attention.tp_q_head_num
        # The expanded path's bits depend on where a prompt is cut, so a deterministic engine never takes it.
        expands = all(layer.is_shared for layer in self.layers) and not self.deterministic
        self.head_dims = (first.qk_nope_head_dim, first.v_head_dim) if expands else None
        world = get_parallel().attn_dcp_size
        self.shard = mla.Shard(get_parallel().attn_dcp_rank, world) if world > 1 else None
        self.shares_prefixes = not get_memory().disable_radix_cache and mla.settings.share_prefixes() and world == 1
        self.query_scaling = layers.query_scaling(runner.model)
        self.has_adapters = expands and any(layer.has_adapters for layer in self.layers)
        self.ahead, self.draft_steps = ahead, drafting.speculative_num_steps
        self.branches = drafting.speculative_eagle_topk or 1
        self.spec = mla.CacheSpec(runner.page_size, *widths, runner.kv_cache_dtype, layout)
        # No static scale is known to hold an absorbed query, so it is quantised only on request.
        self.q_scale = 1.0 if self.spec.is_fp8 and mla.settings.fp8_query() else None
        decode_len = drafting.speculative_num_draft_tokens or 1
        shape = (self.spec, self.heads, decode_len, FP8 if self.q_scale else runner.dtype)
        self.shares_decodes = self.shares_prefixes and mla.sharing_pays(*shape)
        # Ranks and a drafter's branches merge before W_UV. A choice by the batch's size would show in a row's bits.
        projects = not (self.shard or self.deterministic or (ahead and self.branches > 1))
        self.projected_tokens = mla.max_projected_tokens(self.spec, self.heads, self.device) if projects else 0
        for layer in self.layers:
            layer.module.fuse_bmm_without_q_lora = True  # Else SGLang would not ask `projections.put_off`.
        self.caches: dict[int, mla.KVCache] = {}
        self.key_scales = {attention.layer_id: _key_scale(attention, self.device) for _, attention in self.layers}
        self.up_projection = functools.cache(lambda linear: functools.partial(self._up_project, linear))
        self.builder = functools.cache(self._new_builder)  # None is ever dropped, since a graph may hold its plan.
        # Without a mask of the backend's, or for a batch that outgrows it, SGLang makes a new one at every draft.
        self.verify_mask = maybe_create_verify_mask(
            is_draft_runner=runner.is_draft_worker,
            skip_prefill=False,
            max_bs=len(self.req_to_token_pool.req_to_token) + get_parallel().tp_size,  # With padding.
            max_kv_len=0,
            num_draft_tokens=drafting.speculative_num_draft_tokens,
            device=self.device,
            is_read=False,  # Asks for the drafts' square alone, without the columns of the context.
        )
        if layout != "plain":
            replace_row_methods(self.token_to_kv_pool, self._move)
        if get_exec().graph.enable_torch_compile:  # A trace would keep one step's plan for all.
            self.forward_decode = torch.compiler.disable(self.forward_decode)  # type: ignore[method-assign]
        if not runner.is_draft_worker:
            self._warm_up(runner.dtype, decode_len)

    def _new_builder(self, part: int, size: int) -> mla.MetadataBuilder:
        """Each part of a step needs a builder of its own. Under --dcp-size, a rank attends with its group's heads."""
        heads = self.heads * (self.shard.world if self.shard else 1)
        modes = {"batch_invariant": self.deterministic, "share_prefixes": self.shares_decodes}
        return mla.MetadataBuilder(self.spec, heads, size, size, self.device, **modes)

    def _warm_up(self, dtype: torch.dtype, decode_len: int) -> None:
        layer, prefills = self.layers[0], attention_backends()[0] == NAME
        w_uk, w_uv = (self.projected_tokens and layer.up_projections) or (None, None)
        choice = mla.warm_up(
            mla.KVCache.allocate(self.spec, 1, self.device, self.key_scales[layer.attention.layer_id]),
            self.builder(0, 128),
            dtype,
            decode_len=decode_len,
            q_scale=self.q_scale,
            rotary=layers.rotary(layer.module) if layer.is_shared else None,
            head_dims=self.head_dims if prefills else None,
            length_dtype=torch.int64,
            return_lse=self.shard is not None,
            w_uk=w_uk,
            w_uv=w_uv,
            shard=self.shard,
        )
        logger.info("%s: %s", NAME, choice.summary)
        if choice.warning:
            logger.warning("%s: %s", NAME, choice.warning)
        if prefills and not layer.is_shared:
            logger.warning("%s: %s has only the absorbed path, %s", NAME, type(layer.module).__name__, SLOWER)
        elif prefills and (self.has_adapters or self.shard):
            cause = "--dcp-size" if self.shard else "an adapter on kv_b_proj"
            logger.warning("%s: with %s, a cached prefix takes the absorbed path, %s", NAME, cause, SLOWER)

    def _move(self, target_slots: torch.Tensor, source_slots: torch.Tensor) -> None:
        """A tree's branches get copies of a page, and its accepted path is moved to the front."""
        for layer in self.layers:
            self.cache(layer.attention).copy(source_slots, target_slots, skip_slot=PADDING_SLOT)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph owns its tables."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def draft_extend_metadata_captured_in_graph(self) -> bool:
        """Lets the layers of a multi-layer drafter share one graph."""
        return True

    def can_run_prefill_cuda_graph(self, batch: Any) -> bool:
        """Long prefills leave the graph for the expanded path, unless data-parallel ranks have agreed to replay."""
        lens = batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu
        if batch.global_num_tokens_cpu is not None or self.heads * count_pairs(*lens) <= GRAPH_WORK:
            return True
        may_share = sum(map(bool, sharable(self, *lens))) > 1
        return not (can_expand(self, lens[1], uses_adapters(self, batch)) and (may_share or should_expand(self, *lens)))

    def init_forward_metadata_in_graph(self, batch: Any) -> None:
        if not batch.forward_mode.is_idle():
            self.forward_metadata = Metadata(self, batch)

    def cache(self, layer: Any) -> mla.KVCache:
        """The layer's pages: the same object for as long as they stay where they are.

        It asks the pool every time, which waits there for pages on their way from the host, and may change its size.
        """
        rows, spec = self.token_to_kv_pool.get_key_buffer(layer.layer_id), self.spec
        cache, pages = self.caches.get(layer.layer_id), rows.shape[0] // spec.page_size
        if cache is None or cache.storage.data_ptr() != rows.data_ptr() or cache.storage.shape[0] != pages:
            storage = rows[: pages * spec.page_size].view(pages, spec.page_size, spec.width)
            cache = self.caches[layer.layer_id] = mla.KVCache(spec, storage, self.key_scales[layer.layer_id])
        return cache

    def forward_decode(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        q_rope: torch.Tensor | None = None,
        k_rope: torch.Tensor | None = None,
        cos_sin_cache: torch.Tensor | None = None,
        is_neox: bool = False,
        llama_4_scaling: torch.Tensor | None = None,
        w_uk: torch.Tensor | None = None,
        w_uv: torch.Tensor | None = None,
    ) -> Any:
        """The absorbed path, in any mode. `v` is the latent, and so is `k` unless it includes its rope part.

        With the up-projections, which `projections` passes, `q` is not yet absorbed and the result is projected.
        """
        cache, tokens = self.cache(layer), q.shape[0]
        if q_rope is None or k_rope is None:
            (q, q_rope), (k, k_rope) = (x.split([self.spec.latent_dim, self.spec.rope_dim], -1) for x in (q, k))
        slots = self.forward_metadata.own_slots(forward_batch)[: tokens if save_kv_cache else 0]
        steps, scale = self.forward_metadata.steps(tokens), layer.scaling
        query = mla.update_cache(
            cache,
            slots,
            k.squeeze(1),
            k_rope.squeeze(1),
            q,
            q_rope,
            rotary=None if cos_sin_cache is None else layers.table_rotary(cos_sin_cache, is_neox),
            positions=forward_batch.positions[:tokens],
            q_scale=self.q_scale,
            q_factor=None if llama_4_scaling is None else llama_4_scaling.flatten()[:tokens],
            skip_slot=PADDING_SLOT,
            w_uk=w_uk,
            static_w_uk=True,
        )
        if w_uv is not None:
            return mla.decode(query, cache, steps[0], scale=scale, w_uv=w_uv).flatten(1)
        if self.shard:  # SGLang merges the ranks' parts.
            return mla.decode(query, cache, steps[0], scale=scale, out=q.new_empty(q.shape), return_lse=True)
        if len(steps) == 1:
            return mla.decode(query, cache, steps[0], scale=scale, out=q.new_empty(q.shape)).flatten(1)
        parts = [
            mla.decode(query, cache, step, scale=scale, out=q.new_empty(q.shape), return_lse=True) for step in steps
        ]
        outs, lses = zip(*parts, strict=True)
        return mla.merge(outs, lses)[0].flatten(1)

    def forward_extend(self, q: torch.Tensor, k: Any, v: torch.Tensor, *args: Any, **options: Any) -> Any:
        return v.flatten(1) if k is None else self.forward_decode(q, k, v, *args, **options)

    def prepare_prefill_qkv(
        self,
        *,
        q: torch.Tensor,
        q_pe: torch.Tensor,
        kv_a: torch.Tensor,
        k_pe: torch.Tensor,
        positions: torch.Tensor,
        layer: Any,
        forward_batch: Any,
    ) -> tuple[torch.Tensor, None, torch.Tensor]:
        """The whole expanded path, since only this call has the latents and their up-projection.

        The result travels on as the values, without keys, and `forward_extend` hands it back.
        """
        cache, k_rope, rotary = self.cache(layer.attn_mqa), k_pe.squeeze(1), layers.rotary(layer)
        slots, plan = self.forward_metadata.own_slots(forward_batch), self.forward_metadata.extend_plan
        mla.update_cache_(cache, slots, kv_a, k_rope, q_pe, rotary=rotary, positions=positions, skip_slot=PADDING_SLOT)
        if scaling := self.query_scaling:  # SGLang hands it to the absorbed path alone.
            q.mul_(_get_llama_4_scaling(scaling["original_max_position_embeddings"], scaling["beta"], positions))
        linear = layer.kv_b_proj
        if not self.forward_metadata.uses_adapters:  # LoRA's wrapper takes any rows for the batch's new tokens.
            linear = getattr(linear, "base_layer", linear)
        out = mla.extend(q, kv_a, k_rope, cache, plan, self.up_projection(linear), scale=layer.attn_mha.scaling)
        return q, None, out

    def _up_project(self, linear: Any, latent: torch.Tensor) -> Any:
        """Each head's keys and values, by SGLang's own module, in whatever format it keeps its weights."""
        return linear(latent)[0].view(latent.shape[0], self.heads, -1).split(self.head_dims, -1)


class DraftSteps:
    """The backends of a drafter's decodes. The batch's lengths stand still while each step sees one token more."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = [Backend(runner, ahead) for ahead in range(1, steps)]

    def init_forward_metadata(self, batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(batch)

    init_forward_metadata_in_graph = init_forward_metadata

    def init_forward_metadata_out_graph(self, batch: Any, in_capture: bool = False) -> None:
        """A replay needs nothing from the host."""

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph owns its tables."""


def replace_row_methods(pool: Any, move: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """A method that SGLang had renamed would go on taking pages for plain rows, so each must be there."""
    methods = dict.fromkeys(ROW_METHODS, _refuse_rows) | {"move_kv_cache": move}
    if missing := [name for name in methods if not hasattr(pool, name)]:
        raise AttributeError(f"{type(pool).__name__} has no {', '.join(missing)}")
    vars(pool).update(methods)


def _key_scale(layer: Any, device: str) -> Any:
    """The layer's own parameter, so that a graph follows an update of the weights."""
    if layer.k_scale_float is None:
        return 1.0
    layer.k_scale.data = layer.k_scale.data.to(device)  # --cpu-offload-gb moves it to the host with the weights.
    return layer.k_scale


def _cache_refusals(runner: Any, found: list[layers.Layer]) -> Iterator[str]:
    """What the rules cannot know before the model is built."""
    if get_parallel().attn_dcp_size > 1 and not all(layer.is_shared for layer in found):
        yield "this model's own attention layer does not merge the results of several ranks: drop --dcp-size"
    if runner.kv_cache_dtype == FP8 and attention_backends()[0] != NAME:  # The checkpoint may have asked for it.
        yield "other backends' prefill ignores the scale of an FP8 cache: drop --prefill-attention-backend"


def _refuse_rows(*args: Any, **options: Any) -> NoReturn:
    """Start-up refuses every known caller. An unknown one would otherwise give wrong tokens."""
    raise RuntimeError(f"{NAME}: SGLang tried to reach the cache as plain rows: unset MLA_CACHE_LAYOUT")
