import importlib.util
import math
import os
import zipfile

import pytest
import torch

import mla_core as mla
from mla_core.bench import decode, decoders, runner
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.peers import LIBRARIES, Peers
from mla_core.bench.suites import SUITES
from mla_core.bench.workloads import Shape, parse_traffic
from mla_core.runtime import devices

CPU = torch.device("cpu")


def logged(log, name, error=0.0, **options):
    return Contestant(name, "ours", lambda layer: log.append((name, layer)), 2, lambda _: error, **options)


def cell_of(*contestants):
    return Cell("bf16 cache", {"shape": "16x1"}, lambda: list(contestants))


def test_all_are_checked_and_then_take_turns():
    log = []
    row = runner.measure(cell_of(logged(log, "a", 0.003), logged(log, "b", 0.03, bound=0.05)), CPU)
    assert log == [("a", 0), ("b", 0)] + [("a", 0), ("a", 1), ("b", 0), ("b", 1)] * 7
    assert [(timing.name, timing.error) for timing in row.timings] == [("a", 0.003), ("b", 0.03)]


@pytest.mark.parametrize("error", [0.0041, math.nan])
def test_a_wrong_result_stops_the_run_untimed_and_keeps_the_cells_before(error):
    log, saved = [], []
    cells = [("decode", cell_of(logged([], "right"))), ("decode", cell_of(logged(log, "broken", error)))]
    with pytest.raises(runner.WrongResult, match=r"broken is wrong on 16x1, bf16 cache.*0\.004"):
        runner.run(cells, Options(CPU, Peers(CPU)), saved.append)
    assert log == [("broken", 0)]
    assert len(saved[-1].rows) == 1 and not saved[-1].complete


@pytest.mark.parametrize("name", [name for name, suite in SUITES.items() if suite.cells.__module__ == decode.__name__])
def test_a_small_cell_of_each_decode_suite(device, quick, monkeypatch, name):
    if device == CPU:
        monkeypatch.setattr(decode, "MODEL_LAYERS", 2)
    options = Options(device, Peers(device), [Shape(8, 2)], [parse_traffic("2x70")], pool_tokens=256)
    if name == "portable" and device == CPU and importlib.util.find_spec("vllm"):
        pytest.skip("TRITON_MLA needs a GPU")
    *_, cell = decode.large(options, usual="2x40") if name == "large" else SUITES[name].cells(options)
    ours = [timing for timing in runner.measure(cell, device).timings if timing.role == "ours"]
    assert ours and all(0 < timing.error <= 0.004 for timing in ours)


def test_portable_kernels_can_be_given_less_shared_memory(device, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "auto")
    real = devices.describe(device)
    with decoders.portable_kernels(50_000):
        assert devices.describe(device) == real._replace(shared_bytes=50_000)
        assert mla.choose_decode(mla.CacheSpec(), 16, device=device).family == "portable"
    assert devices.describe(device) == real and os.environ["MLA_KERNELS"] == "auto"


@pytest.fixture(params=["folder", "wheel"])
def broken_peers(request, tmp_path):
    files = {"vllm/_version.py": "__version__ = version = '0.35.0'\n", f"vllm/{LIBRARIES['flashmla'].file}": "junk"}
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.extractall(tmp_path / "site")
    return tmp_path / ("site" if request.param == "folder" else "vllm.whl")


def test_a_peer_that_cannot_run_is_left_out_with_its_reason(broken_peers, monkeypatch):
    peers = Peers(CPU, broken_peers)
    assert peers.versions == {"vllm": "0.35.0"}
    assert peers.ops("flashmla-fp8") is None
    monkeypatch.setattr(devices, "describe", lambda _: devices.Device("H100", "sm90", 132, 227 * 1024))
    assert peers.ops("fa3") is peers.ops("fa3") is peers.ops("flashmla") is None
    reasons = ("needs a Hopper GPU", "was not found", "does not load")
    assert all(reason in note for reason, note in zip(reasons, peers.notes, strict=True))
