"""`sparse_attention` with sinks, with a second cache, and batch-invariant."""

import itertools

import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import SparseCase
from mla_core.testing.measures import same_bits
from mla_core.testing.numerics import NUMERICS
from mla_core.testing.sparse import TwoCacheCase

pytestmark = pytest.mark.usefixtures("kernels")

BF16 = torch.bfloat16
WIDTHS = (512, 64) if torch.cuda.is_available() else (32, 16)
V4, V41 = ("fp8_ds_mla_v4", "fp8_ds_mla_v4"), ("fp8_ds_mla_v41", "nvfp4_ds_mla_v41")
SPEC = mla.CacheSpec(64, *WIDTHS)


def test_two_caches_and_a_sink_share_one_softmax(device):
    """The lists are long enough to be split, and a sink must still count once."""
    other = mla.CacheSpec(2, *WIDTHS, FP8, "segmented")
    case = TwoCacheCase(SPEC, other, 3, 2, (130, 200), device, ragged=True, numerics="sink first")
    case.verify(*case.attend())


def v4_case(formats, heads, tokens, topks, device, **options):
    specs = (mla.CacheSpec(size, 512, 0, FP8, format=name) for size, name in zip((64, 2), formats, strict=True))
    return TwoCacheCase(*specs, heads, tokens, topks, device, query_dtype=BF16, **options)


@pytest.mark.parametrize("formats", [V4, V41])
def test_deepseek_v4s_caches(formats, device):
    case = v4_case(formats, 4, 1, (40, 50), device, context=60)
    case.verify(*case.attend())


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 24, 128])
@pytest.mark.parametrize("formats", [V4, V41])
def test_deepseek_v4s_caches_however_the_lists_are_split(formats, heads, device):
    """With one token each tile is a piece, and with 300 most pieces have both lists."""
    for tokens, numerics in zip((1, 7, 50, 300), itertools.cycle(NUMERICS)):
        case = v4_case(formats, heads, tokens, (150, 700), device, ragged=True, numerics=numerics)
        case.verify(*case.attend())
    case.lengths[:4], case.extra[2][:4] = torch.tensor([[0, 0, -1, 9], [0, 5, 9, 701]])
    case.sinks[1:3] = torch.tensor([40, -1e4])
    case.verify(*case.attend(), invalid=[2, 3])


def test_a_sink_weighs_the_result_by_the_sigmoid_of_its_distance(device, kernel_and_reference):
    case = SparseCase(SPEC, 4, 3, 70, device, ragged=True)
    case.lengths.copy_(torch.tensor([70, 0, 9]))
    case.indices[:] = case.slots[0][:70]
    plain, plain_lse = case.expected()
    sinks = torch.tensor([-torch.inf, 0.0, 7.5, 200.0], device=device)
    out, lse = case.attend(sinks=sinks)
    weights = torch.sigmoid(plain_lse - sinks).nan_to_num()  # No key and no sink is 0.
    torch.testing.assert_close(out.float(), plain * weights[..., None], rtol=0.02, atol=0.01)
    torch.testing.assert_close(lse, torch.logaddexp(plain_lse, sinks), rtol=1e-3, atol=4e-3)
    assert not out[1].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "rope_dim"), [(8, 0), (24, 64), (128, 0)])
def test_sinks_over_one_bfloat16_cache_however_the_lists_are_split(heads, rope_dim, device):
    for tokens in (1, 50, 300):
        case = SparseCase(mla.CacheSpec(1, rope_dim=rope_dim), heads, tokens, 700, device, ragged=True)
        (plain, plain_lse), sinks = case.expected(), torch.linspace(-5, 15, heads, device=device)
        out, lse = case.attend(sinks=sinks)
        weights = torch.sigmoid(plain_lse - sinks)
        torch.testing.assert_close(out.float(), plain * weights[..., None], rtol=0.02, atol=0.01)
        torch.testing.assert_close(lse, torch.logaddexp(plain_lse, sinks), rtol=1e-3, atol=4e-3)


def test_a_bad_length_in_either_list_is_nan(device):
    case = TwoCacheCase(SPEC, SPEC, 2, 3, (20, 30), device, ragged=True)
    case.lengths[0], case.extra[2][2] = -1, 31
    case.verify(*case.attend(out=case.empty_output().fill_(1)), invalid=[0, 2])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (mla.CacheSpec(64, WIDTHS[0], 0), r"extra\[0\] is \d+ \+ 0 wide"),
        (mla.CacheSpec(64, *WIDTHS, torch.float16), r"extra\[0\] holds torch.float16, and so takes no q of torch.bfl"),
    ],
)
def test_the_second_cache_must_suit_the_query(other, message, device):
    case = SparseCase(SPEC, 2, 1, 8, device)
    with pytest.raises((TypeError, ValueError), match=message):
        case.attend(extra=(mla.KVCache.allocate(other, 1, device), case.indices, None))


@pytest.mark.parametrize("heads", [5, 96])
def test_an_invariant_tokens_bits_do_not_depend_on_its_batch(heads, device):
    case = SparseCase(SPEC, heads, 3, 150, device, ragged=True)
    case.lengths[1], case.indices[1] = 150, case.slots[0][:150]
    out, lse = case.attend(batch_invariant=True)
    case.verify(out, lse)
    padded = torch.nn.functional.pad(case.indices[1:2], (0, 70), value=-1)
    alone = case.attend(q=case.q[1:2], indices=padded, lengths=None, out=None, batch_invariant=True)
    assert same_bits(alone[0], out[1:2]) and same_bits(alone[1], lse[1:2])
