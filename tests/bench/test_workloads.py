import pytest
import torch

from mla_core import CacheSpec
from mla_core.absorbed.decode import reference_decode
from mla_core.bench import decoders, workloads
from mla_core.bench.batch import Batch
from mla_core.bench.workloads import Case, Shape, parse_dtype, parse_shape, parse_traffic

FP8 = torch.float8_e4m3fn


def test_the_grid_never_changes():
    """Stored results name their traffic and do not hold its lengths."""
    assert " ".join(map(str, workloads.GRID_SHAPES)) == "12x1 16x1 16x2 16x4 32x1 64x1 64x2 96x1 128x1 128x2"
    tokens = {name: sum(parse_traffic(name).lengths) for name in (*workloads.GRID_TRAFFIC, "256x4k", "1024x8k")}
    assert tokens == {
        "1x32k": 32768,
        "8x2k": 19558,
        "64x4k": 266510,
        "128x8k": 1017241,
        "skew": 135543,
        "256x4k": 1044397,
        "1024x8k": 8282611,
    }


def test_values_as_people_type_them():
    assert parse_shape(" 16 X 4 ") == parse_shape("16\N{MULTIPLICATION SIGN}4") == Shape(16, 4)
    assert parse_shape("96") == Shape(96, 1)
    assert parse_dtype(" BF16") == parse_dtype("torch.bfloat16") == torch.bfloat16
    assert parse_dtype("fp8_e4m3") == FP8
    assert parse_traffic("SKEW") is workloads.GRID_TRAFFIC["skew"]
    assert parse_traffic("1x1M").lengths == (1 << 20,)
    assert parse_traffic("3x8K-even").lengths == (8192,) * 3
    ragged = parse_traffic("200x400").lengths
    assert len(ragged) == 200 and 100 <= min(ragged) < 150 and 650 < max(ragged) <= 700


@pytest.mark.parametrize(
    ("layout", "page_size", "dtype"), [("plain", 5, torch.float16), ("segmented", 64, FP8), ("shuffled", 16, FP8)]
)
def test_the_answer_is_the_references_and_no_request_hides(device, layout, page_size, dtype):
    traffic = parse_traffic("12x90")
    batch = Batch(Case(Shape(3, 2), traffic, CacheSpec(page_size, dtype=dtype, layout=layout), dtype), device, 4096)
    out, _ = reference_decode(batch.q, batch.cache(0), decoders.planner(batch)(), workloads.SCALE)
    assert batch.error(out) < 1e-5
    out[10:12] *= 1.01
    assert batch.error(out) == pytest.approx(0.01, rel=0.01)


def test_a_trees_answer_is_the_references_and_not_a_chains(device):
    case = Case(Shape(2, 64), parse_traffic("2x70-even"), CacheSpec(), torch.bfloat16)
    tree, chain = (Batch(case, device, 256, tree=is_tree) for is_tree in (True, False))
    out, _ = reference_decode(tree.q, tree.cache(0), decoders.planner(tree)(), workloads.SCALE)
    assert tree.error(out) < 1e-5 and chain.error(out) > 0.1


def test_rollouts_are_scattered_groups_behind_one_system_prompt():
    case = Case(Shape(1, 1), parse_traffic(" Rollouts "), CacheSpec(64, 16, 0), torch.bfloat16)
    table = Batch(case, torch.device("cpu"), 1).page_table
    assert [len(table[:, page].unique()) for page in (7, 8, 127, 128)] == [1, 16, 16, 128]
    assert len(table[:8, 127].unique()) > 4


def test_each_layer_reads_other_pages(device):
    case = Case(Shape(1, 1), parse_traffic("3x100"), CacheSpec(), torch.bfloat16)
    batch = Batch(case, device, 4096)
    pages = [cache.storage[page].data_ptr() for cache in batch.caches for page in batch.live_pages.tolist()]
    assert len(batch.caches) > 1 and len(set(pages)) == len(pages)
    assert len(Batch(case, device, pool_tokens=1).caches) == 1
