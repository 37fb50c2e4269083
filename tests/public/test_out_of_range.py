"""What only the device can see to be out of range comes out NaN, leaves the rest right, and touches no other memory.

Outputs start as ones, so a row that is not written shows. Tensors lie inside larger ones, so a stray write shows.
"""

import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase, SparseCase
from mla_core.testing.expanded import SCALE, ExtendCase, PrefillCase
from mla_core.testing.measures import same_bits
from mla_core.testing.pools import all_bytes, junk_cache, same_bytes
from tests.conftest import is_hopper

BF16 = torch.bfloat16
# The interpreter is slow, and only Hopper's kernels care about the widths.
WIDTHS = (512, 64) if torch.cuda.is_available() else (32, 16)
PLAIN, PACKED = mla.CacheSpec(64, *WIDTHS), mla.CacheSpec(dtype=FP8, format="fp8_ds_mla")
SPECS = {"plain": PLAIN, "gathered fp8": mla.CacheSpec(7, *WIDTHS, FP8), "packed": PACKED}
every_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@pytest.fixture(params=["auto", "torch"] + ["portable"] * is_hopper(), autouse=True)
def family(request, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", request.param)


def ones(*shape, device):
    """Room for a result, and a check that nothing was written around it."""
    room = torch.ones(shape[0] + 400, *shape[1:], dtype=BF16, device=device)
    return room[200:-200], lambda: bool((room[:200] == 1).all() and (room[-200:] == 1).all())


def decode(case, step=None):
    out, is_intact = ones(len(case.q), case.heads, case.spec.latent_dim, device=case.device)
    result = case.decode(step, out=out)
    assert is_intact()
    return result


def assert_nan_only_in(rows, got, want):
    for ours, right in zip(got, want, strict=True):
        is_invalid = torch.zeros(len(ours), dtype=torch.bool, device=ours.device)
        is_invalid[rows] = True
        assert ours[is_invalid].isnan().all()
        torch.testing.assert_close(ours[~is_invalid].float(), right[~is_invalid].float(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("invariant", [False, True], ids=["default", "invariant"])
@pytest.mark.parametrize("length", [-1, 5 * 64 + 1, 2**32 + 5])
def test_a_length(length, invariant, device):
    case = DecodeCase(PLAIN, 4, [70, 200, 9], 2, device, batch_invariant=invariant)
    case.kv_lens = case.kv_lens.long()
    case.kv_lens[1] = length
    case.verify(*decode(case), invalid=[1])


def test_a_length_past_a_shards_table(device):
    case = DecodeCase(PLAIN, 4, [70, 200], 1, device, shard=mla.Shard(1, 2))
    case.kv_lens[1] = 2 * 3 * 64 + 2
    case.verify(*decode(case), invalid=[1])


@every_spec
@pytest.mark.parametrize(("entry", "page"), [(0, -1), (1, None), (-1, 2**32 + 1)], ids=["first", "second", "last"])
def test_a_page(entry, page, spec, device):
    """The table is read when `decode` runs, so it goes wrong only after `build`."""
    case = DecodeCase(spec, 4, [5, 150, 9], 1, device, query_dtype=BF16)
    case.page_table = case.page_table.long()
    step = case.build()
    case.page_table[1, entry % -(-150 // spec.page_size)] = page or len(case.cache.storage)
    case.verify(*decode(case, step), invalid=[1])


@pytest.mark.parametrize(
    "options", [{}, {"tree": True}, {"batch_invariant": True}], ids=["causal", "tree", "invariant"]
)
def test_more_tokens_than_max_query_len(options, device):
    case = DecodeCase(PLAIN, 16, [70, 300, 9], [1, 6, 1], device, **options)
    case.verify(*decode(case, case.build(max_query_len=1)), invalid=[1])


@pytest.mark.gpu
def test_a_graph_that_was_captured_for_shorter_queries(device, request):
    if request.node.callspec.params["family"] == "torch":
        pytest.skip("the references cannot be captured")
    case = DecodeCase(PLAIN, 16, [70, 3000, 9], [1, 3, 1], device)
    step, out, graph = case.build(max_query_len=1), torch.ones_like(case.empty_output()), torch.cuda.CUDAGraph()
    case.decode(step)
    with torch.cuda.graph(graph):
        result = case.decode(step, out=out)
    case.build()
    graph.replay()
    case.verify(*result, invalid=[1])


@pytest.mark.parametrize("invariant", [False, True], ids=["default", "invariant"])
@pytest.mark.parametrize(
    ("starts", "first"),
    [([0, 2, 0, 6], 2), ([0, 2, 10**9, 6], 2), ([0, 2, 4, 7], 4), ([-3, 2, 4, 6], 0), ([100, 2, 4, 6], 0)],
    ids=str,
)
def test_query_starts(starts, first, invariant, device):
    case = DecodeCase(PLAIN, 4, [70, 200, 9], 2, device, batch_invariant=invariant)
    want = case.expected()
    case.query_starts.copy_(torch.tensor(starts))
    assert_nan_only_in(slice(first, None), decode(case), want)


def test_padding_is_cleared_where_the_offsets_pass_the_querys_end(device):
    case = DecodeCase(PLAIN, 4, [70], 12, device)
    case.query_starts[0] = 5
    out, lse = case.decode(q=case.q[:7], out=torch.ones_like(case.empty_output()[:7]))
    want, want_lse = case.expected()
    assert_nan_only_in([], (out, lse), (want[:7], want_lse[:7]))


def test_a_tree_mask_that_is_too_short(device):
    case = DecodeCase(PLAIN, 4, [70, 200], 3, device, tree=True)
    case.verify(*decode(case, case.build(tree_mask=case.tree_mask[:4])), invalid=[1])


@pytest.mark.parametrize("length", [-1, 71])
def test_the_length_of_a_list(length, device):
    case = SparseCase(PLAIN, 4, 3, 70, device, context=100, ragged=True)
    case.lengths[1] = length
    case.verify(*case.attend(out=torch.ones_like(case.empty_output())), invalid=[1])


@pytest.mark.parametrize(
    ("name", "starts", "rows"),
    [
        ("key_starts", [3, 12, 10**9, 86], slice(5, 145)),
        ("key_starts", [-200, 12, 82, 86], slice(5)),
        ("key_starts", [3, 12, 82, 80], slice(135, 145)),
        ("query_starts", [0, 5, 135, 300], slice(135, None)),
        ("query_starts", [0, 5, 2, 145], slice(5, None)),
        ("query_starts", [-150, 5, 135, 145], slice(None)),
        ("query_starts", [900, 5, 135, 145], slice(None)),
    ],
    ids=str,
)
def test_the_offsets_of_a_prefill(name, starts, rows, device):
    case = PrefillCase.make([(5, 9), (130, 70), (10, 4)], device, heads=1)
    want = case.run()
    getattr(case, name).copy_(torch.tensor(starts))
    out, is_intact = ones(*want[0].shape, device=device)
    assert_nan_only_in(rows, mla.prefill(*case, scale=SCALE, out=out, return_lse=True), want)
    assert is_intact()


def test_rows_before_a_prefills_first_request_are_zero(device):
    case = PrefillCase.make([(5, 9), (3, 4)], device, heads=1)
    case.query_starts[0] = 2
    case.verify()


@pytest.mark.parametrize("page", [-1, 4, 2**31 - 1])
def test_a_page_of_a_prefix(page, device):
    case = ExtendCase(PLAIN, [(3, 20), (4, 100)], device, heads=1)
    want = case.run(case.plan(chunk_tokens=64))
    case.table[1, 0] = page
    assert_nan_only_in(slice(3, None), case.run(case.plan(chunk_tokens=64)), want)


def small_cache(spec, device):
    """The first pages of a larger allocation, and slots of which the second and third are past them."""
    whole = junk_cache(spec, 4 * spec.page_size, device)
    cache = mla.KVCache(spec, whole.storage[:2], 0.75)
    return cache, torch.tensor([1, 2 * spec.page_size, 2**40, 0], device=device)


@every_spec
def test_a_slot(spec, device, seed):
    (cache, slots), (want, _) = small_cache(spec, device), small_cache(spec, device)
    keys = torch.randn(4, spec.width, device=device).split([spec.latent_dim, spec.rope_dim], 1)
    cache.write(slots, *keys)
    want.write(slots[::3].contiguous(), *(part[::3] for part in keys))
    assert same_bytes(cache, want)
    assert_nan_only_in([1, 2], cache.read(slots), want.read(slots.clamp(max=1)))

    before = all_bytes(cache.storage).clone()
    cache.copy(slots[:1], slots[1:2])
    assert torch.equal(all_bytes(cache.storage), before)
    cache.copy(slots[1:2], slots[:1])
    assert all(part.isnan().all() for part in cache.read(slots[:1]))


@pytest.mark.parametrize("in_place", [False, True], ids=["update_cache", "update_cache_"])
def test_a_slot_or_a_position_of_an_update(in_place, device, seed):
    (cache, slots), (want, _) = small_cache(PLAIN, device), small_cache(PLAIN, device)
    rotary = mla.Rotary(torch.randn(30, PLAIN.rope_dim, device=device)[10:20])
    latent, k_rope, q_latent, q_rope = (torch.randn(4, *h, n, device=device) for h in ((), (2,)) for n in WIDTHS)

    def update(cache, slots, *positions):
        options = {"rotary": rotary, "positions": torch.tensor(positions, device=device)}
        if in_place:
            mla.update_cache_(cache, slots, latent, k_rope.clone(), rotated := q_rope.clone(), **options)
            return rotated
        return mla.update_cache(cache, slots, latent, k_rope, q_latent, q_rope, **options)[..., PLAIN.latent_dim :]

    right = update(want, slots.where(slots < 2, -1), 0, 1, 2, 9)
    assert_nan_only_in([1, 2], [update(cache, slots, 0, 1, 2, 9)], [right])
    assert same_bytes(cache, want)
    assert_nan_only_in([0, 2], [update(cache, slots.where(slots < 2, -1), 10, 1, -1, 9)], [right])
    assert cache.read(slots[:1])[1].isnan().all()


def test_a_slot_of_an_update_that_rotates_nothing(device, seed):
    cache, slots = small_cache(PLAIN, device)
    latent, k_rope, _, q_rope = (torch.randn(4, *h, n, device=device) for h in ((), (2,)) for n in WIDTHS)
    mla.update_cache_(cache, slots, latent, k_rope, updated := q_rope.clone())
    assert_nan_only_in([1, 2], [updated], [q_rope])


def test_a_length_past_a_slot_table_whose_last_page_is_not_full(device):
    slot_table, lengths = torch.arange(20, device=device)[None], torch.tensor([20, 30], device=device)
    table = mla.page_table_from_slots(slot_table, 0 * lengths, lengths, page_size=16)
    assert table.tolist() == [[0, 1], [-1, -1]]


def test_a_row_or_a_slot_of_a_slot_table(device):
    slot_table = torch.tensor([[9, 9], [8, 9], [-1, 0], [2**33, 0], [9, 9]], device=device)[1:4]
    rows = torch.tensor([0, 1, 2, 3, -1], device=device)
    table = mla.page_table_from_slots(slot_table, rows, torch.full_like(rows, 2), page_size=2)
    assert table.flatten().tolist() == [4, -1, -1, -1, -1]


@pytest.mark.parametrize("parts", [1, 2, 3])
@pytest.mark.parametrize("field", ["lse", "out"])
def test_merge_keeps_a_nan(field, parts, device):
    """Also that of a part whose share is too small for float32."""
    outs, lses = torch.ones(parts, 3, 2, 16, device=device), torch.zeros(parts, 3, 2, device=device)
    lses[0, 1] = -200 if field == "out" else torch.nan
    outs[0, 1] = torch.nan if field == "out" else 1
    out, lse = mla.merge(outs, lses)
    assert out[1].isnan().all()
    assert lse[1].isnan().all() == (field == "lse")
    assert same_bits(out[0], out[2]) and out[0].isfinite().all()
