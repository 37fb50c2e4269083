"""The suites of `update_cache` and `update_cache_`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import mla_core as mla
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.workloads import DTYPE_NAMES, MAX_LAYERS, Shape
from mla_core.reference import update as reference
from mla_core.runtime.checks import FP8
from mla_core.testing.measures import relative_error

SHAPES = tuple(Shape(heads, tokens) for heads in (16, 128) for tokens in (1, 16, 64, 256, 1024, 4096))
LATENT, ROPE, NOPE, Q_RANK = 512, 64, 128, 1536  # DeepSeek-V3's.
POSITIONS = 32768
QUERY_BYTES = 1 << 30  # For all layers together.
PEER_BOUND = 0.03  # vLLM's rope rounds to bf16 along the way, which also moves some values to the next FP8 code.


class Layer(NamedTuple):
    cache: mla.KVCache
    latent: torch.Tensor
    k_rope: torch.Tensor
    q_latent: torch.Tensor
    q_rope: torch.Tensor
    q: torch.Tensor


class Step:
    """A step's new tokens in several layers, with the strides that an engine's projections give them."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        heads, tokens = shape
        generator = torch.Generator(device).manual_seed(0)
        wide = torch.bfloat16 if dtype == FP8 else dtype
        normal = partial(torch.randn, dtype=wide, device=device, generator=generator)
        spec, scale = mla.CacheSpec(dtype=dtype), torch.tensor(0.5, device=device)
        pages = tokens // 8 + 1
        self.slots = torch.randperm(pages * spec.page_size, device=device, generator=generator)[:tokens]
        self.positions = torch.randint(POSITIONS, (tokens,), device=device, generator=generator)
        angles = normal(POSITIONS, ROPE // 2)
        self.rotary = mla.Rotary(torch.cat([angles.cos(), angles.sin()], 1), "gptj")
        self.layers = [
            Layer(
                mla.KVCache.allocate(spec, pages, device, scale),
                latent=normal(tokens, LATENT),
                k_rope=normal(tokens, Q_RANK + spec.width)[:, -ROPE:],
                q_latent=normal(heads, tokens, LATENT).transpose(0, 1),
                q_rope=normal(tokens, heads, NOPE + ROPE)[..., NOPE:],
                q=normal(tokens, heads, spec.width),
            )
            for _ in range(min(max(QUERY_BYTES // (2 * tokens * heads * spec.width), 2), MAX_LAYERS))
        ]
        first = self.layers[0]
        self._unrotated = first.k_rope.clone(), first.q_rope.clone()

    def error(self, q: torch.Tensor) -> float:
        """Of the first layer's stored keys and `q`, a whole query or its rope part. Then undoes the launch."""
        cache, latent, k_rope, q_latent, q_rope, out = self.layers[0]
        want = mla.KVCache.allocate(cache.spec, len(cache.storage), cache.device, cache.scale)
        reference.store(want, self.slots, latent, self._unrotated[0], self.rotary, self.positions)
        want_q = reference.query(q_latent, self._unrotated[1], self.rotary, self.positions)
        pairs = [(cache.storage, want.storage), (q, want_q[..., -q.shape[-1] :])]
        error = torch.tensor([relative_error(*pair) for pair in pairs]).max()  # Python's max would drop a NaN.

        k_rope.copy_(self._unrotated[0])
        q_rope.copy_(self._unrotated[1])
        cache.storage.zero_()
        out.zero_()
        return error.item()


def fused(options: Options) -> Iterator[Cell]:
    return _cells(options, in_place=False)


def in_place(options: Options) -> Iterator[Cell]:
    return _cells(options, in_place=True)


def _cells(options: Options, in_place: bool) -> Iterator[Cell]:
    def prepare(shape: Shape, dtype: torch.dtype) -> list[Contestant]:
        step, ops = Step(shape, dtype, options.device), options.peers.ops("vllm")
        layers = len(step.layers)
        contestants = [Contestant("copy", "floor", _copier(step, _bytes(shape, dtype, in_place)), layers, None)]
        if ops:
            vllm = partial(_vllm, ops, step, in_place)
            contestants.append(Contestant("vllm", "peer", vllm, layers, step.error, PEER_BOUND))
        return [*contestants, Contestant("mla-core", "ours", partial(_ours, step, in_place), layers, step.error)]

    for dtype, shape in itertools.product(options.dtypes or (torch.bfloat16, FP8), options.shapes or SHAPES):
        labels = {"heads": str(shape.heads), "tokens": str(shape.query_len)}
        table = f"{DTYPE_NAMES[dtype]} cache"
        yield Cell(table, labels, partial(prepare, shape, dtype), bytes=_bytes(shape, dtype, in_place))


def _bytes(shape: Shape, dtype: torch.dtype, in_place: bool) -> int:
    """Read and written."""
    heads, tokens = shape
    key = (LATENT + ROPE) * (2 + dtype.itemsize)
    queries = 4 * (heads + 1) * ROPE - 2 * ROPE if in_place else 4 * heads * (LATENT + ROPE)
    return tokens * (key + queries)


def _copier(step: Step, moved_bytes: int) -> Callable[[int], Any]:
    """Moves as many bytes between contiguous buffers. In a graph, `copy_` would be a memcpy and not a kernel."""
    buffers = step.slots.new_zeros((len(step.layers), 2, moved_bytes // 8), dtype=torch.int32)
    return lambda layer: torch.bitwise_not(buffers[layer, 0], out=buffers[layer, 1])


def _ours(step: Step, in_place: bool, layer: int) -> torch.Tensor:
    cache, latent, k_rope, q_latent, q_rope, q = step.layers[layer]
    keys = cache, step.slots, latent, k_rope
    if in_place:
        mla.update_cache_(*keys, q_rope, rotary=step.rotary, positions=step.positions)
        return q_rope
    return mla.update_cache(*keys, q_latent, q_rope, rotary=step.rotary, positions=step.positions, out=q)


def _vllm(ops: Any, step: Step, in_place: bool, layer: int) -> torch.Tensor:
    cache, latent, k_rope, q_latent, q_rope, q = step.layers[layer]
    stored_as = "fp8" if cache.spec.is_fp8 else "auto"
    tokens = step.positions, q_rope, k_rope, latent
    ops.concat_and_cache_mla_rope_fused(
        *tokens, step.rotary.cos_sin, False, step.slots, cache.pool.base, stored_as, cache.scale
    )
    if in_place:
        return q_rope
    ops.concat_mla_q(q_latent, q_rope, q)
    return q
