"""The forms that `decode` takes, and those that it refuses."""

import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase, poisoned
from mla_core.testing.measures import same_bits
from mla_core.testing.offline import GPUS

SPEC = mla.CacheSpec()


@pytest.fixture
def case(device):
    return DecodeCase(SPEC, 16, [19, 200], [1, 3], device)


def test_strided_queries_and_outputs(kernels, case):
    head_major = case.q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    rope = poisoned((4, 16, 192), case.q.dtype, case.device)[..., 128:].copy_(case.q[..., 512:])
    room = poisoned((16, 4, 1024), case.q.dtype, case.device)
    out, lse = case.decode(q=(head_major, rope), out=room[..., :512].transpose(0, 1))
    assert all(map(same_bits, (out, lse), case.decode()))
    assert room[..., 512:].isnan().all()


def test_rows_that_are_not_aligned(case):
    q = poisoned((4, 16, 579), case.q.dtype, case.device)[..., 3:].copy_(case.q)
    case.verify(*case.decode(q=q))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_output_has_the_dtype_of_out(dtype, case):
    out = poisoned((4, 16, 512), dtype, case.device)
    result = case.decode(out=out)
    assert result[0] is out
    case.verify(*result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_defaults(dtype, device):
    case = DecodeCase(mla.CacheSpec(dtype=dtype), 16, [19, 200], 1, device)
    out = mla.decode(case.q, case.cache, case.build(), scale=case.scale, q_scale=case.q_scale)
    assert out.dtype == torch.bfloat16
    assert same_bits(out, case.decode()[0])


def test_int64_inputs(case):
    step = case.builder.build(case.page_table.long(), case.kv_lens.long(), case.query_starts.long(), 3)
    case.verify(*case.decode(step))


def test_no_tokens(case):
    out, lse = case.decode(q=case.q[:0], out=None)
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))


def test_a_query_too_short_for_its_offsets_writes_nothing_past_its_end(case):
    room = poisoned((4, 16, 512), case.q.dtype, case.device)
    case.decode(q=case.q[:2], out=room[:2])
    assert room[2:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=str)
def test_float32_on_a_cpu(dtype, kernel_and_reference):
    spec, cpu = mla.CacheSpec(5, dtype=dtype), torch.device("cpu")
    case = DecodeCase(spec, 6, [19, 0, 300], [2, 1, 3], cpu, query_dtype=torch.float32, padding_tokens=1)
    case.verify(*case.decode())


def test_the_reference_is_torchs_attention():
    spec, cpu = mla.CacheSpec(4, dtype=torch.float32), torch.device("cpu")
    case = DecodeCase(spec, 3, [13], 5, cpu)
    keys = case.cache.storage[case.page_table[0, :4]].flatten(0, 1)[:13]
    sees = torch.ones(5, 13, dtype=torch.bool).tril(8)
    attend = torch.nn.functional.scaled_dot_product_attention
    want = attend(case.q.transpose(0, 1), keys, keys[:, :512], sees, scale=case.scale).transpose(0, 1)
    torch.testing.assert_close(case.expected()[0], want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"q": c.q[:, :8]}, ValueError, r"q has shape \[4, 8, 576\]; it must be \[tokens, 16, 576\]"),
        (lambda c: {"q": c.q.half()}, TypeError, "q has dtype torch.float16"),
        (lambda c: {"q": c.q.mT.contiguous().mT}, ValueError, "q has strides"),
        (lambda c: {"q": c.q.to("meta")}, ValueError, "q is on meta"),
        (lambda c: {"q": None}, TypeError, "q must be a tensor"),
        (lambda c: {"q": (c.q[..., :512], c.q[:3, :, 512:])}, ValueError, r"q\[1\] has shape"),
        (lambda c: {"q": c.q.repeat(2, 1, 1)}, ValueError, "8 tokens; the builder's max_tokens is 4"),
        (lambda c: {"scale": 0.0}, ValueError, "scale is 0.0"),
        (lambda c: {"scale": float("nan")}, ValueError, "scale is nan"),
        (lambda c: {"q_scale": 0.5}, ValueError, "q_scale is given"),
        (lambda c: {"out": c.q[..., :256]}, ValueError, "out has shape"),
        (lambda c: {"out": c.q[:1, :, :512].expand(4, -1, -1)}, ValueError, "out has strides"),
        (lambda c: {"workspace": c.workspace[:1000]}, ValueError, "workspace has 1000 bytes"),
        (lambda c: {"workspace": c.workspace[1:]}, ValueError, "aligned to 16 bytes"),
        (lambda c: {"cache": c.cache.storage}, TypeError, "cache must be a KVCache"),
        (
            lambda c: {"cache": mla.KVCache(mla.CacheSpec(layout="segmented"), c.cache.storage)},
            ValueError,
            "step was built for",
        ),
    ],
)
def test_refusals_write_nothing(change, error, message, case):
    out = poisoned((4, 16, 512), case.q.dtype, case.device)
    with pytest.raises(error, match=message):
        case.decode(**{"out": out} | change(case))
    assert out.isnan().all()


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda c: c.builder.build(c.page_table, c.kv_lens - 1, c.query_starts, 3),
        lambda c: c.build(causal=False),
        lambda c: c.build(max_query_len=4),
        lambda c: c.build(shard=mla.Shard(0, 2)),
        lambda c: c.builder.build(c.page_table[:1], c.kv_lens[:1], c.query_starts[:2], 3),
        lambda c: c.builder.build(c.page_table[:, :1], c.kv_lens, c.query_starts, 3),
    ],
    ids=["tensors", "causal", "longer", "shard", "fewer requests", "fewer pages"],
)
def test_a_step_that_is_out_of_date_is_refused(rebuild, case):
    step = case.build()
    rebuild(case)
    with pytest.raises(ValueError, match="step is out of date"):
        case.decode(step)


def test_page_ids_are_checked_on_request(case, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    case.verify(*case.decode())  # The junk past each request's last page is legal.
    case.page_table[1, 3] = 99
    with pytest.raises(ValueError, match="page_table holds 99"):
        case.decode()


@pytest.mark.parametrize("name", ["kv_lens", "query_starts"])
def test_a_change_after_build_is_named_on_request(name, case, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    step = case.build()
    getattr(case, name)[-1] -= 1
    with pytest.raises(ValueError, match=f"{name} has changed since build"):
        case.decode(step)
    case.verify(*case.decode())


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_the_workspace_is_small_and_known_beforehand(gpu, monkeypatch):
    monkeypatch.setattr("mla_core.runtime.devices.describe", lambda _: gpu)
    size = mla.workspace_bytes(SPEC, heads=128, max_requests=256, max_tokens=1024, device="cpu")
    assert size < 128 << 20
    assert mla.workspace_bytes(SPEC, heads=128, max_requests=16384, max_tokens=16384, device="cpu") == size
