import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.expanded import ExtendCase
from mla_core.testing.variants import record_variants

pytestmark = pytest.mark.usefixtures("kernels")


def make(lengths, device, heads=2, widths=(64, 64), **spec):
    return ExtendCase(mla.CacheSpec(**{"page_size": 16, "latent_dim": 64} | spec), lengths, device, heads, widths)


MIXED = [(5, 0), (20, 33), (7, 0), (1, 16), (0, 40), (9, 250), (3, 1)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("layout", "page_size"), [("plain", 1), ("segmented", 24), ("shuffled", 16)])
def test_every_layout(device, layout, page_size, dtype):
    case = make(MIXED, device, heads=1, layout=layout, page_size=page_size, dtype=dtype)
    out, lse = case.run(case.plan(chunk_tokens=100))
    assert case.projected == [45, 49, 100, 100, 50, 1]
    case.verify(out, lse)


@pytest.mark.parametrize("lengths", [[(3, 2501)], [(3, 2501), (2, 1)]], ids=["one", "two"])
def test_few_queries_split_their_keys(device, lengths):
    case = make(lengths, device, heads=1)
    plan = case.plan()
    assert plan._groups[0].chunks[0].splits > 1
    case.verify(*case.run(plan))


def test_rounding_does_not_build_up_over_chunks(device):
    case = make([(4, 40)], device, heads=1)
    case.verify(*case.run(case.plan(chunk_tokens=1)))


def test_no_rope_and_host_tensors_for_lengths(device):
    case = make([(5, 70), (4, 0)], device, rope_dim=0)
    case.verify(*case.run(case.plan(prefix_lens=torch.tensor(case.prefix_lens))))


def share(case, pairs):
    """Gives each pair's requests the first one's pages, as many as its length fills."""
    for (first, *others), length in pairs:
        pages = length // case.spec.page_size
        tokens = pages * case.spec.page_size
        for other in others:
            case.table[other, :pages], case.slots[other][:tokens] = (
                case.table[first, :pages],
                case.slots[first][:tokens],
            )
    return case


@pytest.fixture(params=["kernels", "reference"])
def also_the_reference(request, kernels, monkeypatch):
    if request.param == "reference":
        monkeypatch.setenv("MLA_KERNELS", "torch")


SHARERS = [(5, 70), (3, 64), (4, 50), (0, 64), (2, 90), (6, 32)]


@pytest.mark.usefixtures("also_the_reference")
@pytest.mark.parametrize(
    ("pairs", "chunk_tokens", "projected"),
    [
        ([([0, 1, 2], 50)], 200, [48, 22 + 16 + 2 + 90 + 32]),
        ([([4, 0, 3, 1], 64), ([2, 5], 32)], 40, [40, 24, 32, 6 + 18, 26]),
    ],
    ids=["neighbours", "two prefixes in turns"],
)
def test_a_shared_prefix_is_expanded_once(device, pairs, chunk_tokens, projected):
    case = share(make(SHARERS, device, heads=1, layout="shuffled"), pairs)
    out, lse = case.run(case.plan(shared_prefixes=pairs, chunk_tokens=chunk_tokens))
    assert case.projected == [20, *projected]
    case.verify(out, lse)


def test_shared_keys_are_split_and_written_into_any_out(device):
    pairs = [([0, 2], 2496)]
    case = share(make([(2, 2501), (1, 0), (3, 2496)], device, heads=1), pairs)
    plan, out = case.plan(shared_prefixes=pairs), case.q.new_empty(6, 1, 128, dtype=torch.float32)[..., 64:]
    assert plan._groups[0].chunks[0].splits > 1
    case.verify(out, case.run(plan, out=out)[1])


@pytest.mark.parametrize("pairs", [[], [([], 9), ([4], 90)], [([0, 3], 64)], [([0, 1], 15)]], ids=str)
def test_sharing_that_saves_nothing_leaves_the_plan_as_it_is(device, pairs):
    case = make(SHARERS, device)
    assert repr(case.plan(shared_prefixes=pairs)._groups) == repr(case.plan()._groups)


