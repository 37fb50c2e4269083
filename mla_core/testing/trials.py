"""A trial draws a batch for one op, runs it, and asserts that the result is the reference's.

Its keyword arguments are all that chooses a kernel, and `Draw` gives the rest: another seed compiles nothing.
"""

import math
import random
from typing import Any

import torch

import mla_core as mla
from mla_core.reference import cache as cache_reference
from mla_core.reference import merge as merge_reference
from mla_core.reference import page_table as page_table_reference
from mla_core.reference import tree_mask as tree_mask_reference
from mla_core.reference import update as update_reference
from mla_core.reference.projection import per_head
from mla_core.runtime import devices
from mla_core.testing.cases import BOUND, QUERY_SCALE, DecodeCase, SparseCase
from mla_core.testing.expanded import ExtendCase, PrefillCase
from mla_core.testing.measures import relative_error, same_bits
from mla_core.testing.numerics import NUMERICS
from mla_core.testing.pools import junk_cache, same_bytes
from mla_core.testing.sharing import SharingCase, random_forks
from mla_core.testing.sparse import TwoCacheCase

HEADS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 96, 128)
SLOTS, POSITIONS = 256, 50


class Draw(random.Random):
    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__(seed)
        self.number, self.device = seed, device
        # For a case's tensors. Any few seeds in a row meet each kind of numerics.
        self.values: dict[str, Any] = {"seed": seed, "numerics": list(NUMERICS)[seed % len(NUMERICS)]}
        self._values = torch.Generator(device).manual_seed(seed)

    def length(self, most: int, unit: int = 64) -> int:
        """Often next to a multiple of `unit`, and as often small as large. A CPU gets shorter ones."""
        most = most if self.device.type == "cuda" else min(most, 130)
        length = round(math.exp(self.uniform(0, math.log(most))))
        edge = max(round(length / unit) * unit + self.randint(-1, 1), 0)
        return min(self.choice((length, length, edge)), most)

    def shape(self, rows: int, longest: int) -> tuple[int, int]:
        """Heads and a longest query whose product is in the class of 16, 32 or more rows."""
        least, most = {16: (1, 16), 32: (17, 32), 64: (33, 1024 if self.device.type == "cuda" else 64)}[rows]
        lengths = [length for length in (1, 2, 3, 4, 5, 8, 17, 33, 64) if length <= longest]
        return self.choice([(heads, n) for heads in HEADS for n in lengths if least <= heads * n <= most])

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, generator=self._values, device=self.device).to(dtype)

    def integers(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def slots(self, count: int) -> torch.Tensor:
        """Distinct, but for some that are -1."""
        return self.integers([-1 if self.random() < 0.1 else slot for slot in self.sample(range(SLOTS), count)])


def cache(draw: Draw, *, spec: mla.CacheSpec) -> None:
    got, want = (junk_cache(spec, SLOTS, draw.device) for _ in range(2))
    slots, skip_slot = draw.slots(1 + draw.length(SLOTS - 1)), draw.choice((-1, 0))
    latent, k_rope = draw.normal(len(slots), spec.width).split([spec.latent_dim, spec.rope_dim], 1)
    got.write(slots, latent, k_rope, skip_slot=skip_slot)
    cache_reference.write(want, slots, latent, k_rope, skip_slot)
    assert same_bytes(got, want), "write stored other bytes than its reference"
    read = got.read(slots, torch.float32, skip_slot=skip_slot)
    assert all(map(torch.equal, read, cache_reference.read(want, slots, skip_slot))), "read differs from its reference"
    got.copy(slots, targets := draw.slots(len(slots)), skip_slot=skip_slot)
    cache_reference.copy(want, slots, targets, skip_slot)
    assert same_bytes(got, want), "copy left other bytes than its reference"


def update(draw: Draw, *, spec: mla.CacheSpec, heads: int, style: str) -> None:
    """Products of 16-bit numbers are exact in float32, fused or not, so even the rotated bits agree."""
    got, got_in_place, want = (junk_cache(spec, SLOTS, draw.device) for _ in range(3))
    tokens = 1 + draw.length(SLOTS - 1)
    slots, positions = draw.slots(draw.randint(0, tokens)), draw.integers(draw.choices(range(POSITIONS), k=tokens))
    latent, k_rope = draw.normal(tokens, spec.width).split([spec.latent_dim, spec.rope_dim], 1)
    q_latent = draw.normal(heads, tokens, spec.latent_dim).transpose(0, 1)
    q_rope = draw.normal(tokens, heads, 128 + spec.rope_dim)[..., 128:]
    rotary, q_scale = mla.Rotary(draw.normal(POSITIONS, spec.rope_dim), style), QUERY_SCALE if spec.is_fp8 else None
    update_reference.store(want, slots, latent, k_rope, rotary, positions)
    want_q = update_reference.query(q_latent, q_rope, rotary, positions, q_scale)
    rotated = [update_reference.rotate(part, rotary, positions).bfloat16() for part in (k_rope[:, None], q_rope)]

    q = mla.update_cache(
        got, slots, latent, k_rope, q_latent, q_rope, rotary=rotary, positions=positions, q_scale=q_scale
    )
    mla.update_cache_(got_in_place, slots, latent, k_rope, q_rope, rotary=rotary, positions=positions)

    assert same_bytes(got, want) and same_bytes(got_in_place, want), "an update stored other bytes than its reference"
    assert torch.equal(q.float(), want_q.to(q.dtype).float()), "the query differs from its reference's"
    assert all(map(torch.equal, (k_rope[:, None], q_rope), rotated)), (
        "the rotation in place differs from its reference's"
    )


def decode(draw: Draw, *, spec: mla.CacheSpec, rows: int = 64, shard: tuple[int, int] = (1, 1), **options: Any) -> None:
    """`shard` is a world and an interleave. `options` are `DecodeCase`'s."""
    (heads, longest), (world, interleave) = draw.shape(rows, 64), shard
    requests = draw.choice((1, 2, 3, 5, 40 if draw.random() < 0.1 else 2))
    query_lens = [longest, *(draw.randint(0, longest) for _ in range(requests - 1))]
    kv_lens = [draw.length(20_000 if requests < 4 else 2000, draw.choice((64, spec.page_size))) for _ in query_lens]
    if options.get("tree"):
        kv_lens = [length + new for length, new in zip(kv_lens, query_lens, strict=True)]
    options |= {"shard": mla.Shard(draw.randrange(world), world, interleave), "padding_tokens": draw.choice((0, 3))}
    case = DecodeCase(spec, heads, kv_lens, query_lens, draw.device, **draw.values, **options)
    causal = case.tree_mask is not None or draw.random() < 0.75
    q = draw.choice((case.q, case.q.split([spec.latent_dim, spec.rope_dim], -1)))
    out, lse = case.decode(case.build(causal=causal), q=q)
    case.verify(out, lse, causal)
    if options.get("batch_invariant"):
        first = case.page_table[:1], case.kv_lens[:1], case.query_starts[:2]
        step = case.builder.build(*first, longest, causal=causal, tree_mask=case.tree_mask, shard=case.shard)
        assert same_bits(case.decode(step)[0][:longest], out[:longest]), "a request alone has other bits"


def sink(draw: Draw, *, spec: mla.CacheSpec, rows: int = 64, **options: Any) -> None:
    """A long context with a sink at one end. Each worker has a request of its own, so that none is split."""
    heads, length = draw.shape(rows, 1)[0], 1 << 17 if draw.device.type == "cuda" else 130
    requests, numerics = devices.describe(draw.device).processors, ("sink first", "sink last")[draw.number % 2]
    case = DecodeCase(spec, heads, [length], 1, draw.device, seed=draw.number, numerics=numerics, **options)
    table, kv_lens = case.page_table.expand(requests, -1), case.kv_lens.repeat(requests)
    builder = mla.MetadataBuilder(spec, heads, requests, requests, draw.device)
    step = builder.build(table, kv_lens, torch.arange(requests + 1, dtype=torch.int32, device=draw.device), 1)
    q, out = case.q.expand(requests, -1, -1), case.empty_output().repeat(requests, 1, 1)
    error = relative_error(case.decode(step, q=q, out=out)[0], case.expected()[0].expand_as(out))
    assert error <= BOUND, f"the relative error is {error:.5f}"


def out_of_range(draw: Draw, *, spec: mla.CacheSpec, rows: int = 64, **options: Any) -> None:
    """One request has a bad length or page. It must be NaN, and the others right."""
    heads, longest = draw.shape(rows, 4)
    kv_lens = [1 + draw.length(5000, spec.page_size) for _ in range(3)]
    case = DecodeCase(spec, heads, kv_lens, longest, draw.device, seed=draw.number, **options)
    request, room = draw.randrange(3), case.page_table.shape[1] * spec.page_size
    if draw.random() < 0.3:
        case.kv_lens[request] = draw.choice((-1, room + 1, 2**31 - 1))
    else:
        entry = draw.randrange(kv_lens[request]) // spec.page_size
        case.page_table[request, entry] = draw.choice((-1, len(case.cache.storage), 2**31 - 1, -(2**31)))
    case.verify(*case.decode(out=case.empty_output().fill_(1)), invalid=[request])


def graph(draw: Draw, *, spec: mla.CacheSpec, rows: int = 64) -> None:
    heads, longest = draw.shape(rows, 4)
    room = [1 + draw.length(5000) for _ in range(4)]
    case = DecodeCase(spec, heads, room, longest, draw.device, seed=draw.number)
    case.decode()
    captured, replayed = _capture(case)
    for _ in range(2):
        case.kv_lens.copy_(draw.integers([draw.randint(0, length) for length in room]))
        captured.replay()
        case.verify(*replayed)


def _capture(case: DecodeCase) -> tuple[torch.cuda.CUDAGraph, tuple[torch.Tensor, torch.Tensor]]:
    """A graph that plans and decodes, and the results that each replay writes."""
    captured, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(case.device)
    with torch.cuda.device(case.device), torch.cuda.graph(captured, stream=stream):
        results = case.decode()
    return captured, results


def sparse(draw: Draw, *, spec: mla.CacheSpec, rows: int = 64, **options: Any) -> None:
    """`options` are `SparseCase`'s."""
    heads, tokens, topk = draw.shape(rows, 1)[0], draw.choice((1, 2, 3, 7)), max(draw.length(2048), 1)
    options |= {"context": 1 + draw.length(4000), "holes": draw.choice((0, 0.1, 0.9))}
    case = SparseCase(spec, heads, tokens, topk, draw.device, **draw.values, **options)
    case.verify(*case.attend())


def sparse_options(draw: Draw, *, spec: mla.CacheSpec, other: mla.CacheSpec, rows: int = 64, **options: Any) -> None:
    """Two caches and sinks; and batch-invariant, the last token alone has the same bits."""
    heads, tokens = draw.shape(rows, 1)[0], draw.choice((2, 3, 7))
    topks = max(draw.length(200), 1), max(draw.length(2048), 1)
    case = TwoCacheCase(spec, other, heads, tokens, topks, draw.device, ragged=True, **draw.values, **options)
    case.verify(*case.attend())
    out, lse = case.attend(batch_invariant=True)
    case.verify(out, lse)
    assert case.lengths is not None and case.extra[2] is not None
    last = {"q": case.q[-1:], "indices": case.indices[-1:], "lengths": case.lengths[-1:]}
    extra = case.extra[0], case.extra[1][-1:], case.extra[2][-1:]
    alone, _ = case.attend(**last, extra=extra, out=None, batch_invariant=True)
    assert same_bits(alone, out[-1:]), "a token alone has other bits"


def sharing(draw: Draw, *, spec: mla.CacheSpec, rows: int = 16, replay: bool = False, **options: Any) -> None:
    """A random tree of shared pages. With `replay`, a graph then follows groups that shorter lengths break up."""
    heads, longest = draw.shape(rows, 8) if rows < 64 else (draw.choice((8, 12, 16)), draw.choice((5, 8, 70)))
    others = draw.choice((1, 16, 40)) if draw.device.type == "cuda" else 2
    query_lens = [longest, *(draw.choice((1, draw.randint(0, longest))) for _ in range(others))]
    room = [longest + (draw.randint(2000, 8000) if draw.device.type == "cuda" else 400) for _ in query_lens]
    case = SharingCase(spec, heads, room, query_lens, draw.device, random_forks(draw, room), **draw.values, **options)
    case.verify(*case.decode())
    if replay:
        captured, replayed = _capture(case)
        for lengths in ([draw.choice((length, draw.randint(longest, length))) for length in room], room):
            case.kv_lens.copy_(draw.integers(lengths))
            captured.replay()
            case.verify(*replayed)


def projections(draw: Draw, *, spec: mla.CacheSpec, heads: int, nope: int, value: int) -> None:
    """From the unabsorbed query to each head's values, with the weights as views of one `kv_b_proj`."""
    weights = (draw.normal(heads, nope + value, spec.latent_dim) / nope**0.5).split([nope, value], 1)
    _project(draw, spec, 1 + draw.length(3, 2), *weights)
    if draw.device.type == "cuda":  # A large batch takes other kernels.
        _project(draw, spec, 33 + draw.length(268, 32), *weights)


def _project(draw: Draw, spec: mla.CacheSpec, requests: int, w_uk: torch.Tensor, w_uv: torch.Tensor) -> None:
    (heads, nope, _), kv_lens = w_uk.shape, [draw.length(500) for _ in range(requests)]
    case = DecodeCase(spec, heads, kv_lens, 1, draw.device, query_dtype=torch.bfloat16, seed=draw.number)
    q_nope, q_rope = draw.normal(requests, heads, nope + spec.rope_dim).split([nope, spec.rope_dim], -1)
    latent, k_rope = draw.normal(requests, spec.width).split([spec.latent_dim, spec.rope_dim], 1)
    mla.update_cache(case.cache, draw.integers([-1] * requests), latent, k_rope, q_nope, q_rope, w_uk=w_uk, out=case.q)
    error = relative_error(case.q, torch.cat([per_head(q_nope, w_uk), q_rope.float()], -1))
    assert error <= BOUND / 2, f"the absorbed query has a relative error of {error:.5f}"
    error = relative_error(case.decode(w_uv=w_uv.mT, out=None)[0], per_head(case.expected()[0], w_uv.mT))
    assert error <= BOUND, f"the projected result has a relative error of {error:.5f}"


def prefill(draw: Draw, **options: Any) -> None:
    """`options` are `PrefillCase.make`'s."""
    queries = [draw.length(1000, 128) for _ in range(draw.randint(1, 4))]
    lengths = [(count, draw.choice((count, count + draw.length(3000), draw.length(500)))) for count in queries]
    heads = draw.choice(HEADS[: 9 if draw.device.type == "cuda" else 2])
    case = PrefillCase.make(lengths, draw.device, heads, **draw.values, **options)
    case.verify(causal=draw.random() < 0.75, split_keys=draw.random() < 0.5)


def extend(draw: Draw, *, spec: mla.CacheSpec, heads: int) -> None:
    lengths = [(draw.length(300, 128) + (not index), draw.length(6000)) for index in range(draw.randint(1, 4))]
    case = ExtendCase(spec, lengths, draw.device, heads, (128, 128), **draw.values)
    case.verify(*case.run(case.plan(chunk_tokens=draw.choice((None, 1000, 50 + max(case.prefix_lens) // 4)))))


def merge(draw: Draw, *, heads: int, width: int, dtype: torch.dtype) -> None:
    """Some parts of some rows are empty, and hold NaN."""
    shape = (draw.randint(1, 5), 1 + draw.length(500), heads)
    empty = draw.normal(*shape) > 0.8
    outs = draw.normal(*shape, width, dtype=dtype).masked_fill(empty[..., None], torch.nan).unbind()
    lses = (3 * draw.normal(*shape, dtype=torch.float32)).masked_fill(empty, draw.choice((-math.inf, math.inf)))
    (out, lse), (want, want_lse) = mla.merge(outs, lses), merge_reference.merge(outs, lses.unbind())
    torch.testing.assert_close(out.float(), want, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)
    torch.testing.assert_close(lse, want_lse)


def tables(draw: Draw, *, page_size: int) -> None:
    requests, positions = draw.randint(1, 8), 1 + draw.length(50_000, page_size)
    slot_table = (draw.normal(8, positions, dtype=torch.float32).abs() * 1e6).int()
    rows = draw.integers(draw.sample(range(8), requests))
    kv_lens = draw.integers([draw.randint(0, positions) for _ in range(requests)])
    arguments = slot_table, rows, kv_lens, page_size
    table, want = mla.page_table_from_slots(*arguments), page_table_reference.page_table_from_slots(*arguments)
    live = torch.arange(0, positions, page_size, device=draw.device) < kv_lens[:, None]
    assert torch.equal(table[live], want[live]), "the page table differs from its reference's"
    mask = draw.normal(1 + draw.length(300), draw.randint(1, 64)) > 0
    assert torch.equal(mla.pack_tree_mask(mask), tree_mask_reference.pack_tree_mask(mask)), "the tree mask differs"
