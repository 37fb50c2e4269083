"""Compiles at start-up the kernels that an engine's requests would otherwise wait for."""

import functools
from dataclasses import replace
from typing import Any

import torch

from mla_core.absorbed import families
from mla_core.absorbed.choice import Choice, choose_decode
from mla_core.absorbed.decode import decode
from mla_core.absorbed.plan import MetadataBuilder, Step
from mla_core.absorbed.projection import least_batches
from mla_core.absorbed.shard import WHOLE, Shard
from mla_core.absorbed.sparse import sparse_attention
from mla_core.cache.kv_cache import KVCache
from mla_core.cache.update import Rotary, update_cache, update_cache_
from mla_core.expanded.extend import extend
from mla_core.expanded.plan import ExtendPlan
from mla_core.expanded.prefill import check_head_dims, prefill
from mla_core.runtime import checks
from mla_core.tuning.decode import BLOCK_ROWS, Shape
from mla_core.tuning.projection import FEW_TOKENS


def warm_up(
    cache: KVCache,
    builder: MetadataBuilder,
    dtype: torch.dtype,
    *,
    decode_len: int = 1,
    q_scale: checks.Scale | None = None,
    rotary: Rotary | None = None,
    head_dims: tuple[int, int] | None = None,
    length_dtype: torch.dtype | None = torch.int32,
    return_lse: bool = False,
    sparse: bool = False,
    w_uk: torch.Tensor | None = None,
    w_uv: torch.Tensor | None = None,
    **build_options: Any,
) -> Choice:
    """Runs every kernel that a layer can meet at any batch, and says what a decode of `decode_len` tokens gets.

    `dtype` is the model's, and `length_dtype` that of `kv_lens`. `q_scale` makes the query FP8. `head_dims`, a head's
    nope and value widths, adds `prefill` and `extend`. The cache is left as it is; the builder's last step is lost.
    `w_uk` and `w_uv` are any layer's, if the ops will get them in some steps.

    With `sparse`, the layer calls `sparse_attention` with the builder's head count and `batch_invariant`, and
    `length_dtype` is that of its `lengths`, or None. Then `head_dims` adds only `prefill` with whole keys.
    """
    _check(cache, builder, dtype, decode_len, head_dims, length_dtype, sparse)
    if sparse:
        _check_sparse(rotary=rotary, w_uk=w_uk, **build_options)
    elif build_options.get("shard") is not None:
        checks.instance("shard", build_options["shard"], Shard)
    spec, heads, query_dtype = cache.spec, builder.heads, dtype if q_scale is None else checks.FP8
    modes = {"batch_invariant": builder.batch_invariant, "sparse": sparse}
    modes["share_prefixes"] = builder.shares_prefixes and (build_options.get("shard") or WHOLE).world == 1
    choice = choose_decode(spec, heads, decode_len, cache.device, query_dtype, **modes)
    shape = f"{heads} heads, {spec.layout} pages of {spec.page_size} in {spec.dtype}, query in {query_dtype}"
    choice = replace(choice, config=f"{shape}; {choice.config}")

    def attend(tokens: int, query_len: int, **ending: torch.Tensor) -> None:
        q = torch.zeros(tokens, heads, spec.width, dtype=query_dtype, device=cache.device)
        options: dict[str, Any] = {"scale": 1.0, "q_scale": q_scale, "return_lse": return_lse, **ending}
        if sparse:
            _sparse(q, cache, builder, length_dtype, options)
        else:
            decode(q, cache, _empty_step(builder, length_dtype, query_len, build_options), **options)

    if not sparse:
        _update(cache, builder, dtype, q_scale, rotary, w_uk, build_options.get("shard"))
    for query_len in {1 if sparse else max(rows // heads, 1) for rows in BLOCK_ROWS}:
        # An FP8 query would not say what dtype the result has.
        attend(1, query_len, out=torch.zeros(1, heads, spec.value_width, dtype=dtype, device=cache.device))
    if w_uv is not None:
        checks.strided("w_uv", w_uv, (heads, spec.value_width, "V"), (dtype,), cache.device)
        family, _ = families.choose(Shape(spec, heads, query_dtype, sparse), builder.gpu, builder.kernels)
        for tokens, query_len in least_batches(family, w_uv.shape, builder.gpu, builder.batch_invariant):
            attend(tokens if sparse else min(tokens, builder.max_tokens), query_len, w_uv=w_uv)
    if head_dims is not None:
        if not sparse:
            _extend(cache, heads, dtype, *head_dims)
        _prefill(cache, heads, dtype, *head_dims)
    return choice


def _check(
    cache: KVCache,
    builder: MetadataBuilder,
    dtype: object,
    decode_len: int,
    head_dims: Any,
    length_dtype: object,
    sparse: bool,
) -> None:
    checks.instance("cache", cache, KVCache)
    checks.instance("builder", builder, MetadataBuilder)
    if (builder.spec, builder.device) != (cache.spec, cache.device):
        raise ValueError(f"builder is for {builder.spec} on {builder.device}; cache is {cache.spec} on {cache.device}")
    checks.dtype("dtype", dtype, checks.FLOATS)
    checks.instance("sparse", sparse, bool)
    if length_dtype is not None or not sparse:
        checks.dtype("length_dtype", length_dtype, checks.INDICES)
    checks.integer("decode_len", decode_len, 1)
    if head_dims is not None:
        check_head_dims(head_dims, cache.spec.rope_dim)


def _check_sparse(**dense_options: Any) -> None:
    if unused := [name for name, value in dense_options.items() if value is not None]:
        raise ValueError(f"sparse=True runs no update and no build; leave out {', '.join(unused)}")


def _update(
    cache: KVCache,
    builder: MetadataBuilder,
    dtype: torch.dtype,
    q_scale: checks.Scale | None,
    rotary: Rotary | None,
    w_uk: torch.Tensor | None,
    shard: Shard | None,
) -> None:
    """Runs both updates, and with `w_uk` the one that absorbs."""
    spec, zeros = cache.spec, functools.partial(torch.zeros, dtype=dtype, device=cache.device)
    positions = zeros(1, dtype=torch.int64)
    keys = positions - 1, zeros(1, spec.latent_dim), zeros(1, spec.rope_dim)  # No slot, so nothing is stored.
    heads = max(builder.heads // (shard.world if shard else 1), 1)  # The ranks' queries are gathered afterwards.
    if w_uk is not None:
        checks.strided("w_uk", w_uk, (heads, "N", spec.latent_dim), (dtype,), cache.device)
    q_rope = zeros(1, heads, spec.rope_dim)
    update_cache_(cache, *keys, q_rope, rotary=rotary, positions=positions)
    update = functools.partial(update_cache, cache, *keys, rotary=rotary, positions=positions, q_scale=q_scale)
    update(zeros(1, heads, spec.latent_dim), q_rope)
    if w_uk is not None:
        for tokens in (1, FEW_TOKENS + 1):
            new = (x.expand(tokens, *x.shape[1:]) for x in (*keys[1:], zeros(1, heads, w_uk.shape[1]), q_rope))
            options: dict[str, Any] = {"rotary": rotary, "positions": positions.repeat(tokens), "q_scale": q_scale}
            update_cache(cache, keys[0], *new, w_uk=w_uk, static_w_uk=True, **options)


def _empty_step(builder: MetadataBuilder, length_dtype: Any, query_len: int, options: dict[str, Any]) -> Step:
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device=builder.device)
    return builder.build(zeros(1, 1), zeros(1, dtype=length_dtype), zeros(2), query_len, **options)


def _sparse(
    q: torch.Tensor,
    cache: KVCache,
    builder: MetadataBuilder,
    length_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> None:
    """Runs one sparse call: the width of the lists decides no kernel."""
    zeros = functools.partial(torch.zeros, len(q), device=cache.device)
    no_keys, lengths = zeros(1, dtype=torch.int32) - 1, zeros(dtype=length_dtype) if length_dtype else None
    sparse_attention(q, cache, no_keys, lengths=lengths, batch_invariant=builder.batch_invariant, **options)


def _extend(cache: KVCache, heads: int, dtype: torch.dtype, nope_dim: int, value_dim: int) -> None:
    """Runs one extend, which meets every kernel that another can. Its prefix is in a page of its own."""
    spec, zeros = cache.spec, functools.partial(torch.zeros, dtype=dtype, device=cache.device)

    def up_project(latent: torch.Tensor) -> Any:
        return zeros(len(latent), heads, nope_dim + value_dim).split([nope_dim, value_dim], -1)

    page = KVCache.allocate(spec, 1, cache.device, cache.scale)
    plan = ExtendPlan(spec, zeros(1, 1, dtype=torch.int32), [1], [1], heads=heads)
    q, latent = zeros(1, heads, nope_dim + spec.rope_dim), zeros(1, spec.latent_dim)
    extend(q, latent, zeros(1, spec.rope_dim), page, plan, up_project, scale=1.0)


def _prefill(cache: KVCache, heads: int, dtype: torch.dtype, nope_dim: int, value_dim: int) -> None:
    """Runs a prefill with whole keys, which take another kernel than the pair that `extend` gives."""
    zeros = functools.partial(torch.zeros, dtype=dtype, device=cache.device)
    q, starts = zeros(1, heads, nope_dim + cache.spec.rope_dim), zeros(2, dtype=torch.int32)
    prefill(q, q, zeros(1, heads, value_dim), starts, starts, scale=1.0)