def test_sharing_needs_no_other_kernel(device):
    if device.type != "cpu":
        pytest.skip("only the interpreter's launches are recorded")
    pairs = [([0, 2], 16)]
    case = share(make([(2, 17), (1, 0), (3, 16)], device, heads=1), pairs)
    with record_variants() as variants:
        case.run(case.plan())
        usual = set(variants)
        case.run(case.plan(shared_prefixes=pairs))
    assert usual and set(variants) == usual


@pytest.mark.usefixtures("also_the_reference")
def test_a_prefix_that_is_not_shared_after_all_gives_nan(device, monkeypatch):
    case = share(make([(2, 40), (1, 20), (3, 32)], device, heads=1), [([0, 2], 16)])
    out, lse = case.run(case.plan(shared_prefixes=[([0, 2], 32)]))
    for result in (out, lse):
        assert result[[0, 1, 3, 4, 5]].isnan().all() and result[2].isfinite().all()
    monkeypatch.setenv("MLA_CHECK", "1")
    with pytest.raises(ValueError, match=r"requests \[0, 2\] share 2 pages, but their rows .* differ in column 1"):
        case.plan(shared_prefixes=[([0, 2], 32)])


def test_padding_rows_are_empty(device):
    case = make([(5, 20), (3, 0)], device)
    out, lse = case.run(case.plan(page_table=case.table[:1], query_lens=[5], prefix_lens=[20]))
    assert torch.equal(out[:5], case.run(case.plan())[0][:5])
    assert not out[5:].any()
    assert lse[5:].isneginf().all()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [6, 16, 128])
def test_deepseek_sizes(device, heads):
    lengths = [(256, 9000), (300, 0), (17, 3000), (129, 130), (1, 20_001)]
    case = make(lengths, device, heads, (128, 128), latent_dim=512, page_size=64, layout="segmented")
    case.verify(*case.run(case.plan()))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_memory_does_not_grow_with_the_prefix(device, heads):
    def extra_bytes(prefix):
        case = make([(256, prefix)], device, heads, (128, 128), latent_dim=512, page_size=64)
        plan = case.plan()
        case.run(plan)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        case.run(plan)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    short, long = extra_bytes(64 << 10), extra_bytes(320 << 10)
    assert long == short < min(640 << 20, mla.extend_bytes(mla.CacheSpec(), heads, 256, device))


@pytest.mark.gpu
def test_a_full_step_of_scattered_sharers_stays_within_extend_bytes(device):
    pairs = [([0, 2], 70_000)]
    case = share(make([(4000, 70_000), (1, 0), (4191, 70_000)], device, 16, (128, 128), latent_dim=512), pairs)
    plan, out = case.plan(shared_prefixes=pairs), case.q.new_empty(8192, 16, 128)
    case.run(plan, out=out)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    case.run(plan, out=out)
    used = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert 0.8 < used / mla.extend_bytes(case.spec, 16, 8192, device) <= 1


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
        ({"shared_prefixes": 16}, TypeError, "shared_prefixes must be a list of pairs"),
        ({"shared_prefixes": [[0]]}, TypeError, r"shared_prefixes\[0\] must be a pair"),
        ({"shared_prefixes": [(0, 16)]}, TypeError, r"shared_prefixes\[0\]\[0\] must be a list"),
        ({"shared_prefixes": [([0, 1], 16)]}, ValueError, r"a request of shared_prefixes\[0\] is 1"),
        ({"shared_prefixes": [([0], 16), ([0], 8)]}, ValueError, "names request 0 twice"),
        ({"shared_prefixes": [([0], 21)]}, ValueError, "within each request's prefix, is 21"),
        ({"heads": 3}, ValueError, r"q has shape \[4, 2, 128\]; it must be \[tokens, 3, width\]"),
        ({"spec": mla.CacheSpec()}, ValueError, "plan is for CacheSpec"),
        ({"prefix_lens": [40]}, ValueError, "page_table holds 2147483647"),
    ],
)
def test_bad_plans(device, monkeypatch, change, error, message):
    monkeypatch.setenv("MLA_CHECK", "1")
    case = make([(4, 20)], device)
    out = case.q.new_zeros(4, 2, 64)
    with pytest.raises(error, match=message):
        case.run(case.plan(**change), out=out)
    assert not out.any()
