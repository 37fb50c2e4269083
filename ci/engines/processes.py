"""Runs a job in a process group of its own, and ends the whole group whatever happens: no engine outlives its job."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

JOB_SECONDS = 1800.0  # Far more than any engine takes, so that only a hang reaches it.

stop = threading.Event()
"""Set it to end the jobs that are running."""


class Stopped(RuntimeError):
    """`stop` was set."""


class TimedOut(RuntimeError):
    pass


class Died(RuntimeError):
    """The job's process ended without a result. An engine's worker that fails may kill its parent."""

    def __init__(self, status: int | None, output: str) -> None:
        super().__init__(status, output)
        self.status, self.output = status, output

    def __str__(self) -> str:
        return f"the job's process ended with status {self.status}:\n{self.output}"


class Runner(NamedTuple):
    """How the processes of one kind of job are made."""

    variables: Mapping[str, str] = {}  # Set in this process too, since imports read them.
    preload: Sequence[str] = ()  # If any, jobs are forks of one process that has imported these. CUDA allows no fork.
    prepare: Callable[[], None] | None = None  # Called in a job's process, before the job.

    def start(self) -> Any:
        """Starts the slow imports in the background, and returns the `multiprocessing` context. `run` calls it."""
        os.environ.update(self.variables)
        # A killed engine leaves semaphores behind. The tracker removes them, and need not say so.
        os.environ.setdefault("PYTHONWARNINGS", "ignore::UserWarning:multiprocessing.resource_tracker")
        if not self.preload:
            return multiprocessing.get_context("spawn")
        forkserver.set_forkserver_preload(list(self.preload))
        forkserver.ensure_running()
        return multiprocessing.get_context("forkserver")

    def run(
        self,
        job: Callable[..., T],
        *arguments: Any,
        log: Path,
        variables: Mapping[str, str] = {},
        seconds: float = JOB_SECONDS,
    ) -> T:
        """Returns or raises what `job(*arguments)` does in a new process, whose output goes to `log`."""
        context = self.start()
        log.write_text("")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_enter, args=(partial(job, *arguments), self.prepare, variables, log, sender))
        with receiver:
            with sender:
                process.start()
            try:
                outcome, trace = _receive(process, receiver, log, seconds)
            finally:
                process.kill()  # First, in case it has not made its group yet.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
        if trace:
            raise outcome from ChildProcessError(trace)
        return outcome


@contextmanager
def side_by_side(count: int) -> Iterator[ThreadPoolExecutor]:
    """Threads to call `Runner.run` from. On the way out, the jobs that are still running are ended."""
    threads = ThreadPoolExecutor(count)
    try:
        yield threads
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)
        stop.clear()


def ending_signals() -> list[signal.Signals]:
    """The signals that ask a command to end. Under `nohup`, SIGHUP is none."""
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)]


def exit_on_signals() -> None:
    """For a command with children: a signal then unwinds the stack, which stops them and removes scratch folders."""
    for number in ending_signals():
        signal.signal(number, lambda received, frame: sys.exit(128 + received))


def _receive(process: Any, receiver: Connection, log: Path, seconds: float) -> tuple[Any, str | None]:
    """The job's result, or its error and traceback. A dead job's children may hold the pipe open, so it is watched."""
    deadline = time.monotonic() + seconds
    with suppress(EOFError):
        while process.is_alive():
            if receiver.poll(0.1):
                return receiver.recv()
            if stop.is_set():
                raise Stopped("it was told to stop")
            if time.monotonic() > deadline:
                raise TimedOut(f"no result after {seconds:g} seconds")
    process.join(1)
    raise Died(process.exitcode, log.read_text(errors="replace")[-6000:])


def _enter(
    job: Callable[[], Any],
    prepare: Callable[[], None] | None,
    variables: Mapping[str, str],
    log: Path,
    sender: Connection,
) -> None:
    os.setsid()
    orphaned = threading.Thread(target=_die_with_parent, daemon=True)
    orphaned.start()
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(variables)
    try:
        if prepare:
            prepare()
        message = pickle.dumps((job(), None))
    except BaseException as error:
        traceback.print_exc()
        message = pickle.dumps((_sendable(error), traceback.format_exc()))
    sys.stdout.flush()
    with suppress(BrokenPipeError):
        sender.send_bytes(message)
    orphaned.join()  # An engine's own shutdown is slow, and the parent is about to end the group.


def _sendable(error: BaseException) -> Exception:
    """`error`, or its like where it cannot be pickled (pydantic's) or would end the parent (`SystemExit`)."""
    if isinstance(error, Exception):
        with suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return (ValueError if isinstance(error, ValueError) else RuntimeError)(f"{type(error).__name__}: {error}")


def _die_with_parent() -> None:
    """For the one case that the parent cannot handle: it is killed outright."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
