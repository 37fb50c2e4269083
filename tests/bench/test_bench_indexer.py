import pytest
import torch

from mla_core.bench import indexer, runner
from mla_core.bench.cells import BOUND, Options
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import Shape, parse_traffic

pytestmark = pytest.mark.usefixtures("quick")


def options(device, shape, traffic):
    return Options(device, Peers(device), [shape], [parse_traffic(traffic)], pool_tokens=4096)


@pytest.mark.parametrize(("new", "phase"), [(2, "decode"), (5, "prefill")])
def test_a_small_cell_of_each_table(new, phase, device):
    rows = [runner.measure(cell, device) for cell in indexer.cells(options(device, Shape(32, new), "2x3k"))]
    assert [row.table for row in rows] == [f"score_keys, {phase}", f"select_keys, {phase}"]
    assert all(row.timings[-1].role == "ours" and row.timings[-1].error <= BOUND for row in rows)


def test_wrong_scores_and_wrong_keys_are_noticed(device):
    batch = indexer.IndexBatch(Shape(4, 1), parse_traffic("2x3k-even"), device, 4096)
    (scores,), positions = (indexer.ours(batch, selects).launch(0) for selects in (False, True))
    assert batch.score_error([scores[:1], scores[1:]]) <= BOUND and batch.selection_error(positions) <= BOUND
    assert batch.score_error([scores.flip(0)]) > BOUND
    for wrong in (scores[1].argmin(), positions[1, 1], -1, 3072):
        spoiled = positions.clone()
        spoiled[1, 0] = wrong
        assert batch.selection_error(spoiled) > BOUND
    scores[1, 7] = torch.nan
    assert not batch.score_error([scores]) <= BOUND


def test_more_new_tokens_than_keys_are_refused(device):
    with pytest.raises(ValueError, match="fewer tokens than 32x100 makes new"):
        list(indexer.cells(options(device, Shape(32, 100), "1x64")))
