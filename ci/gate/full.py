"""The full suite: a model behind the engine's own server, scored by lm-evaluation-harness."""

import json
import math
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ci.engines import processes
from ci.gate.cases import Full
from ci.gate.results import Check, Failure, Result, last_error, our_backend, require_our_backend

SERVERS = {
    "vllm": ["-m", "vllm.entrypoints.cli.main", "serve"],
    "sglang": ["-m", "sglang.launch_server", "--model-path"],
}
OURS, SERVED_NAME = "mla_core", "gate"
NAMES = (OURS, "mla_core_sparse")
REPORTS = "*/results_*.json"
# Of the tests' settings, these would slow a real server down or keep it from fetching its model.
TEST_VARIABLES = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "VLLM_ENABLE_V1_MULTIPROCESSING")
CPU_OPTIONS = ("device", "dtype", "enforce_eager", "compilation_config", "disable_overlap_schedule")


class Trial(NamedTuple):
    """What the baseline and our backend are put through."""

    engine: str
    backend: str  # Ours: an engine may know it by more than one name.
    model: str
    server_arguments: list[str]
    harness: str
    task_folder: Path | None
    questions: int | None
    settings: Full


class Score(NamedTuple):
    share: float
    questions: int


def checks(trial: Trial, threshold: float | None, baseline: str | None) -> list[Check]:
    """Without a `threshold`, the limit follows from the score of the backend `baseline`; "" is the engine's choice."""
    limits = [] if threshold is None else [threshold]

    def score(backend: str, result: Result, log: Path) -> float:
        seconds = trial.settings.seconds
        share, questions = processes.Runner().run(_serve_and_score, trial, backend, log, log=log, seconds=seconds)
        if not math.isfinite(share):
            raise Failure("missed", f"the score is {share}")
        result.measured = share
        result.detail = f"{result.measured:.4f} on {questions} questions of {trial.settings.task}"
        result.detail += f", {trial.settings.shots}-shot"
        return result.measured

    def stock(result: Result, log: Path) -> None:
        limit = score(baseline or "", result, log) - trial.settings.baseline_margin
        if limit <= 0:
            raise Failure("missed", f"{result.detail}: any backend would pass beside so low a score")
        limits.append(limit)

    def ours(result: Result, log: Path) -> None:
        if not limits:
            raise Failure("stopped", "there is no baseline to compare with")
        result.limit = limits[0]
        share = score(trial.backend, result, log)
        result.backend, result.kernels = require_our_backend(log)
        if round(share - limits[0], 9) < 0:
            raise Failure("missed", f"{result.detail}, below the limit of {limits[0]:.4f}")

    return [Check(OURS, ours)] if limits else [Check("baseline", stock), Check(OURS, ours)]


def _serve_and_score(trial: Trial, backend: str, log: Path) -> Score:
    """Runs in the case's own process, whose group the server and the harness join."""
    with _serving(trial, backend, log) as (server, url):
        if backend == trial.backend:  # Now, not after an hour of questions.
            require_our_backend(log)
        elif our_backend(log):
            raise Failure("wrong backend", "the baseline uses mla_core too")
        output, harness_log = log.with_suffix(".harness"), log.with_suffix(".harness.log")
        earlier = set(output.glob(REPORTS))
        with harness_log.open("w") as file:
            harness = subprocess.Popen(_harness_command(trial, url, output), stdout=file, stderr=file)
        while harness.poll() is None:
            _require_running(server, log)
            time.sleep(0.2)
        reports = set(output.glob(REPORTS)) - earlier
        if harness.returncode or not reports:
            raise Failure("crashed", f"the harness failed: {last_error(harness_log)} (see {harness_log})")
    return _read_score(reports.pop(), trial.settings)


def hosts_without_proxy() -> str:
    """The server, and those that the user names in `no_proxy` or `NO_PROXY`."""
    own = urllib.request.getproxies().get("no", "")
    return own if own == "*" else f"127.0.0.1,{own}"


@contextmanager
def _serving(trial: Trial, backend: str, log: Path) -> Iterator[tuple[subprocess.Popen, str]]:
    from ci.engines.sglang import engine as sglang_engine
    from ci.engines.vllm import engine as vllm_engine

    engine = vllm_engine if trial.engine == "vllm" else sglang_engine
    for name in engine.VARIABLES.keys() - TEST_VARIABLES:
        os.environ.setdefault(name, engine.VARIABLES[name])
    os.environ.update(no_proxy=hosts_without_proxy(), HF_UPDATE_DOWNLOAD_COUNTS="0")
    defaults = {} if engine.ON_GPU else {name: engine.OPTIONS[name] for name in CPU_OPTIONS if name in engine.OPTIONS}
    defaults |= {"attention_backend": backend} if backend else {}
    fixed = {"host": "127.0.0.1", "port": (port := sglang_engine.free_port()), "served_model_name": SERVED_NAME}
    command = [*SERVERS[trial.engine], trial.model, *flags(defaults), *trial.server_arguments, *flags(fixed)]
    print("python", *command, flush=True)

    server, url = subprocess.Popen([sys.executable, *command]), f"http://127.0.0.1:{port}"
    while not _is_healthy(url):
        _require_running(server, log)
        time.sleep(0.5)
    yield server, url
    server.terminate()  # So that it frees its shared memory. The end of the group follows in any case.
    with suppress(subprocess.TimeoutExpired):
        server.wait(10)


def flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield json.dumps(value) if isinstance(value, dict) else str(value)


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=30):
        return True
    return False


def _require_running(server: subprocess.Popen, log: Path) -> None:
    if server.poll() is not None:
        raise Failure("crashed", f"the server ended with status {server.returncode}: {last_error(log)}")


def _harness_command(trial: Trial, url: str, output: Path) -> list[str]:
    """Prompts travel as text, so the harness needs no tokenizer."""
    settings = trial.settings
    client = f"model={SERVED_NAME},base_url={url}/v1/completions,tokenizer_backend=none"
    client += f",num_concurrent={settings.concurrency},timeout={settings.seconds:.0f}"
    command = [trial.harness, "--model", "local-completions", "--model_args", client, "--tasks", settings.task]
    command += ["--num_fewshot", str(settings.shots), "--output_path", str(output), "--log_samples"]
    command += ["--include_path", str(trial.task_folder)] if trial.task_folder else []
    return command + (["--limit", str(trial.questions)] if trial.questions else [])


def _read_score(file: Path, settings: Full) -> Score:
    report = json.loads(file.read_text())
    scores = {name.lower(): score for name, score in report["results"][settings.task].items()}
    if settings.metric not in scores:
        metrics = "; ".join(name for name in scores if "," in name and "_stderr" not in name)
        raise Failure("crashed", f"{settings.task} has no metric {settings.metric}; it has {metrics}")
    return Score(scores[settings.metric], report["n-samples"][settings.task]["effective"])
