"""The suite of the up-projections: a layer's whole absorbed path, from the unabsorbed query to each head's values."""

import functools
from collections.abc import Iterator
from functools import partial

import torch

import mla_core as mla
from mla_core.bench import decode
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.decoders import planner
from mla_core.bench.workloads import SCALE, Case
from mla_core.reference import update as reference
from mla_core.reference.projection import per_head
from mla_core.runtime.checks import FP8

NOPE, VALUE = 128, 128  # DeepSeek-V3's.
HEADS = "16 64 128"
SMALL, OTHERS = "1x4k 1x32k 8x2k", "2x16k 4x4k 16x2k 32x2k 64x4k skew 256x1k 1024x512"
DRAFTS, DRAFT_TRAFFIC = "16x4 128x2", "1x32k 8x2k 256x1k"
BOUND = 0.008  # Beside attention's own error, the absorbed query is rounded, and the result.
FP8_QUERY_BOUND = 0.08  # Here the answer is that of the query before it is rounded.


class Chain(Batch):
    """A batch with each layer's matrices, as views of a `kv_b_proj`, and the new tokens that a layer is given."""

    def __init__(self, case: Case, device: torch.device, pool_tokens: int) -> None:
        super().__init__(case, device, pool_tokens)
        spec, heads, tokens = case.spec, case.shape.heads, len(self.q)
        self.dtype = torch.bfloat16 if spec.is_fp8 else spec.dtype
        self.q_scale = 1.0 if case.query_dtype == FP8 else None
        normal = partial(torch.randn, dtype=self.dtype, device=device, generator=torch.Generator(device).manual_seed(3))
        weights = normal(len(self.caches), heads, NOPE + VALUE, spec.latent_dim).mul_(NOPE**-0.5)
        self.w_uk, self.w_uv = weights[:, :, :NOPE], weights[:, :, NOPE:].mT
        self.new_q, self.new_keys = normal(tokens, heads, NOPE + spec.rope_dim), normal(tokens, spec.width)

        self.positions, self.slots = self.new_tokens()
        angles = normal(max(case.traffic.lengths), spec.rope_dim // 2)
        self.rotary = mla.Rotary(torch.cat([angles.cos(), angles.sin()], 1), "gptj")
        q_nope, q_rope = self.new_q.split([NOPE, spec.rope_dim], -1)
        self.q = reference.query(per_head(q_nope, self.w_uk[0]), q_rope, self.rotary, self.positions)
        self.step = planner(self)()

    @functools.cached_property
    def answer(self) -> torch.Tensor:
        """In float32 all the way. The first contestant has stored the new keys by now."""
        latents = super().answer
        return per_head(latents.flatten(0, 1), self.w_uv[0]).unflatten(0, latents.shape[:2])

    def contestant(self, fused: bool) -> Contestant:
        """Each has new tokens of its own, since `update_cache_` rotates them where they are."""
        spec = self.case.spec
        keys = self.new_keys.clone().split([spec.latent_dim, spec.rope_dim], -1)
        inputs = (*keys, *self.new_q.clone().split([NOPE, spec.rope_dim], -1))
        launch = partial(self._fused if fused else self._apart, *inputs)
        bound = BOUND if self.q_scale is None else FP8_QUERY_BOUND
        if fused:
            return Contestant("mla-core", "ours", launch, len(self.caches), self.error, bound)
        return Contestant("with torch.bmm", "peer", launch, len(self.caches), self.error, bound)

    def _fused(
        self, latent: torch.Tensor, k_rope: torch.Tensor, q_nope: torch.Tensor, q_rope: torch.Tensor, layer: int
    ) -> torch.Tensor:
        cache, new = self.cache(layer), (self.slots, latent, k_rope, q_nope, q_rope)
        q = mla.update_cache(
            cache,
            *new,
            rotary=self.rotary,
            positions=self.positions,
            q_scale=self.q_scale,
            w_uk=self.w_uk[layer],
            static_w_uk=True,
        )
        return mla.decode(q, cache, self.step, scale=SCALE, q_scale=self.q_scale, w_uv=self.w_uv[layer])

    def _apart(
        self, latent: torch.Tensor, k_rope: torch.Tensor, q_nope: torch.Tensor, q_rope: torch.Tensor, layer: int
    ) -> torch.Tensor:
        """As the vLLM plugin goes without the two arguments."""
        cache, keys = self.cache(layer), (self.slots, latent, k_rope)
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
        if self.q_scale is None:
            mla.update_cache_(cache, *keys, q_rope, rotary=self.rotary, positions=self.positions)
            q = _bmm(q_nope, self.w_uk[layer]), q_rope
        else:
            parts = _bmm(q_nope, self.w_uk[layer]), q_rope
            q = mla.update_cache(cache, *keys, *parts, rotary=self.rotary, positions=self.positions, q_scale=1.0)
        return _bmm(mla.decode(q, cache, self.step, scale=SCALE, q_scale=self.q_scale), self.w_uv[layer])


def _bmm(rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    out = rows.new_empty(*rows.shape[:2], matrices.shape[2])
    torch.bmm(rows.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


def cells(options: Options) -> Iterator[Cell]:
    """Small batches get a table for each head count, and so a mean of their own."""

    def prepare(case: Case) -> list[Contestant]:
        chain = Chain(case, options.device, options.pool_tokens)
        return [chain.contestant(fused=False), chain.contestant(fused=True)]

    grids = [(HEADS, f"{SMALL} {OTHERS}"), *[(DRAFTS, DRAFT_TRAFFIC)] * (not options.shapes)]
    found = [case for grid in grids for case in decode.cases(options, *grid, "bf16")]
    for case in sorted(found, key=lambda case: (str(case.spec.dtype), not _is_small(case))):
        cell = decode.cell(case, prepare)._replace(bytes=0, flops=0)  # The rates would leave the matrices out.
        kind = f"small batches of {case.shape.heads} heads" if _is_small(case) else "other batches"
        yield cell._replace(table=f"{cell.table}, {kind}")


def _is_small(case: Case) -> bool:
    return case.shape.query_len == 1 and case.traffic.name in SMALL.split()
