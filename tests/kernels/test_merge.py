import pytest
import torch

import mla_core as mla
from mla_core.reference import merge as reference

BF16 = torch.bfloat16

pytestmark = pytest.mark.usefixtures("seed")


def parts(count, device, tokens=5, heads=3, width=128, dtype=BF16):
    """Every other part is head-major inside a wider buffer, with a transposed LSE."""
    outs = [torch.randn(tokens, heads, width, device=device).to(dtype) for _ in range(count)]
    lses = [torch.randn(tokens, heads, device=device) * 3 for _ in range(count)]
    for index in range(1, count, 2):
        outs[index] = torch.randn(heads, tokens, width + 16, device=device).to(dtype).transpose(0, 1)[..., :width]
        lses[index] = lses[index].T.contiguous().T
    return outs, lses


def assert_matches(got, want):
    """Within one rounding of the float32 result."""
    (out, lse), (want_out, want_lse) = got, want
    torch.testing.assert_close(out.float(), want_out, rtol=torch.finfo(out.dtype).eps / 2, atol=1e-5)
    torch.testing.assert_close(lse, want_lse)


@pytest.mark.parametrize(
    ("count", "heads", "width", "dtype"),
    [
        (1, 3, 128, BF16),
        (2, 16, 512, BF16),
        (2, 6, 192, torch.float16),
        (3, 1, 1, torch.float32),
        (4, 2, 2500, BF16),
        (8, 12, 128, BF16),
    ],
)
def test_matches_its_reference(count, heads, width, dtype, device):
    outs, lses = parts(count, device, 333 if device.type == "cuda" else 3, heads, width, dtype)
    out, lse = mla.merge(outs, lses)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert_matches((out, lse), reference.merge(outs, lses))


def test_merged_parts_equal_one_peaked_softmax(kernel_and_reference, device):
    scores, values = torch.randn(5, 3, 60, device=device) * 8 + 1000, torch.randn(60, 128, device=device)
    cuts = list(zip(scores.split([1, 19, 40], 2), values.split([1, 19, 40]), strict=True))
    out, lse = mla.merge([s.softmax(2) @ v for s, v in cuts], [s.logsumexp(2) for s, _ in cuts])
    torch.testing.assert_close(out, scores.softmax(2) @ values, rtol=0, atol=1e-3)
    torch.testing.assert_close(lse, scores.logsumexp(2))


def test_lse_is_a_natural_log(kernel_and_reference, device):
    outs, sums = torch.tensor([[0.0, 10], [2, 8]], device=device)
    out, lse = mla.merge(outs.view(2, 1, 1, 1), sums.log().view(2, 1, 1))
    assert (out.item(), lse.exp().item()) == pytest.approx((8, 10))


@pytest.mark.parametrize("mark", [-torch.inf, torch.inf])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_empty_parts_drop_out(count, mark, kernel_and_reference, device):
    """Token i has only part i, and the last token has none."""
    outs, lses = parts(count, device, tokens=count + 1)
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        empty = torch.arange(count + 1, device=device) != index
        out[empty], lse[empty] = torch.nan, mark

    out, lse = mla.merge(outs, lses, out=torch.full_like(outs[0], torch.nan))

    for index in range(count):
        assert torch.equal(out[index], outs[index][index]) and torch.equal(lse[index], lses[index][index])
    assert not out[-1].any() and lse[-1].isneginf().all()


@pytest.mark.parametrize(("count", "aliased"), [(1, 0), (2, 0), (2, 1), (4, 0), (4, 1), (4, 3)])
def test_out_may_be_a_part(count, aliased, kernel_and_reference, device):
    outs, lses = parts(count, device, tokens=2000 if device.type == "cuda" else 7)
    want = reference.merge(outs, lses)
    got = mla.merge(outs, lses, out=outs[aliased])
    assert got[0] is outs[aliased]
    assert_matches(got, want)


def test_parts_and_out_may_differ_in_dtype(kernel_and_reference, device):
    (first, second), lses = parts(2, device)
    outs, out = (first.float(), second), torch.empty_like(first, dtype=torch.float16)
    assert_matches(mla.merge(outs, lses, out=out), reference.merge(outs, lses))


def test_offsets_past_32_bits(device):
    outs, lses = parts(2, device, tokens=3)
    want = reference.merge(outs, lses)
    memory = torch.empty(2**31 + 4096, dtype=BF16, device=device)
    far = memory.as_strided((3, 3, 128), (2**30, 128, 1)), memory.as_strided((3, 3, 128), (128, 2**30, 1), 2048)
    assert_matches(mla.merge([view.copy_(out) for view, out in zip(far, outs, strict=True)], lses, out=far[0]), want)


def test_no_tokens(kernel_and_reference, device):
    out, lse = mla.merge(*parts(3, device, tokens=0))
    assert (out.shape, lse.shape) == ((0, 3, 128), (0, 3))


@pytest.mark.gpu
def test_a_graph_follows_its_inputs(device):
    (outs, lses), graph = parts(3, device), torch.cuda.CUDAGraph()
    mla.merge(outs, lses)
    with torch.cuda.graph(graph):
        replayed = mla.merge(outs, lses)
    for tensor in (*outs, *lses):
        tensor.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, mla.merge(outs, lses)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, b, x, y: mla.merge([], []), ValueError, "outs has 0 parts"),
        (lambda a, b, x, y: mla.merge([a, b], [x]), ValueError, "outs has 2 parts and lses 1"),
        (lambda a, b, x, y: mla.merge(iter([a]), [x]), TypeError, "outs must be a sequence"),
        (lambda a, b, x, y: mla.merge(a, x), ValueError, r"outs\[0\] has shape \[3, 128\]"),
        (lambda a, b, x, y: mla.merge([a, b[1:]], [x, y]), ValueError, r"outs\[1\] has shape \[4, 3, 128\]"),
        (lambda a, b, x, y: mla.merge([a, b.to("meta")], [x, y]), ValueError, r"outs\[1\] is on meta"),
        (lambda a, b, x, y: mla.merge([a, b], [x, y.T]), ValueError, r"lses\[1\] has shape \[3, 5\]; .*\[5, 3\]"),
        (lambda a, b, x, y: mla.merge([a, b], [x, None]), TypeError, r"lses\[1\] must be a [tT]ensor"),
        (lambda a, b, x, y: mla.merge([a, b], [x.half(), y]), TypeError, r"lses\[0\] has dtype torch.float16"),
        (lambda a, b, x, y: mla.merge([a, b], [x, y], out=a[:, :2]), ValueError, r"out has shape \[5, 2, 128\]"),
        (lambda a, b, x, y: mla.merge([a], [x], out=a[:1].expand_as(a)), ValueError, "out .* share memory"),
    ],
)
def test_bad_argument_is_named(call, error, message, device):
    outs, lses = parts(2, device)
    with pytest.raises(error, match=message):
        call(*outs, *lses)
