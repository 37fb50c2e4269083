"""Checks that an engine gives the right answers with mla-core. docs/accuracy.md is the manual."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parents[1]
if not __package__:  # As a script, it has its own folder on the path, where the package `ci` needs the one above.
    sys.path[0] = str(ROOT)

from ci.engines import processes  # noqa: E402
from ci.gate import cases, full, results  # noqa: E402
from ci.gate.results import Check, Result, Suite  # noqa: E402

PACKAGES = ("mla-core", "torch", "triton", "transformers", "vllm", "sglang")
OPTIONS_OF = {
    "smoke": ("case",),
    "full": ("model", "backend", "baseline", "threshold", "server_args", "limit", "task_dir", "harness"),
}


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--engine", required=True, type=cases.tidy, choices=("core", "vllm", "sglang"))
    add("--suite", required=True, type=cases.tidy, choices=("smoke", "full"))
    add("--cases", type=Path, default=cases.DEFAULT, metavar="FILE", help="default: ci/accuracy.toml")
    add("--output", type=Path, metavar="FOLDER", help="for reports and logs (default: build/accuracy/ENGINE-SUITE)")
    add("--list", action="store_true", help="print the suite's settings as they were read, and run nothing")
    add = parser.add_argument_group("smoke").add_argument
    add("--case", action="append", type=cases.tidy, metavar="NAME", help="run only this case; may be repeated")
    add = (group := parser.add_argument_group("full")).add_argument
    add("--model", help="a checkpoint's folder or name")
    add("--backend", type=cases.tidy, choices=full.NAMES, help="default: mla_core; vLLM has the other name too")
    limit = group.add_mutually_exclusive_group().add_argument
    limit("--baseline", nargs="?", const="", type=cases.tidy, metavar="BACKEND", help="compare with a stock backend")
    limit("--threshold", type=float, metavar="SCORE", help="the least score, from 0 to 1 (default: the case file's)")
    add("--server-args", type=shlex.split, metavar="'FLAGS'", help="for the server: --server-args='--tp 8'")
    add("--limit", type=int, metavar="N", help="ask only the first N questions")
    add("--task-dir", type=Path, metavar="FOLDER", help="where the harness finds a task of your own")
    add("--harness", metavar="PROGRAM", help="lm-evaluation-harness's program (default: lm_eval)")
    return parser


def smoke_suite(options: argparse.Namespace, smoke: cases.Smoke, scratch: Path) -> Suite:
    known = {case.name: case for case in smoke.cases}
    if unknown := [name for name in options.case or () if name not in known]:
        raise ValueError(f"--case is {unknown[0]}; it must be one of {', '.join(known)}")
    require_installed(options.engine)
    from ci.gate.smoke import checks  # It imports torch, which a mistyped option should not wait for.

    chosen = [known[name] for name in dict.fromkeys(options.case or known)]
    return Suite(checks(options.engine, smoke, chosen, scratch), "Gap", min(len(os.sched_getaffinity(0)), 4))


def full_suite(options: argparse.Namespace, settings: cases.Full) -> Suite:
    if options.engine == "core":
        raise ValueError("--suite full needs a server, and the core has none: use --engine vllm or sglang")
    if not (model := (options.model or "").strip()):
        raise ValueError("--suite full needs --model")
    if options.limit is not None and options.limit < 1:
        raise ValueError(f"--limit is {options.limit}; it must be at least 1")
    if options.threshold is not None and not 0 < options.threshold <= 1:
        raise ValueError(f"--threshold is {options.threshold:g}; it must be above 0 and at most 1")
    if options.baseline in full.NAMES:
        raise ValueError(f"--baseline is {options.baseline}; it must be another backend")
    if options.engine == "sglang" and options.backend not in (None, full.OURS):
        raise ValueError(f"--backend is {options.backend}, which only vLLM has")
    if options.task_dir and not options.task_dir.is_dir():
        raise ValueError(f"--task-dir is {options.task_dir}; it must be a folder")
    row, threshold = settings.threshold(options.engine, model), options.threshold
    if row and row.shots is not None:
        settings = settings.model_copy(update={"shots": row.shots})
    if threshold is None and options.baseline is None:
        if row is None:
            raise ValueError(
                f"{options.cases} has no threshold for {model} in {options.engine}: give --baseline or --threshold"
            )
        threshold = row.score
    if not (harness := shutil.which(program := options.harness or "lm_eval")):
        raise ValueError(f"{program} is no program: install lm-eval[api] anywhere, and name its lm_eval with --harness")
    require_installed(options.engine)
    backend, flags = options.backend or full.OURS, options.server_args or []
    trial = full.Trial(options.engine, backend, model, flags, harness, options.task_dir, options.limit, settings)
    return Suite(full.checks(trial, threshold, options.baseline), "Score", side_by_side=1)  # A model fills its GPUs.


def require_installed(engine: str) -> None:
    for module in ("mla_core", "transformers", *[engine] * (engine != "core")):
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"{sys.executable} has no {module}: install it, or run `make smoke-{engine}`")


def run(suite: Suite, folder: Path, console: Console) -> list[Result]:
    def attempt(check: Check) -> Result:
        result, log, started = Result(check.name), folder / f"{check.name}.log", time.monotonic()
        log.write_text("")
        if processes.stop.is_set():
            return result
        console.print(f"{check.name}: started")
        try:
            check.run(result, log)
            result.status = "passed"
        except Exception as error:
            failure = results.failure(error, log)
            result.status, result.detail = failure.status, failure.detail
        result.seconds = round(time.monotonic() - started, 1)
        console.print(f"{check.name}: {result.status}; {result.detail}", soft_wrap=True)
        return result

    with ThreadPoolExecutor(suite.side_by_side) as threads, console.status("") as status:
        show = status.update if console.is_terminal else console.print
        jobs = [threads.submit(attempt, check) for check in suite.checks]
        while (progress := wait(jobs, timeout=1 if console.is_terminal else 60)).not_done:
            running = {check.name for check, job in zip(suite.checks, jobs, strict=True) if job in progress.not_done}
            logs = (log for log in folder.glob("*.log") if log.stem.removesuffix(".harness") in running)
            newest = max(logs, key=os.path.getmtime, default=folder / "none")
            doing = f"{len(progress.done)} of {len(jobs)} done. {newest.name}: {results.last_line(newest)}"
            show(Text(doing[: console.width - 4]))
        return [job.result() for job in jobs]


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[list[int]]:
    """Inside, a signal ends the cases and not the gate, which still has to report. Yields those received."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        processes.stop.set()

    handlers = {number: signal.signal(number, stop) for number in processes.ending_signals()}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def main(arguments: list[str] | None = None) -> int:
    options = (command := parser()).parse_args(arguments)
    for other in OPTIONS_OF.keys() - {options.suite}:
        if given := [name for name in OPTIONS_OF[other] if getattr(options, name) is not None]:
            command.error(f"--{given[0].replace('_', '-')} belongs to --suite {other}")
    folder = options.output or Path("build", "accuracy", f"{options.engine}-{options.suite}")
    console = Console(highlight=False, markup=False, emoji=False)
    with tempfile.TemporaryDirectory() as scratch, stopping_on_signals() as signals:
        try:
            settings = getattr(cases.read(options.cases), options.suite)
            if options.list:
                print(json.dumps(settings.model_dump(), indent=2))
                return 0
            is_smoke = options.suite == "smoke"
            suite = smoke_suite(options, settings, Path(scratch)) if is_smoke else full_suite(options, settings)
            folder.mkdir(parents=True, exist_ok=True)
            for name in results.FILES:  # An earlier pass must not speak for a run that is killed.
                (folder / name).unlink(missing_ok=True)
        except (ValueError, OSError) as error:
            command.exit(2, f"{error}\n")
        outcomes = run(suite, folder, console)
        about = {"engine": options.engine, "suite": options.suite, "model": options.model, "versions": versions()}
        results.write(folder, about, outcomes)

    passed = sum(result.status == "passed" for result in outcomes)
    console.print(results.table(outcomes, suite.measure))
    console.print(f"Reports and logs are in {folder}\n{passed} passed, {len(outcomes) - passed} failed", soft_wrap=True)
    return 128 + signals[0] if signals else int(passed < len(outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
