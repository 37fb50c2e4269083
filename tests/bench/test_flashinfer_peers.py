"""FlashInfer as a peer. `runner.measure` holds its output to the float32 answer."""

import pytest
import torch

from mla_core.bench import decode, runner, sparse
from mla_core.bench.cells import Options
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import DTYPES, Shape, parse_traffic


def options(device, heads, dtype):
    work = [Shape(heads, 2)], [parse_traffic("2x200")], [DTYPES[dtype]]
    return Options(device, Peers(device), *work, pool_tokens=1024)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("suite", "heads", "dtype"),
    [(decode.grid, 16, "bf16"), (decode.grid, 16, "fp8"), (decode.grid, 8, "fp8"), (sparse.cells, 8, "fp8")],
)
def test_it_races(suite, heads, dtype, device):
    flashinfer = pytest.importorskip("flashinfer")
    chosen = options(device, heads, dtype)
    [cell] = suite(chosen)
    assert "flashinfer" in [timing.name for timing in runner.measure(cell, device).timings]
    assert chosen.peers.versions["flashinfer"] == flashinfer.__version__


def test_off_a_gpu_the_report_says_why_it_is_missing(monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "torch")
    chosen = options(torch.device("cpu"), 2, "bf16")
    [cell] = decode.grid(chosen)
    assert "flashinfer" not in [contestant.name for contestant in cell.prepare()]
    assert "Ran without FlashInfer: it needs an NVIDIA GPU." in chosen.peers.notes
