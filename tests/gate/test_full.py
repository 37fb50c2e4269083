"""The full suite from its command line, with the real servers and the real harness."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.gate import reports

pytestmark = pytest.mark.slow

psutil = pytest.importorskip("psutil")
ON_GPU = torch.cuda.is_available()
SMALL_SERVER = {
    "vllm": "--max-model-len 256 --max-num-seqs 4 --max-num-batched-tokens 192 --kv-cache-memory-bytes 67108864 "
    "--gpu-memory-utilization 0.05 --kernel-config.enable_jit_warmup=false "
    # `vllm serve` alone spawns its engine, which unpickles both backends' names before it loads any plugin.
    "--attention-config.mla_prefill_backend=mla_core",
    "sglang": "--context-length 256 --max-running-requests 4 --max-total-tokens 2048 --skip-server-warmup "
    "--grammar-backend none --sampling-backend pytorch",
}
# Every process then takes its engine for a newer release than the tested one. Only a server has several to warn from.
TESTED_EARLIER = """
import contextlib
with contextlib.suppress(ImportError):
    import mla_sglang, mla_vllm.versions
    mla_sglang.SGLANG_VERSION = mla_vllm.versions.TESTED = "0.1.0"
"""
SEEN = set()  # The processes that the present test's gate has started.


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    if not (harness := shutil.which("lm_eval")):
        pytest.skip("needs lm_eval on the PATH; `make test-gate` installs it")
    pytest.importorskip("transformers")
    from tests.gate import task

    [gsm8k] = Path(harness).resolve().parents[1].glob("lib/*/site-packages/lm_eval/tasks/gsm8k/gsm8k.yaml")
    return task.write(tmp_path_factory.mktemp("task"), gsm8k)


@pytest.fixture
def gate(task, tmp_path):
    """Starts the gate. No process that it has started may be left once it has ended."""
    started = []

    def gate(engine, *arguments, seconds=900):
        if importlib.util.find_spec(engine) is None:
            pytest.skip(f"needs {engine}; `make test-gate` installs it")
        cases = reports.edited_cases(tmp_path, ('"gsm8k"', '"numbers"'), ("seconds = 14400", f"seconds = {seconds}"))
        command = [sys.executable, reports.ROOT / "ci" / "accuracy.py", "--engine", engine, "--suite", "full"]
        command += ["--model", task, "--task-dir", task.parent, "--cases", cases, "--output", tmp_path / "out"]
        variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)} | ({} if ON_GPU else {"MLA_KERNELS": "torch"})
        (tmp_path / "sitecustomize.py").write_text(TESTED_EARLIER)
        variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
        command += [f"--server-args={SMALL_SERVER[engine]}", *arguments]
        started.append(subprocess.Popen(command, env=os.environ | variables, cwd=tmp_path, preexec_fn=undo_nohup))
        return started[-1]

    yield gate
    for process in started:
        process.kill()
    _, left = psutil.wait_procs(SEEN, timeout=10)
    left = [process for process in left if is_running(process)]
    SEEN.clear()
    for process in left:
        process.kill()
    assert left == []


def undo_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def watch(gate, until=lambda process: False):
    """Notes the gate's descendants until it ends, or returns the first that `until` accepts."""
    while gate.poll() is None:
        with suppress(psutil.NoSuchProcess):
            SEEN.update(descendants := psutil.Process(gate.pid).children(recursive=True))
            if found := next(filter(until, descendants), None):
                return found
        time.sleep(0.2)


def is_server(process):
    return "--served-model-name" in process.cmdline()


def version_warnings(tmp_path, case):
    return (tmp_path / "out" / f"{case}.log").read_text().count("was tested with")


def test_vllm_misses_a_threshold_by_the_one_wrong_answer(gate, tmp_path):
    watch(process := gate("vllm", "--threshold", "0.95"))
    [case] = reports.read(tmp_path / "out")
    assert (process.returncode, case["status"], case["limit"]) == (1, "missed", 0.95)
    assert case["measured"] == pytest.approx(7 / 8, abs=0.3 if ON_GPU else 1e-6)  # bfloat16 turns some near-ties.
    assert "on 8 questions of numbers, 3-shot" in case["detail"]
    assert "2 heads" in case["backend"]
    assert version_warnings(tmp_path, "mla_core") == 1


def test_sglang_equals_its_stock_backend(gate, tmp_path):
    watch(process := gate("sglang", "--baseline", "triton"))
    stock, ours = reports.read(tmp_path / "out")
    assert (process.returncode, stock["backend"], ours["limit"]) == (0, None, pytest.approx(stock["measured"] - 0.02))
    assert [stock["measured"], ours["measured"]] == pytest.approx([7 / 8] * 2, abs=0.3 if ON_GPU else 1e-6)
    assert (version_warnings(tmp_path, "baseline"), version_warnings(tmp_path, "mla_core")) == (0, 1)


# What follows does not depend on the engine, and waits for none to be ready.


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name
)
def test_a_signal_stops_the_server(number, gate, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.json").write_text('{"passed": true}')
    process = gate("vllm", "--baseline")
    assert watch(process, until=is_server)
    process.send_signal(number)
    if number == signal.SIGKILL:
        assert process.wait(10) == -number
        assert not (tmp_path / "out" / "results.json").exists()
    else:
        assert process.wait(10) == 128 + number
        assert [case["status"] for case in reports.read(tmp_path / "out")] == ["stopped", "stopped"]


def test_a_dead_baseline_is_a_crash_and_nothing_is_compared(gate, tmp_path):
    watch(process := gate("vllm", "--baseline"), until=is_server).kill()
    assert process.wait(30) == 1
    stock, ours = reports.read(tmp_path / "out")
    assert (stock["status"], ours["status"]) == ("crashed", "stopped")
    assert "the server ended with status -9" in stock["detail"]


def test_a_slow_server_times_out(gate, tmp_path):
    watch(process := gate("vllm", "--threshold", "0.5", seconds=5))
    assert (process.returncode, reports.read(tmp_path / "out")[0]["status"]) == (1, "timed out")
