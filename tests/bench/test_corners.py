from collections import Counter

import pytest
import torch

from mla_core.bench import corners, runner
from mla_core.bench.cells import Options
from mla_core.bench.peers import Peers
from mla_core.bench.suites import SUITES
from mla_core.bench.workloads import Shape, parse_traffic

TABLES = Counter(
    {
        "one long request, batch-invariant": 3,
        "257 to 320 rows": 6,
        "prompts through decode": 3,
        "a latent of 256": 2,
        "padded to 512 tokens": 2,
        "prefill of few queries": 2,
        "prefill of one head": 2,
        "requests that share all their keys": 3,
    }
)


def test_the_cells_are_listed_without_a_tensor():
    device = torch.device("meta")
    cells = list(SUITES["corners"].cells(Options(device, Peers(device))))
    assert Counter(cell.table for cell in cells) == TABLES
    assert len({(cell.table, *cell.labels.values()) for cell in cells}) == len(cells)


@pytest.mark.parametrize("table", TABLES)
def test_a_small_cell_of_each_corner(device, quick, table):
    options = Options(device, Peers(device), [Shape(2, 3)], [parse_traffic("2x70")], pool_tokens=256)
    cell = next(cell for cell in corners.cells(options) if cell.table == table)
    (ours,) = (timing for timing in runner.measure(cell, device).timings if timing.role == "ours")
    assert 0 < ours.error <= 0.004
