"""One rank's whole attention layer, from hidden states to its share of the output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from mla_core.absorbed.decode import check_step, check_values, decode
from mla_core.absorbed.plan import MetadataBuilder, Step
from mla_core.absorbed.projection import max_projected_tokens
from mla_core.cache.kv_cache import KVCache
from mla_core.cache.update import Rotary, update_cache, update_cache_
from mla_core.expanded.extend import extend
from mla_core.expanded.plan import ExtendPlan, Lengths
from mla_core.layer import weights
from mla_core.layer.config import read_config
from mla_core.layer.rope import rotary
from mla_core.layer.routing import MixedStep, plan_mixed
from mla_core.runtime import checks, devices
from mla_core.runtime.compile import opaque


class MLAAttention(nn.Module):
    """One tensor-parallel rank of a model's attention layer, for inference without an engine.

    It is built from the model's `config.json`, as a dict, and the checkpoint `tensors` whose names begin with `prefix`.
    It keeps the heads of rank `tp_rank` among `tp_size`. The ranks' outputs add up to the layer's: the caller owns
    that all-reduce. It computes no gradient.
    """

    input_weight: torch.Tensor
    query_norm_weight: torch.Tensor | None
    query_up_weight: torch.Tensor | None
    latent_norm_weight: torch.Tensor
    latent_up_weight: torch.Tensor
    output_weight: torch.Tensor

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, torch.Tensor],
        *,
        prefix: str = "",
        tp_rank: int = 0,
        tp_size: int = 1,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cuda",
    ) -> None:
        super().__init__()
        self._geometry = geometry = read_config(config, prefix)
        loaded = weights.load(geometry, tensors, prefix, tp_rank, tp_size)
        device = devices.resolve(device)
        if dtype not in checks.FLOATS or (dtype == torch.float32 and device.type != "cpu"):
            raise TypeError(
                f"dtype is {dtype!r} on {device}; it must be torch.bfloat16, torch.float16 or, on a CPU, torch.float32"
            )
        for name, weight in loaded._asdict().items():
            if weight is not None:
                weight = weight.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            self.register_parameter(
                f"{name}_weight", None if weight is None else nn.Parameter(weight, requires_grad=False)
            )
        self.heads, self.latent_dim, self.rope_dim = geometry.heads // tp_size, geometry.latent_dim, geometry.rope_dim
        self.hidden_dim, self.max_positions, self.scale = geometry.hidden_dim, geometry.max_positions, geometry.scale
        self._rotary = rotary(geometry.rope, self.max_positions, device) if geometry.rope else None

    def plan(
        self, builder: MetadataBuilder, page_table: torch.Tensor, query_lens: Lengths, prefix_lens: Lengths
    ) -> MixedStep:
        """Plans a step of prefills, extends and decodes in any order, for this layer and all of its shape.

        Request i has `prefix_lens[i]` tokens in the cache and brings `query_lens[i]` more; both lists are on the
        host. Row i of `page_table` has the pages for all of them.
        """
        self._check_builder(builder)
        return plan_mixed(self._geometry, builder, page_table, query_lens, prefix_lens)

    @torch.no_grad()
    def forward(
        self,
        hidden: torch.Tensor,
        cache: KVCache,
        step: MixedStep | Step,
        *,
        positions: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Stores the keys of `hidden`, `[T, hidden_dim]`, and returns this rank's output in the same shape.

        `step` comes from `plan`, or straight from `MetadataBuilder.build`. The latter needs `positions` and
        `slots`, sends every token through `decode`, and can be captured in a graph.
        """
        step = self._checked_step(hidden, cache, step, positions, slots)
        if not torch.compiler.is_dynamo_compiling():
            for _, path in step.paths:
                _check_path(cache, path, len(hidden))
        with torch.autocast(cache.device.type, enabled=False):  # The ops take only the layer's own dtype.
            return self._attend(hidden, cache, step)

    def _attend(self, hidden: torch.Tensor, cache: KVCache, step: MixedStep) -> torch.Tensor:
        geometry = self._geometry
        q, latent, k_rope, gate = self._project(hidden, step.positions)
        if self._rotary is not None and self._rotary.cos_sin.device != hidden.device:  # The layer has been moved.
            self._rotary = rotary(geometry.rope, self.max_positions, hidden.device)
        attended = q.new_empty(*q.shape[:2], geometry.value_dim)
        if len(step.paths) == 1 and isinstance(path := step.paths[0][1], Step):
            new = (step.slots, latent, k_rope, self._rotary, step.positions)
            _store_and_absorb(q, self.latent_up_weight, cache, path, self.scale, attended, *new)
        else:
            self._attend_by_paths(q, latent, k_rope, cache, step, attended)
        attended = attended.flatten(1)
        return functional.linear(attended * gate.sigmoid() if geometry.gated else attended, self.output_weight)

    def _attend_by_paths(
        self,
        q: torch.Tensor,
        latent: torch.Tensor,
        k_rope: torch.Tensor,
        cache: KVCache,
        step: MixedStep,
        attended: torch.Tensor,
    ) -> None:
        q_rope = q[..., self._geometry.nope_dim :]
        update_cache_(cache, step.slots, latent, k_rope, q_rope, rotary=self._rotary, positions=step.positions)
        for rows, path in step.paths:
            out = attended[rows]
            if isinstance(path, ExtendPlan):
                extend(q[rows], latent[rows], k_rope[rows], cache, path, self._expand, scale=self.scale, out=out)
            else:
                _absorb(q[rows], self.latent_up_weight, cache, path, self.scale, out)
            if not isinstance(rows, slice):  # Then `out` is a copy.
                attended[rows] = out

    def _project(self, hidden: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Projects `hidden` to the query, the latent, the key's rope part and the gate, if any. Nothing is rotated."""
        geometry, heads = self._geometry, self.heads
        query_width = geometry.query_rank or heads * (geometry.nope_dim + self.rope_dim)
        widths = [query_width, self.latent_dim, self.rope_dim, heads * geometry.value_dim * geometry.gated]
        q, latent, k_rope, gate = functional.linear(hidden, self.input_weight).split(widths, 1)
        if self.query_up_weight is not None:
            q = functional.rms_norm(q, [query_width], self.query_norm_weight, geometry.norm_epsilon)
            q = functional.linear(q, self.query_up_weight)
        if geometry.query_growth:
            rate, period = geometry.query_growth
            q.mul_(1 + rate * (positions[:, None] // period).float().log1p())
        latent = functional.rms_norm(latent, [self.latent_dim], self.latent_norm_weight, geometry.norm_epsilon)
        if geometry.latent_factor != 1:
            latent *= geometry.latent_factor
        return q.unflatten(1, (heads, -1)), latent, k_rope, gate

    def _expand(self, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Up-projects latents to each head's keys and values, by W_UK and W_UV."""
        weight, nope = self.latent_up_weight, self._geometry.nope_dim
        expanded = functional.linear(latent, weight.flatten(0, 1)).unflatten(1, weight.shape[:2])
        return expanded[..., :nope], expanded[..., nope:]

    def _checked_step(
        self,
        hidden: torch.Tensor,
        cache: KVCache,
        step: MixedStep | Step,
        positions: torch.Tensor | None,
        slots: torch.Tensor | None,
    ) -> MixedStep:
        checks.instance("cache", cache, KVCache)
        if not isinstance(step, MixedStep | Step):
            raise TypeError(f"step must come from plan or from MetadataBuilder.build; got {type(step).__name__}")
        builder = step.builder
        self._check_builder(builder)
        if (cache.spec, cache.device) != (builder.spec, builder.device):
            raise ValueError(f"cache is {cache.spec} on {cache.device}; step is for {builder.spec} on {builder.device}")
        tokens = len(step.positions) if isinstance(step, MixedStep) else "tokens"
        checks.tensor("hidden", hidden, (tokens, self.hidden_dim), (self.input_weight.dtype,), cache.device)
        if isinstance(step, MixedStep):
            if positions is not None or slots is not None:
                raise ValueError("positions or slots are given, but a step from plan has its own; they must be None")
            return step
        if step.shard.world > 1:
            raise ValueError(f"step has {step.shard}; the layer merges no shards, so it must have the whole context")
        if len(hidden) > builder.max_tokens:
            raise ValueError(f"hidden has {len(hidden)} tokens; the builder's max_tokens is {builder.max_tokens}")
        if positions is None or slots is None:
            raise TypeError("positions or slots is None; with a step from MetadataBuilder.build, both must be tensors")
        checks.tensor("positions", positions, (len(hidden),), checks.INDICES, cache.device)
        return MixedStep(positions, slots, [(slice(None), step)], builder)

    def _check_builder(self, builder: MetadataBuilder) -> None:
        checks.instance("builder", builder, MetadataBuilder)
        spec, weight = builder.spec, self.input_weight
        theirs = (
            builder.heads,
            spec.latent_dim,
            spec.rope_dim,
            weight.dtype if spec.is_fp8 else spec.dtype,
            builder.device,
        )
        ours = (self.heads, self.latent_dim, self.rope_dim, weight.dtype, weight.device)
        for name, got, wanted in zip(("heads", "latent_dim", "rope_dim", "dtype", "device"), theirs, ours, strict=True):
            if got != wanted:
                raise ValueError(f"builder has {name} {got}; it must have the layer's, {wanted}")


@opaque(writes=("q", "k_rope", "_storage"))  # So that the number of tokens decides nothing while torch traces.
def _store_and_absorb(
    q: torch.Tensor,
    weight: torch.Tensor,
    cache: KVCache,
    step: Step,
    scale: float,
    out: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    rotary: Rotary | None,
    positions: torch.Tensor,
) -> None:
    """A step whose tokens are all absorbed. In a small one, the ops take the up-projections into their launches."""
    w_uk, w_uv = weight.split([weight.shape[1] - out.shape[2], out.shape[2]], 1)
    q_nope, q_rope = q.split([w_uk.shape[1], cache.spec.rope_dim], -1)
    if len(q) <= max_projected_tokens(cache.spec, len(weight), cache.device) and not step.builder.batch_invariant:
        new = (slots, latent, k_rope, q_nope, q_rope)
        q = update_cache(cache, *new, rotary=rotary, positions=positions, w_uk=w_uk, static_w_uk=True)
        decode(q, cache, step, scale=scale, out=out, w_uv=w_uv.mT)
    else:
        update_cache_(cache, slots, latent, k_rope, q_rope, rotary=rotary, positions=positions)
        _absorb(q, weight, cache, step, scale, out)


@opaque()  # torch.compile takes no `out=` that is transposed.
def _absorb(q: torch.Tensor, weight: torch.Tensor, cache: KVCache, step: Step, scale: float, out: torch.Tensor) -> None:
    """The absorbed path: W_UK goes into the query, `decode` attends to latents, and W_UV goes onto its output.

    `weight` holds both matrices, and the products are head-major.
    """
    nope = weight.shape[1] - out.shape[2]
    q_latent = q.new_empty(*q.shape[:2], cache.spec.latent_dim)
    torch.bmm(q[..., :nope].transpose(0, 1), weight[:, :nope], out=q_latent.transpose(0, 1))
    attended = decode((q_latent, q[..., nope:]), cache, step, scale=scale)
    torch.bmm(attended.transpose(0, 1), weight[:, nope:].mT, out=out.transpose(0, 1))


def _check_path(cache: KVCache, path: Step | ExtendPlan, tokens: int) -> None:
    """Refuses a bad step before the cache is written: `decode` and `extend` would find it only afterwards."""
    if isinstance(path, Step):
        check_step(cache, path)
        if checks.values_wanted(cache.device):
            check_values(cache, path, tokens)
    elif checks.values_wanted(cache.device):
        path._check_pages(len(cache.storage))
