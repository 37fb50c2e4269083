"""The process runner: a job's result or error comes back, and nothing that it started is left."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from ci.engines import processes


@pytest.fixture
def run(tmp_path):
    runner = processes.Runner({"OF_THE_RUNNER": "1"})
    with mock.patch.dict(os.environ):
        yield lambda *job, **options: runner.run(*job, log=tmp_path / "log", **options)


def report(*names):
    print("unflushed", end="")
    return [os.environ[name] for name in names]


def test_a_job_gets_its_variables_and_its_log(run, tmp_path):
    assert run(report, "OF_THE_RUNNER", "OF_THE_JOB", variables={"OF_THE_JOB": "2"}) == ["1", "2"]
    assert (tmp_path / "log").read_text() == "unflushed" and "OF_THE_JOB" not in os.environ


def refuse_unpicklably():
    raise type("Local", (ValueError,), {})("no such flag")


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        ((int, "x"), ValueError, "invalid literal"),
        ((refuse_unpicklably,), ValueError, "Local: no such flag"),
        ((sys.exit, 3), RuntimeError, "SystemExit: 3"),
        ((signal.raise_signal, signal.SIGKILL), processes.Died, "status -9"),
    ],
)
def test_an_error_comes_back(job, error, message, run):
    with pytest.raises(error, match=message):
        run(*job)


def test_a_hang_is_ended(run):
    with pytest.raises(processes.TimedOut):
        run(time.sleep, 600, seconds=0.2)
    with processes.side_by_side(1) as threads:
        job = threads.submit(run, time.sleep, 600)
        while not job.running():
            time.sleep(0.01)
    assert isinstance(job.exception(), processes.Stopped) and not processes.stop.is_set()


def start_a_worker():
    return subprocess.Popen(["sleep", "600"]).pid


def test_a_jobs_workers_end_with_it(run):
    assert ends(run(start_a_worker))


def ends(pid, seconds=10):
    for _ in range(10 * seconds):
        try:
            if "zombie" in Path(f"/proc/{pid}/status").read_text():
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.1)
    return False
