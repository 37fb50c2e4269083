"""Runs a job in a process group of its own, and ends the whole group whatever happens: no engine outlives its case."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from ci.gate.results import Failure, crash, last_error

T = TypeVar("T")

stop = threading.Event()
"""Set it to end the jobs that are running."""


def context(preload: Sequence[str] = ()) -> Any:
    """With `preload`, jobs are forks of one process that imports those modules, starting now. A GPU allows no fork."""
    # A killed engine leaves semaphores behind. This process removes them, and need not say so.
    os.environ.setdefault("PYTHONWARNINGS", "ignore::UserWarning:multiprocessing.resource_tracker")
    if not preload:
        return multiprocessing.get_context("spawn")
    forkserver.set_forkserver_preload(list(preload))
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def run(context: Any, job: Callable[[], T], log: Path, seconds: float) -> T:
    """Returns what `job` does, or raises a `Failure`. Its output goes to `log`."""
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_enter, args=(job, log, sender))
    with receiver:
        with sender:
            process.start()
        try:
            outcome = _receive(process, receiver, log, seconds)
        finally:
            process.kill()  # First, in case it has not made its group yet.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


def _receive(process: Any, receiver: Connection, log: Path, seconds: float) -> Any:
    """A dead job's children may hold its end of the pipe open, so the process is watched as well."""
    deadline = time.monotonic() + seconds
    with suppress(EOFError):
        while process.is_alive():
            if receiver.poll(0.1):
                return receiver.recv()
            if stop.is_set():
                return Failure("stopped", "the gate was told to stop")
            if time.monotonic() > deadline:
                return Failure("timed out", f"no result after {seconds:g} seconds")
    process.join(1)
    return Failure("crashed", f"the engine's process ended with status {process.exitcode}: {last_error(log)}")


def _enter(job: Callable[[], Any], log: Path, sender: Connection) -> None:
    os.setsid()
    orphaned = threading.Thread(target=_die_with_parent, daemon=True)
    orphaned.start()
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        outcome = job()
    except Failure as failure:
        outcome = failure
    except BaseException as error:
        traceback.print_exc()
        outcome = crash(error)
    with suppress(BrokenPipeError):
        sender.send(outcome)
    orphaned.join()  # An engine's own shutdown is slow, and the parent is about to end the group.


def _die_with_parent() -> None:
    """For the one case that the parent cannot handle: it is killed outright."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
