import random
import warnings
from itertools import accumulate

import pytest
import torch
import triton
import triton.language as tl

import mla_core as mla
from mla_core.kernels.prefill import schedule
from mla_core.reference import prefill as reference
from mla_core.testing.expanded import BOUNDS, SCALE, PrefillCase
from mla_core.testing.offline import GPUS
from mla_core.tuning import prefill as tuning

pytestmark = pytest.mark.usefixtures("kernels")

# Each head's own key width, the shared rope width and the value width.
GEOMETRIES = {"deepseek": (128, 64, 128), "glm": (192, 64, 256), "minicpm3": (64, 32, 64), "mistral": (64, 64, 128)}
UNUSUAL = {"no-rope": (256, 0, 256), "narrow": (16, 16, 16), "odd": (48, 16, 80), "widest": (256, 128, 256)}
# (queries, keys): around a tile's edges, with no keys, with no queries, and with fewer keys than queries.
RAGGED = [(1, 1), (129, 129), (3, 0), (0, 5), (5, 300), (140, 7), (128, 256)]


make = PrefillCase.make


def test_reference_equals_torch_attention(device):
    case = make([(9, 20)], device, pair=False)
    q, k, v = (x.float().transpose(0, 1) for x in (case.q[:9], case.k[3:23], case.v[3:23]))
    seen = torch.arange(20, device=device) <= 11 + torch.arange(9, device=device)[:, None]
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=SCALE)
    torch.testing.assert_close(reference.prefill(*case, scale=SCALE)[0][:9], want.transpose(0, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:prefill runs the slower")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("widths", (GEOMETRIES | UNUSUAL).values(), ids=GEOMETRIES | UNUSUAL)
def test_ragged_batch(device, widths, causal):
    make(RAGGED, device, heads=3 if device.type == "cuda" else 1, widths=widths).verify(causal)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_whole_keys(device, dtype):
    make(RAGGED, device, dtype=dtype, pair=False).verify()


@pytest.mark.parametrize("causal", [True, False])
def test_split_keys(device, causal, monkeypatch):
    """Some splits have no key, and one has all of the diagonal."""
    monkeypatch.setattr(tuning, "splits", lambda *_: 3)
    case = make([(129, 400), (3, 0), (5, 130), (140, 7)], device, heads=2, widths=(64, 32, 64))
    case.verify(causal, split_keys=True)


def test_only_few_queries_over_many_keys_are_split():
    def splits(heads, queries, keys, requests=1):
        return tuning.splits(GPUS["sm90"], heads, [queries] * requests, [keys] * requests, True)

    assert (splits(16, 8, 32768), splits(16, 512, 32768)) == (8, 2)
    assert splits(1, 8192, 8192) > 1
    assert splits(16, 8192, 8192) == splits(16, 512, 512) == splits(16, 8, 32768, 64) == splits(16, 8, 8, 0) == 1


def test_float32_output_and_int64_starts(device):
    case = make([(70, 200)], device)
    case = case._replace(query_starts=case.query_starts.long(), key_starts=case.key_starts.long())
    case.verify(out_dtype=torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("widths", GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.parametrize("seed", range(4))
def test_many_tiles_for_each_processor(device, widths, seed):
    rng = random.Random(seed)
    lengths = [
        (n := rng.choice([1, 64, 128, 300, 2000]) + rng.randrange(3), n + rng.choice([0, 1, 5000])) for _ in range(20)
    ]
    case = make(lengths + RAGGED, device, heads=rng.choice([6, 12, 20]), widths=widths)
    case.verify(causal=seed % 2 == 0)
    first = case.run()[0]
    assert all(torch.equal(case.run()[0], first) for _ in range(10))


def test_a_request_does_not_depend_on_its_neighbours(device):
    case = make([(20, 40), (150, 170), (20, 40)], device)
    out, lse = case.run()
    for poisoned in (*case.k, case.v):
        poisoned[:43] = poisoned[213:] = torch.nan
    case.q[:20] = case.q[170:] = torch.nan
    among_nan = case.run()
    starts = case.query_starts[1:3] - 20, case.key_starts[1:3]
    alone = PrefillCase(case.q[20:170], case.k, case.v, *starts).run()
    for want, poisoned, single in zip((out, lse), among_nan, alone, strict=True):
        assert torch.equal(poisoned[20:170], want[20:170])
        assert torch.equal(single, want[20:170])


def test_peaked_scores(device):
    case = make([(130, 400)], device)
    case.q.mul_(16)
    out, lse = case.run()
    want, want_lse = reference.prefill(*case, scale=SCALE)
    assert (out - want).norm() <= BOUNDS[torch.bfloat16] * want.norm()
    torch.testing.assert_close(lse, want_lse, atol=1e-3, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:prefill runs the slower")
def test_unaligned_and_expanded_views(device):
    case = make([(40, 50)], device, pair=False)
    q = case.q.new_empty(42, 2, 195)[..., 3:].copy_(case.q)
    case._replace(q=q).verify()
    case._replace(k=case.k[:, :1].expand_as(case.k)).verify()


@pytest.mark.hopper
def test_only_unusual_shapes_leave_the_hopper_kernel(device, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "auto")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "prefill runs the slower")
        for widths in GEOMETRIES.values():
            make([(4, 4)], device, widths=widths).run()
    with pytest.warns(UserWarning, match="prefill runs the slower portable kernel"):
        make([(4, 4)], device, widths=UNUSUAL["odd"]).run()


def test_nothing_to_do(device):
    case = make([(4, 0)], device, pair=False)
    zeros = torch.zeros_like(case.key_starts)
    case._replace(k=case.k[:0], v=case.v[:0], key_starts=zeros).verify()
    case._replace(query_starts=zeros[:1], key_starts=zeros[:1]).verify()
    assert case._replace(q=case.q[:0], query_starts=zeros).run()[0].shape == (0, 2, 128)


def test_only_the_rows_of_out_are_written(device):
    case = make([(5, 9), (130, 130)], device)
    buffer = case.q.new_full((139, 2, 160), 7)
    out = mla.prefill(*case, scale=SCALE, out=buffer[1:-1, :, 16:-16])
    assert torch.equal(out, case.run()[0])
    out.fill_(7)
    assert (buffer == 7).all()


def test_offsets_past_32_bits(device):
    """Rows 2^30 elements apart. Memory that is never touched costs a CPU nothing."""
    case = make([(1, 1)], device, heads=1, pair=False)
    case = PrefillCase(*(x[:3].nan_to_num().normal_() for x in case[:3]), *[case.query_starts * 3] * 2)
    storage = case.q.new_empty((1 << 31) + 1024)
    shapes = [x.shape for x in (*case[:3], case.v)]
    q, k, v, out = (storage.as_strided(shape, (1 << 30, 256, 1), 256 * i) for i, shape in enumerate(shapes))
    far = case._replace(q=q.copy_(case.q), k=k.copy_(case.k), v=v.copy_(case.v))
    assert torch.equal(mla.prefill(*far, scale=SCALE, out=out), case.run()[0])


@pytest.mark.gpu
def test_graph_follows_new_lengths(device):
    case = make([(300, 300), (200, 900)], device)
    case.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = case.run()
    for cut in (1, 450):
        case.query_starts[1] = cut
        graph.replay()
        assert torch.equal(out, case.run()[0])


@pytest.mark.gpu
def test_no_batch_compiles_again(device, monkeypatch):
    make([(7, 7)], device).run()
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
    for requests in (1, 2, 16, 17):
        for length in (1, 14, 128, 1000):
            make([(length, length)] * requests, device).run(causal=requests % 2 == 0)
    assert not compiled


@triton.jit
def count_rows(counts, records, runs, heads, cached_keys, ROWS: tl.constexpr):
    tile = schedule.find_tile(schedule.PrefillBatch(records, runs, heads, 1, 1, cached_keys), tl.program_id(0), ROWS)
    row = tile.first_row + tl.arange(0, ROWS)
    tl.atomic_add(counts + (tile.query_start + row) * heads + tile.head, 1, row >= 0)


@pytest.mark.parametrize("seed", range(4))
def test_tickets_cover_each_row_once(device, seed):
    rng = random.Random(seed)
    starts = torch.tensor([0, *accumulate(rng.randrange(12) for _ in range(6))], device=device)
    tokens, heads = int(starts[-1]) + seed * 3, 5
    counts = torch.zeros(tokens, heads, dtype=torch.int32, device=device)
    records = counts.new_empty(schedule.schedule_size(6))
    schedule.plan_tiles[(1,)](starts, starts, 6, tokens, tokens, heads, records, 4)
    tickets = int(records[0])
    assert tickets <= schedule.most_tickets(6, tokens, heads, 4)
    count_rows[(tickets,)](counts, records, 6 + 2, heads, 20, 4)
    assert (counts == 1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"q": c.q[0]}, ValueError, r"q has shape \[2, 192\]"),
        (lambda c: {"q": c.q[..., :100]}, ValueError, "width of q is 100; it must be a multiple of 16"),
        (lambda c: {"v": c.v.half()}, TypeError, "v has dtype torch.float16"),
        (lambda c: {"v": c.v.repeat(1, 1, 4)}, ValueError, "width of v is 512"),
        (lambda c: {"k": c.k[0]}, ValueError, r"k has shape \[10, 2, 128\]; it must be \[10, 2, 192\]"),
        (lambda c: {"k": (c.k[0], c.k[1][:, None])}, ValueError, r"k\[1\] has shape"),
        (lambda c: {"k": c.k * 2}, ValueError, "k has 4 parts"),
        (lambda c: {"key_starts": c.key_starts[:1]}, ValueError, r"key_starts has shape \[1\]; it must be \[2\]"),
        (lambda c: {"query_starts": [0, 4]}, TypeError, "query_starts must be a tensor"),
        (lambda c: {"scale": -1.0}, ValueError, "scale is -1.0"),
        (lambda c: {"causal": "no"}, TypeError, "causal must be a bool"),
        (lambda c: {"out": c.v}, ValueError, "out has shape"),
        (lambda c: {"key_starts": c.key_starts + 9}, ValueError, "key_starts holds 12"),
        (lambda c: {"query_starts": c.query_starts + 1}, ValueError, r"query_starts\[:1\] holds 1"),
        (lambda c: {"max_query_len": 3}, ValueError, r"query_starts.diff\(\) holds 4"),
    ],
)
def test_bad_arguments(device, monkeypatch, change, error, message):
    monkeypatch.setenv("MLA_CHECK", "1")
    case = make([(4, 4)], device)
    out = case.q.new_zeros(6, 2, 128)
    with pytest.raises(error, match=message):
        mla.prefill(**case._asdict() | {"scale": SCALE, "out": out} | change(case))
    assert not out.any()
