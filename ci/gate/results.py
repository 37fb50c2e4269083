"""What became of each case, as a table, JSON and JUnit."""

import json
import re
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

from rich.table import Table
from rich.text import Text

from ci.engines import processes

Status = Literal["passed", "missed", "wrong backend", "crashed", "timed out", "stopped"]
FILES = ("results.json", "junit.xml")

# Each plugin logs this once, when its backend is built.
START_UP_LINE = re.compile(r"mla_core(?:_sparse)?: (.*\b(hopper|portable|torch) kernels.*)", re.IGNORECASE)


@dataclass
class Result:
    """A case fills this in as it goes, so one that fails keeps what it had found."""

    name: str
    status: Status = "stopped"
    measured: float | None = None
    limit: float | None = None
    kernels: str | None = None
    backend: str | None = None
    detail: str = ""
    seconds: float = 0.0


class Failure(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, _printable(" ".join(detail.split()))


def failure(error: Exception, log: Path) -> Failure:
    """What an error that a case raised means for its result."""
    match error:
        case Failure():
            return error
        case processes.Stopped():
            return Failure("stopped", "the gate was told to stop")
        case processes.TimedOut():
            return Failure("timed out", str(error))
        case processes.Died():
            return Failure("crashed", f"the engine's process ended with status {error.status}: {last_error(log)}")
    with log.open("a") as file:
        traceback.print_exception(error, file=file)
    return Failure("crashed", f"{type(error).__name__}: {error}")


class Check(NamedTuple):
    name: str
    run: Callable[[Result, Path], None]  # Gets its result and its log. It passes unless it raises.


class Suite(NamedTuple):
    checks: list[Check]
    measure: str
    side_by_side: int


def tail(log: Path, count: int) -> list[str]:
    text = log.read_bytes()[-(1 << 16) :].decode(errors="replace") if log.exists() else ""
    return list(filter(str.strip, map(_printable, text.splitlines())))[-count:]


def _printable(line: str) -> str:
    """Without colours and control characters, which XML cannot hold."""
    return "".join(filter(str.isprintable, re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", line)))


def last_line(log: Path) -> str:
    return "".join(tail(log, 1))


def last_error(log: Path) -> str:
    """An engine goes on logging after the exception that ended it."""
    errors = [line for line in tail(log, 300) if re.search(r"\w(Error|Exception): |: error: ", line)]
    return errors[-1] if errors else last_line(log)


def our_backend(log: Path) -> re.Match[str] | None:
    return START_UP_LINE.search(log.read_text(errors="replace"))


def require_our_backend(log: Path) -> tuple[str, str]:
    """The start-up line and its family of kernels."""
    if found := our_backend(log):
        return found[1], found[2]
    raise Failure("wrong backend", "the engine never logged that it uses mla_core")


def table(results: list[Result], measure: str) -> Table:
    table = Table("Case", "Status", measure, "Limit", "Kernels", "Seconds")
    for result in results:
        status = Text(result.status, "green" if result.status == "passed" else "red")
        figures = ("" if figure is None else f"{figure:.3g}" for figure in (result.measured, result.limit))
        table.add_row(result.name, status, *figures, result.kernels, f"{result.seconds:.0f}")
    return table


def write(folder: Path, run: dict[str, Any], results: list[Result]) -> None:
    json_file, junit_file = (folder / name for name in FILES)
    passed = all(result.status == "passed" for result in results)
    report = run | {"passed": passed, "cases": [asdict(result) for result in results]}
    json_file.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")

    name = f"accuracy.{run['engine']}.{run['suite']}"
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name=name, tests=str(len(results)))
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=result.name, time=f"{result.seconds:.1f}")
        if result.status != "passed":
            tag = "failure" if result.status in ("missed", "wrong backend") else "error"
            fault = ElementTree.SubElement(case, tag, type=result.status, message=result.detail)
            fault.text = "\n".join(tail(folder / f"{result.name}.log", 40))
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"*/{tag}"))))
    ElementTree.ElementTree(suites).write(junit_file, encoding="utf-8", xml_declaration=True)
