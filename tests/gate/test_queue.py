"""`.ci/run`'s queue, over a Makefile of small stages."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from tests.gate.reports import ROOT
from tests.gate.test_processes import ends

# `left` and `right` each wait for the other to begin, so they pass only side by side.
MAKEFILE = """
left right: environment
	@echo $@ begins; echo > $@.began
	@timeout 20 sh -c 'until [ -e left.began -a -e right.began ]; do sleep 0.05; done'
	@echo $@ ends
environment:
	@echo installed >> installs; sleep 0.3
	@touch $@
broken:
	@false
uninstallable: broken-environment
	@echo ran all the same
broken-environment:
	@false
	@touch $@
hung:
	@sleep 600 & echo $$! > pid.partial; mv pid.partial pid; wait
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "Makefile").write_text(MAKEFILE)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")

    def undo_ignoring():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    options = {"env": {"PATH": os.environ["PATH"]}, "stdout": subprocess.PIPE, "text": True}
    return lambda *stages: subprocess.Popen([tmp_path / ".ci" / "run", *stages], preexec_fn=undo_ignoring, **options)


def test_stages_run_side_by_side_after_one_install_and_keep_their_output_together(start, tmp_path):
    out, _ = (run := start("left", "right")).communicate()
    assert run.returncode == 0 and "2 of 2 stages passed" in out
    for stage in ("left", "right"):
        assert re.search(rf"{stage} begins\n{stage} ends\n==== {stage} +passed +0:\d\d\n", out)
    assert (tmp_path / "installs").read_text() == "installed\n"


@pytest.mark.parametrize("stage", ["broken", "uninstallable"])
def test_a_failed_stage_fails_the_run_and_the_others_still_run(stage, start):
    out, _ = (run := start(stage, "left", "right")).communicate()
    assert run.returncode == 1 and re.search(f"{stage} +FAILED", out) and "2 of 3 stages passed" in out
    assert "all the same" not in out


def test_a_mistyped_stage_starts_nothing(start, tmp_path):
    assert start("left", "rihgt").wait() != 0 and not (tmp_path / "installs").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_ends_the_stages(number, start, tmp_path):
    run = start("hung")
    while not (tmp_path / "pid").exists():
        assert run.poll() is None
        time.sleep(0.05)
    run.send_signal(number)
    assert run.wait(10) == 128 + number and ends(int((tmp_path / "pid").read_text()))
