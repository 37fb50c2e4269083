"""What actionlint does not check: no event's text reaches a shell, and `.ci/run` has the workflows' targets."""

import os
import re
import subprocess

import pytest

from tests.gate.reports import ROOT

yaml = pytest.importorskip("yaml")

WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github" / "workflows").iterdir()}
JOBS = [job for workflow in WORKFLOWS.values() for job in workflow["jobs"].values()]
STEPS = [step for job in JOBS for step in job.get("steps", ())]


def targets(job):
    matrix = job.get("strategy", {}).get("matrix", {})
    return [*matrix.get("target", ()), *job.get("with", {}).get("targets", "").split()]


def commands(names):
    """What make would run, without the installing."""
    command = ["make", "--dry-run", "--no-print-directory", *names]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return {line for line in lines if re.search("pytest|ruff|mypy|actionlint$|python (-m )?ci", line)}


def test_nothing_from_an_event_reaches_a_shell():
    assert not [step for step in STEPS if "${{" in step.get("run", "")]
    given = [part.get("env") for part in (*WORKFLOWS.values(), *JOBS, *STEPS)]
    given += [(job.get("with"), job.get("strategy")) for job in JOBS]
    assert not re.search(r"\bgithub\.", str(given))


def test_a_pull_request_from_a_fork_gets_the_runners_settings():
    """GitHub gives it no `vars` and no `secrets`."""
    assert not re.search(r"\b(vars|secrets)\.", str(WORKFLOWS))
    [script] = [step["run"] for step in WORKFLOWS["on-gpu"]["jobs"]["make"]["steps"] if "run" in step]

    def dry_run(**runner):
        variables = {"PATH": os.environ["PATH"], "MAKEFLAGS": "--dry-run", "TARGETS": "full-sglang"} | runner
        return subprocess.run(["bash", "-ec", script], cwd=ROOT, env=variables, capture_output=True, text=True)

    last = dry_run(SGLANG_VENV="/opt/own", FULL_MODEL="my/model", FULL_ARGS="--limit 9").stdout.splitlines()[-1]
    assert "/opt/own/bin/python" in last and last.endswith('--model "my/model" --limit 9')
    unset = dry_run()
    assert unset.returncode and "SGLANG_VENV: set it" in unset.stderr


def test_every_target_exists():
    assert commands([name for job in JOBS for name in targets(job)])


def test_a_pull_request_gets_all_that_ci_run_does():
    local = re.search(r"STAGES=\((.*?)\)", (ROOT / ".ci" / "run").read_text(), re.DOTALL)[1].split()
    assert "test" in local  # The README's command.
    assert commands(local) == commands(targets(WORKFLOWS["checks"]["jobs"]["check"]))
