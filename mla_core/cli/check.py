"""`mla-core check`: runs the trials of each feature, and reports."""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import mla_core as mla
from mla_core.bench import runner
from mla_core.cli.facts import hardware, print_facts
from mla_core.cli.values import each
from mla_core.kernels.common.numerics import INTERPRETED
from mla_core.runtime import checks, devices
from mla_core.testing import features

TIME_LIMIT = 300  # Seconds. Far more than compiling takes, so that only a hang reaches it.
MAX_PROCESSES, BYTES_PER_PROCESS = 12, 2 << 30


class Outcome(NamedTuple):
    feature: str
    seconds: float
    failure: str | None  # The end of what the process printed.


def add_check(commands: Any) -> None:
    check = commands.add_parser("check", help="test each feature on this GPU, in about a minute")
    check.set_defaults(command=_check)
    names = ", ".join(features.FEATURES)
    feature = each(lambda text: checks.choice("feature", text.replace("_", "-"), features.FEATURES))
    check.add_argument("features", nargs="*", action=feature, metavar="FEATURE", help=f"{names} (default: all)")
    check.add_argument("--device", default="cuda", help="such as cuda:1 (default: the first GPU)")


def _check(args: argparse.Namespace) -> None:
    device = devices.resolve(args.device)
    described = devices.describe(device)
    chosen = [name for name in args.features or features.FEATURES if device.type == "cuda" or name != "graphs"]
    if not chosen:
        raise ValueError("graphs need a GPU")
    if devices.uses_reference(device):
        raise ValueError(
            "check would compare the references with themselves; it needs a GPU, and MLA_KERNELS not torch"
        )
    family = mla.choose_decode(mla.CacheSpec(), 1, device=device).family
    facts = {"device": hardware(described), "kernels": family + ", interpreted" * bool(INTERPRETED)}
    print_facts((runner.versions() | {"system": platform.platform()} | facts).items())
    print(flush=True)
    failed = []
    with _exiting_on_signals(), contextlib.closing(_outcomes(chosen, device)) as outcomes:
        for outcome in outcomes:
            print(f"{outcome.feature:<16} {'FAIL' if outcome.failure else 'pass'} {outcome.seconds:4.0f} s", flush=True)
            failed += [outcome] if outcome.failure else []
    for outcome in failed:
        print(f"\n--- mla-core check {outcome.feature}\n{outcome.failure}")
    if failed:
        print(f"\n{len(failed)} of {len(chosen)} failed. Please paste all of this output into a bug report.")
        sys.exit(1)
    print(f"\n{len(chosen)} of {len(chosen)} passed.")


def _outcomes(names: Sequence[str], device: torch.device) -> Generator[Outcome, None, None]:
    """Checks each feature in a process of its own: they compile side by side, and a fault on the device ends only one.

    Closing the generator, or an interrupt inside it, ends the processes.
    """
    processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    if device.type == "cuda":
        processes = min(processes, max(torch.cuda.mem_get_info(device)[0] // BYTES_PER_PROCESS, 1))
    pool, stop = ThreadPoolExecutor(processes), threading.Event()
    try:
        yield from pool.map(partial(_check_apart, device, stop), names)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _check_apart(device: torch.device, stop: threading.Event, feature: str) -> Outcome:
    command, started = [sys.executable, "-m", features.__name__, str(device), feature], time.monotonic()
    home = Path(__file__).parents[2]  # From there, the module is this very copy.
    failure: str | None = f"It did not finish in {TIME_LIMIT} s."
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=home) as process:
        while not stop.is_set() and time.monotonic() - started < TIME_LIMIT:
            with contextlib.suppress(subprocess.TimeoutExpired):
                _, errors = process.communicate(timeout=0.1)
                last_lines = [*errors.splitlines()[-25:], f"The process ended with status {process.returncode}."]
                failure = "\n".join(last_lines) if process.returncode else None
                break
        process.kill()
    return Outcome(feature, time.monotonic() - started, failure)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that children are stopped. `nohup` still holds."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    with contextlib.ExitStack() as handlers:
        for number in numbers:
            if signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda received, frame: sys.exit(128 + received))
        yield
