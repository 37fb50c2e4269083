"""Decode against its reference over grids of shapes: in full on a GPU, and a quick subset in the interpreter."""

import itertools
import random

import pytest
import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase
from mla_core.testing.measures import same_bits
from mla_core.testing.plans import read_pieces

pytestmark = pytest.mark.usefixtures("kernels")

ON_GPU = torch.cuda.is_available()
BF16, FP16 = torch.bfloat16, torch.float16
DTYPES = {"bf16": (BF16, BF16), "fp8-cache": (FP8, BF16), "fp8": (FP8, FP8)}
PAGES = list(itertools.product((16, 64), ("plain", "segmented", "shuffled")))


def paged_case(page_size, layout, dtypes, query_len, device):
    cache_dtype, query_dtype = DTYPES[dtypes]
    spec = mla.CacheSpec(page_size, dtype=cache_dtype, layout=layout)
    return DecodeCase(spec, 16, [19, 67, 129], query_len, device, query_dtype=query_dtype)


@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize(("page_size", "layout"), PAGES)
def test_layouts_pages_and_dtypes(page_size, layout, dtypes, device):
    for query_len in (1, 4) if ON_GPU else (1 if page_size == 16 else 4,):
        case = paged_case(page_size, layout, dtypes, query_len, device)
        case.verify(*case.decode())


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize(("page_size", "layout"), PAGES)
def test_replay_equals_eager_after_lengths_and_tables_change(page_size, layout, dtypes, device):
    for query_len in (1, 4):
        case = paged_case(page_size, layout, dtypes, query_len, device)
        case.decode()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = case.decode()
        case.kv_lens.copy_(case.kv_lens.roll(1) - 3)
        case.page_table.copy_(case.page_table.roll(1, 0))
        graph.replay()
        assert all(map(same_bits, replayed, case.decode()))
        case.verify(*replayed)


@pytest.mark.parametrize("length", [1024, 8192, 32768] if ON_GPU else [130])
@pytest.mark.parametrize(("heads", "query_len"), [(16, 4), (32, 2), (64, 1), (32, 4), (128, 1), (64, 2), (48, 4)])
def test_fp8_shapes(heads, query_len, length, device):
    case = DecodeCase(mla.CacheSpec(dtype=FP8), heads, [length] * (64 if ON_GPU else 2), query_len, device)
    case.verify(*case.decode())


@pytest.mark.parametrize(
    "lengths",
    [range(start, 201, 4) for start in range(4, 8)] if ON_GPU else [pytest.param((4, 65, 67), marks=pytest.mark.slow)],
)
def test_a_cut_inside_the_last_query_tokens(lengths, device, workers):
    workers(132 if ON_GPU else 64)  # Enough for every tile to be a piece of its own.
    for length in lengths:
        case = DecodeCase(mla.CacheSpec(dtype=FP8), 128, [length], 4, device, seed=length)
        step = case.build()
        cuts = {64 * piece.begin for pieces in read_pieces(step) for piece in pieces}
        assert cuts == set(range(0, length, 64))
        if length > 64 and length % 64 in (1, 2, 3):
            assert length - 4 < max(cuts) < length  # So the first query sees nothing of the last piece.
        case.verify(*case.decode(step))


@pytest.mark.parametrize("dtype", [BF16, FP8] if ON_GPU else [BF16], ids=str)
@pytest.mark.parametrize("heads", [1, 4, 6, 12, 24, 32, 48, 96])
def test_any_head_count_with_ragged_queries(heads, dtype, device):
    case = DecodeCase(mla.CacheSpec(dtype=dtype), heads, [70, 3, 200], [1, 3, 2], device, padding_tokens=1)
    case.verify(*case.decode())


@pytest.mark.parametrize(("cache_dtype", "query_dtype"), [(FP16, FP16), (FP8, FP16), (BF16, FP8)], ids=str)
def test_the_other_dtypes(cache_dtype, query_dtype, device):
    case = DecodeCase(mla.CacheSpec(dtype=cache_dtype), 16, [19, 300], [4, 1], device, query_dtype=query_dtype)
    case.verify(*case.decode())


@pytest.mark.parametrize(
    ("latent_dim", "rope_dim", "dtype", "layout"),
    [(256, 64, BF16, "plain"), (256, 32, FP8, "shuffled"), (256, 0, FP16, "segmented"), (512, 0, BF16, "plain"),
     (512, 32, FP8, "plain"), (512, 128, BF16, "plain"), (16, 16, BF16, "shuffled")],
    ids=str,
)  # fmt: skip
def test_other_widths(latent_dim, rope_dim, dtype, layout, device):
    case = DecodeCase(mla.CacheSpec(32, latent_dim, rope_dim, dtype, layout), 20, [19, 300], [3, 1], device)
    case.verify(*case.decode())


@pytest.mark.parametrize(
    ("page_size", "dtype"),
    [(1, BF16), (4, FP8), (32, BF16), (48, FP8), (128, BF16), (480, BF16), (10000, FP8)],
    ids=str,
)
def test_any_page_size(page_size, dtype, device):
    around = page_size if ON_GPU or page_size < 500 else 100
    lengths = [13, 256, around + 1, around, max(around - 1, 1)]
    case = DecodeCase(mla.CacheSpec(page_size, dtype=dtype), 16, lengths, 1, device)
    case.verify(*case.decode())


@pytest.mark.parametrize("seed", range(8 if ON_GPU else 3))
def test_random_batches(seed, device):
    rng = random.Random(seed)
    for _ in range(8 if ON_GPU else 1):
        cache_dtype, query_dtype = rng.choice(list(DTYPES.values()))
        page_size, layout = rng.choice(PAGES)
        size, longest = (rng.randint(1, 40), rng.choice((100, 5000))) if ON_GPU else (4, 200)
        query_lens = [5] + [rng.choice((0, 1, 1, 2, 9)) for _ in range(size - 1)]
        kv_lens = [rng.choice((0, 1, 64, rng.randint(1, longest), rng.randint(1, longest))) for _ in range(size)]
        spec, causal = mla.CacheSpec(page_size, dtype=cache_dtype, layout=layout), rng.random() < 0.8
        options = {"query_dtype": query_dtype, "padding_tokens": rng.randint(0, 3), "seed": seed}
        case = DecodeCase(spec, rng.randint(13, 130 if ON_GPU else 24), kv_lens, query_lens, device, **options)
        case.verify(*case.decode(case.build(causal=causal)), causal)
