"""`mla-core check`."""

import argparse
import contextlib
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import mla_core as mla
from mla_core.bench import runner
from mla_core.cli.facts import hardware, print_facts
from mla_core.cli.values import each
from mla_core.kernels.common.numerics import INTERPRETED
from mla_core.runtime import checks, devices
from mla_core.testing import features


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
    with _exiting_on_signals(), contextlib.closing(features.check(chosen, device)) as outcomes:
        for outcome in outcomes:
            print(f"{outcome.feature:<16} {'FAIL' if outcome.failure else 'pass'} {outcome.seconds:4.0f} s", flush=True)
            failed += [outcome] if outcome.failure else []
    for outcome in failed:
        print(f"\n--- mla-core check {outcome.feature}\n{outcome.failure}")
    if failed:
        print(f"\n{len(failed)} of {len(chosen)} failed. Please paste all of this output into a bug report.")
        sys.exit(1)
    print(f"\n{len(chosen)} of {len(chosen)} passed.")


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
