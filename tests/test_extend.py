from itertools import accumulate

import pytest
import torch
import triton

import mla_core as mla
from mla_core.checks import FP8
from mla_core.reference import cache as cache_twin
from mla_core.reference import prefill as twin

pytestmark = pytest.mark.usefixtures("kernels")

SCALE = 0.135


class Case:
    """Requests of (new, cached) tokens on shuffled pages. What they do not own is NaN, or a wild page id."""

    def __init__(self, lengths, device, heads=2, nope=64, value=64, **spec):
        self.spec = spec = mla.CacheSpec(**{"page_size": 16, "latent_dim": 64} | spec)
        self.heads, self.widths, self.projected = heads, [nope, value], []
        self.query_lens, self.prefix_lens = (list(column) for column in zip(*lengths, strict=True))
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator, device=device).bfloat16()

        counts = [triton.cdiv(prefix, spec.page_size) for prefix in self.prefix_lens]
        storage = torch.full((sum(counts) + 1, spec.page_size, spec.width), torch.nan, device=device)
        self.cache = mla.KVCache(spec, storage.to(spec.dtype), scale=0.3)
        pages = torch.randperm(sum(counts), generator=generator, device=device).split(counts)
        self.table = torch.full((len(lengths), max(counts) + 3), 1 << 30, dtype=torch.int32, device=device)[:, 1:]
        self.slots = []
        for row, ids, prefix in zip(self.table, pages, self.prefix_lens, strict=True):
            row[: len(ids)] = ids
            slots = (ids[:, None] * spec.page_size + torch.arange(spec.page_size, device=device)).flatten()[:prefix]
            cache_twin.write(self.cache, slots, normal(prefix, spec.latent_dim), normal(prefix, spec.rope_dim))
            self.slots.append(slots)
        tokens = sum(self.query_lens)
        self.q = normal(tokens, heads, nope + spec.rope_dim)
        self.latent, self.k_rope = normal(tokens, spec.width).split([spec.latent_dim, spec.rope_dim], 1)
        self.weight = normal(spec.latent_dim, heads * (nope + value)) * spec.latent_dim**-0.5

    def up_project(self, latent):
        self.projected.append(len(latent))
        return (latent @ self.weight).unflatten(1, (self.heads, -1)).split(self.widths, -1)

    def plan(self, **changes):
        lengths = {"query_lens": self.query_lens, "prefix_lens": self.prefix_lens}
        return mla.ExtendPlan(**{"spec": self.spec, "page_table": self.table, "heads": self.heads} | lengths | changes)

    def run(self, plan, **changes):
        names = ("q", "latent", "k_rope", "cache", "up_project")
        arguments = {name: getattr(self, name) for name in names} | {"scale": SCALE, "return_lse": True}
        return mla.extend(plan=plan, **arguments | changes)

    def assert_matches(self, out, lse):
        """Against one causal attention over each request's whole context."""
        new = torch.cat([self.latent, self.k_rope], 1).split(self.query_lens)
        old = [torch.cat(cache_twin.read(self.cache, slots), 1).bfloat16() for slots in self.slots]
        contexts = [torch.cat(parts) for parts in zip(old, new, strict=True)]
        latent, k_rope = torch.cat(contexts).split([self.spec.latent_dim, self.spec.rope_dim], 1)
        k_nope, v = self.up_project(latent)
        starts = (torch.tensor([0, *accumulate(lengths)]) for lengths in (self.query_lens, map(len, contexts)))
        want, want_lse = twin.prefill(self.q, (k_nope, k_rope), v, *starts, scale=SCALE)
        for got, wanted in zip(out.split(self.query_lens), want.split(self.query_lens), strict=True):
            assert (got - wanted).norm() <= 0.004 * wanted.norm()
        # A product of another height may round a few keys the other way.
        torch.testing.assert_close(lse, want_lse, atol=5e-3, rtol=0)


MIXED = [(5, 0), (20, 33), (7, 0), (1, 16), (0, 40), (9, 250), (3, 1)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("layout", "page_size"), [("plain", 1), ("segmented", 24), ("shuffled", 16)])
def test_every_layout(device, layout, page_size, dtype):
    case = Case(MIXED, device, heads=1, layout=layout, page_size=page_size, dtype=dtype)
    out, lse = case.run(case.plan(chunk_tokens=100))
    assert case.projected == [45, 49, 100, 100, 50, 1]
    case.assert_matches(out, lse)


