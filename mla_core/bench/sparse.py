"""The sparse suite: each query token attends to 2048 of its request's keys."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import mla_core as mla
from mla_core.bench import flashinfer_peers
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.decoders import PEER_BOUND, bind
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import SCALE, Case, Shape, Traffic, parse_traffic, stored_as
from mla_core.reference import cache as reference
from mla_core.runtime.checks import FP8

TOP_K = 2048
SHAPES = [Shape(heads, query_len) for heads in (8, 16, 64, 128) for query_len in (1, 4096)]
PEER_HEADS, NARROW_HEADS = 64, (8, 16, 32)  # FlashMLA takes multiples of the one, and in bf16 the others too.
TIMED_TOKENS = 8192  # Over all the layers of a replay; more would only lengthen the run.


class SparseBatch(Batch):
    """Each token's list is a random choice, in a random order, of the keys that it may see; -1 fills it up."""

    def __init__(self, case: Case, device: torch.device, pool_tokens: int, top_k: int = TOP_K) -> None:
        super().__init__(case, device, pool_tokens)
        page_size, query_len = case.spec.page_size, case.shape.query_len
        generator, lists = torch.Generator(device).manual_seed(2), []
        for pages, length in zip(self.page_table, case.traffic.lengths, strict=True):
            ranks = 1 + torch.rand(query_len, length, generator=generator, device=device)
            ranks, chosen = ranks.tril_(length - query_len).topk(min(top_k, length))
            slots = torch.where(ranks > 0, pages[chosen // page_size] * page_size + chosen % page_size, -1)
            lists.append(F.pad(slots.int(), (0, top_k - slots.shape[1]), value=-1))
        self.indices = torch.cat(lists)
        self.layers = max(1, min(len(self.caches), TIMED_TOKENS // len(self.q)))

    @functools.cached_property
    def answer(self) -> torch.Tensor:
        """Attention in float32 on the stored values, `[tokens, heads, latent]`, so that each token is judged alone."""
        slots, places = self.indices.unique(return_inverse=True)
        keys, answers = torch.cat(reference.read(self.cache(0), slots), 1), []
        for q, indices, own in zip(self.q.split(64), self.indices.split(64), places.split(64), strict=True):
            chosen = keys[own]
            scores = (q.float() * SCALE @ chosen.mT).masked_fill_(indices[:, None] < 0, -torch.inf)
            answers.append(scores.softmax(-1) @ chosen[..., : self.case.spec.latent_dim])
        return torch.cat(answers)


def cells(options: Options) -> Iterator[Cell]:
    for dtype in options.dtypes or (torch.bfloat16, FP8):
        spec = mla.CacheSpec(dtype=dtype, format="fp8_ds_mla" if dtype == FP8 else "uniform")
        for shape, traffic in workloads(options):
            yield _cell(Case(shape, traffic, spec, spec.query_dtype), options)


def workloads(options: Options) -> Iterator[tuple[Shape, Traffic]]:
    for shape in options.shapes or SHAPES:
        usual = ("8x32k-even", "64x16k-even") if shape.query_len == 1 else ("1x32k",)
        yield from ((shape, traffic) for traffic in options.traffic or map(parse_traffic, usual))


def by_heads(shape: Shape) -> str:
    """Tables part where FlashMLA stops padding."""
    return f"under {PEER_HEADS} heads" if shape.heads < PEER_HEADS else f"{PEER_HEADS} heads or more"


def flashmla_prefill(ops: Any, q: torch.Tensor, cache: mla.KVCache, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The output and the LSE, over a bfloat16 cache."""
    keys = cache.storage.view(-1, 1, cache.spec.width)
    out, _, lse = ops.sparse_prefill_fwd(q, keys, indices[:, None], SCALE, cache.spec.latent_dim, None, None, None)
    return out, lse


def flashmla_decoder(ops: Any, requests: int) -> Callable[..., tuple[torch.Tensor, ...]]:
    """As `flashmla_prefill`, over a packed cache, for calls of one shape. The first call plans for the others."""
    plan = [None, None]

    def attend(q: torch.Tensor, cache: mla.KVCache, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
        q, indices = q.unflatten(0, (requests, -1)), indices.unflatten(0, (requests, -1))
        keys = cache.storage.view(torch.uint8).unsqueeze(2)
        out, lse, *plan[:] = ops.sparse_decode_fwd(
            q, keys, indices, None, None, *plan, None, None, None, cache.spec.latent_dim, SCALE, None
        )
        return out.flatten(0, 1), lse.mT

    return attend


def fa3(ops: Any, indices: torch.Tensor) -> Callable[..., tuple[torch.Tensor, ...]]:
    """As `flashmla_prefill`, for these lists, whose -1s come last. vLLM's default on Hopper for a 16-bit cache.

    Each query token is a request, and its list a table of pages of one token. As in vLLM, the kernel chooses its own
    splits and plans in every call.
    """
    (tokens, top_k), lengths = indices.shape, (indices >= 0).sum(1, dtype=torch.int32)
    forward = bind(
        ops.fwd, cu_seqlens_q=torch.arange(tokens + 1, dtype=torch.int32, device=indices.device), seqused_k=lengths,
        max_seqlen_q=1, max_seqlen_k=top_k, softmax_scale=SCALE, is_causal=True, window_size_left=-1,
        window_size_right=-1, softcap=0.0, is_rotary_interleaved=True, num_splits=0, sm_margin=0, cp_world_size=1,
        cp_rank=0,
    )  # fmt: skip

    def attend(q: torch.Tensor, cache: mla.KVCache, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
        widths = (cache.spec.latent_dim, cache.spec.rope_dim)
        q_latent, q_rope = q.split(widths, -1)
        latents, ropes = cache.storage.view(-1, 1, 1, sum(widths)).split(widths, -1)
        out, lse, *_ = forward(q=q_rope, k=ropes, v=latents, q_v=q_latent, page_table=indices)
        return out, lse.T

    return attend


def ours(batch: SparseBatch) -> Contestant:
    def launch(layer: int) -> torch.Tensor:
        return mla.sparse_attention(batch.q, batch.cache(layer), batch.indices, scale=SCALE)

    case = batch.case
    choice = mla.choose_decode(case.spec, *case.shape, batch.device, case.query_dtype, sparse=True)
    return Contestant("mla-core", "ours", launch, batch.layers, batch.error, detail=choice.summary)


def fa3_peers(batch: SparseBatch, peers: Peers) -> list[Contestant]:
    """Counting the lists is not timed."""
    ops = not batch.case.spec.is_fp8 and peers.ops("fa3")
    return [_peer("fa3", batch, fa3(ops, batch.indices), batch.q)] if ops else []


def flashmla_peers(batch: SparseBatch, peers: Peers) -> list[Contestant]:
    """Each way in which vLLM gives this input to FlashMLA. Padding the heads is not timed."""
    spec, heads = batch.case.spec, batch.case.shape.heads
    if spec.dtype == torch.float16 or heads > 2 * PEER_HEADS:
        peers.leave_out("FlashMLA in some cells", "its sparse kernels take neither fp16 nor over 128 heads")
        return []
    if not (ops := peers.ops("flashmla")):
        return []
    padded, prefill = F.pad(batch.q, (0, 0, 0, -heads % PEER_HEADS)), functools.partial(flashmla_prefill, ops)
    if spec.is_fp8:
        forms = {"flashmla": len(batch.q), "flashmla-mixed": 1}
        return [_peer(name, batch, flashmla_decoder(ops, requests), padded) for name, requests in forms.items()]
    narrow = [_peer("flashmla-narrow", batch, prefill, batch.q)] * (heads in NARROW_HEADS)
    return [_peer("flashmla", batch, prefill, padded), *narrow]


def flops(case: Case, top_k: int) -> int:
    spec, (heads, query_len) = case.spec, case.shape
    pairs = sum(min(top_k, length - earlier) for length in case.traffic.lengths for earlier in range(query_len))
    return 2 * pairs * heads * (spec.width + spec.latent_dim)


def _cell(case: Case, options: Options) -> Cell:
    def prepare() -> list[Contestant]:
        batch = SparseBatch(case, options.device, options.pool_tokens)
        flashinfer = flashinfer_peers.sparse(batch, batch.indices, batch.layers, options.peers)
        return [*fa3_peers(batch, options.peers), *flashmla_peers(batch, options.peers), *flashinfer, ours(batch)]

    table = f"{stored_as(case.spec)} cache, {by_heads(case.shape)}"
    return Cell(table, {"shape": str(case.shape), "traffic": case.traffic.name}, prepare, flops=flops(case, TOP_K))


def _peer(
    name: str, batch: SparseBatch, attend: Callable[..., tuple[torch.Tensor, ...]], q: torch.Tensor
) -> Contestant:
    def launch(layer: int) -> torch.Tensor:
        return attend(q, batch.cache(layer), batch.indices)[0][:, : batch.case.shape.heads]

    return Contestant(name, "peer", launch, batch.layers, batch.error, PEER_BOUND)
