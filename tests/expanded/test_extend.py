import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.expanded import ExtendCase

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
    assert plan._groups[0].splits > 1
    case.verify(*case.run(plan))


def test_rounding_does_not_build_up_over_chunks(device):
    case = make([(4, 40)], device, heads=1)
    case.verify(*case.run(case.plan(chunk_tokens=1)))


def test_no_rope_and_host_tensors_for_lengths(device):
    case = make([(5, 70), (4, 0)], device, rope_dim=0)
    case.verify(*case.run(case.plan(prefix_lens=torch.tensor(case.prefix_lens))))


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