@pytest.mark.parametrize("lengths", [[(3, 2501)], [(3, 2501), (2, 1)]], ids=["one", "two"])
def test_few_queries_split_their_keys(device, lengths):
    case = Case(lengths, device, heads=1)
    plan = case.plan()
    assert plan._groups[0].splits > 1
    case.assert_matches(*case.run(plan))


def test_rounding_does_not_build_up_over_chunks(device):
    case = Case([(4, 40)], device, heads=1)
    case.assert_matches(*case.run(case.plan(chunk_tokens=1)))


def test_no_rope_and_host_tensors_for_lengths(device):
    case = Case([(5, 70), (4, 0)], device, rope_dim=0)
    case.assert_matches(*case.run(case.plan(prefix_lens=torch.tensor(case.prefix_lens))))


def test_padding_rows_are_empty(device):
    case = Case([(5, 20), (3, 0)], device)
    out, lse = case.run(case.plan(page_table=case.table[:1], query_lens=[5], prefix_lens=[20]))
    assert torch.equal(out[:5], case.run(case.plan())[0][:5])
    assert not out[5:].any()
    assert lse[5:].isneginf().all()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [6, 16, 128])
def test_deepseek_sizes(device, heads):
    lengths = [(256, 9000), (300, 0), (17, 3000), (129, 130), (1, 20_001)]
    case = Case(lengths, device, heads, nope=128, value=128, latent_dim=512, page_size=64, layout="segmented")
    case.assert_matches(*case.run(case.plan()))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_memory_does_not_grow_with_the_prefix(device, heads):
    def extra_bytes(prefix):
        case = Case([(256, prefix)], device, heads, nope=128, value=128, latent_dim=512, page_size=64)
        plan = case.plan()
        case.run(plan)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        case.run(plan)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    short, long = extra_bytes(32 << 10), extra_bytes(320 << 10)
    print(f"{heads} heads: {short} bytes at 32k, {long} at 320k")
    assert long == short < 640 << 20


@pytest.mark.parametrize("heads", [6, 16, 128])
def test_short_extends_are_absorbed_and_long_ones_expanded(heads):
    def absorbed(query_len, prefix_len):
        return mla.decode_is_cheaper(mla.CacheSpec(), query_len, prefix_len, heads=heads)

    assert all(absorbed(query_len, 32768) for query_len in (1, 16, 64, 128))
    assert not any(absorbed(query_len, prefix_len) for query_len in (512, 8192) for prefix_len in (0, 32768))


@pytest.mark.parametrize("heads", [16, 128])
def test_the_rule_picks_the_path_that_was_faster_on_an_h100(heads):
    choices = [mla.decode_is_cheaper(mla.CacheSpec(), new, 32768 - new, heads=heads) for new in (128, 192, 256, 320)]
    assert choices == [True, True, False, False]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"prefix_lens": [1, 2]}, ValueError, "prefix_lens has 2 entries; it must have 1"),
        ({"prefix_lens": [-1]}, ValueError, r"prefix_lens\[0\] is -1"),
        ({"prefix_lens": [999]}, ValueError, "page_table has 4 columns; a prefix of 999 tokens needs 63"),
        ({"query_lens": [1.5]}, TypeError, r"query_lens\[0\] must be an integer"),
        ({"query_lens": 4}, TypeError, "query_lens must be a list"),
        ({"query_lens": [9]}, ValueError, "q has 4 tokens; it must have at least the plan's 9"),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens is 0"),
        ({"heads": 3}, ValueError, r"q has shape \[4, 2, 128\]; it must be \[tokens, 3, width\]"),
        ({"spec": mla.CacheSpec()}, ValueError, "plan is for CacheSpec"),
        ({"prefix_lens": [40]}, ValueError, "page_table holds 1073741824"),
    ],
)
def test_bad_plans(device, monkeypatch, change, error, message):
    monkeypatch.setenv("MLA_CHECK", "1")
    case = Case([(4, 20)], device)
    out = case.q.new_zeros(4, 2, 64)
    with pytest.raises(error, match=message):
        case.run(case.plan(**change), out=out)
    assert not out.any()
