"""`mla-core bench`, and `mla-core report`, which shows what it stored."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import mla_core as mla
from mla_core import settings
from mla_core.bench import report, results, runner, workloads
from mla_core.bench.cells import Cell, Options
from mla_core.bench.peers import Peers
from mla_core.bench.suites import SUITES
from mla_core.cli import bench_model
from mla_core.cli.values import each, new_file, one, user_path
from mla_core.formats.layouts import LAYOUTS
from mla_core.kernels.common.numerics import INTERPRETED
from mla_core.runtime import checks, devices
from mla_core.testing import older_gpu

PLOT_FORMATS = (".png", ".svg", ".pdf")
CHOICES = ("shapes", "traffic", "dtypes", "layouts", "page_sizes", "query_dtype")


def add_bench(commands: Any) -> None:
    bench = commands.add_parser(
        "bench",
        help="check and time the kernels beside their peers",
        epilog="suites:\n" + "\n".join(f"  {name:<16} {suite.about}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    bench.set_defaults(command=_bench)
    suite = each(lambda text: checks.choice("suite", text, [*SUITES, "all"]))
    bench.add_argument("suites", nargs="*", action=suite, metavar="SUITE", help="see below, or all (default: decode)")
    for option, parse, example in (
        ("--shapes", workloads.parse_shape, "heads x query tokens, such as 16x1,128x2"),
        ("--traffic", workloads.parse_traffic, "requests x context, such as 8x2k,64x8k-even,skew"),
        ("--dtypes --dtype", workloads.parse_dtype, "of the cache: bf16, fp16, fp8"),
        ("--layouts", lambda text: checks.choice("layout", text, LAYOUTS), ", ".join(LAYOUTS)),
        ("--page-sizes", _page_size, "in tokens, such as 16,64"),
    ):
        bench.add_argument(*option.split(), nargs="+", action=each(parse), metavar="LIST", help=example)
    dtype = one(workloads.parse_dtype)
    bench.add_argument("--query-dtype", type=dtype, metavar="DTYPE", help="over an fp8 cache (default: fp8)")
    bench.add_argument(
        "--peers", type=user_path, metavar="PATH", help="a folder, wheel or zip (default: installed vLLM)"
    )
    older = one(lambda text: checks.choice("GPU", text, older_gpu.OLDER))
    bench.add_argument("--as-gpu", type=older, metavar="ARCH", help="run the PTX of sm80, sm86 or sm89 on this GPU")
    bench.add_argument("--json", action="store_true", help="print JSON instead of tables")
    bench.add_argument("-o", "--output", type=new_file, metavar="FILE", help="also store the results as JSON")
    _add_plot(bench)
    bench_model.add_options(bench)


def add_report(commands: Any) -> None:
    stored = commands.add_parser("report", help="print stored results as Markdown")
    stored.set_defaults(command=_report)
    stored.add_argument("file", type=user_path, metavar="FILE", help="from bench --output or --json")
    held = each(lambda text: text.strip().lower())
    stored.add_argument("suites", nargs="*", action=held, default=(), metavar="SUITE", help="(default: all in FILE)")
    _add_plot(stored)


def _add_plot(command: argparse.ArgumentParser) -> None:
    command.add_argument("--plot", type=new_file, metavar="FILE", help="also draw a .png, .svg or .pdf")


def _bench(args: argparse.Namespace) -> None:
    bench_model.check_options(args)
    draw = _plotter(args.plot)
    device = devices.resolve("cuda" if torch.cuda.is_available() else "cpu")
    options = Options(device, Peers(device, args.peers, devices.describe(device)))
    cells = list(bench_model.cells(args, options) if args.model else _suite_cells(args, options))
    if device.type == "cpu":
        raise ValueError(f"bench needs a GPU, and torch {torch.__version__} finds none; info and report run without")

    if settings.kernels() == "torch" or INTERPRETED:
        raise ValueError("bench times compiled kernels; unset MLA_KERNELS=torch and TRITON_INTERPRET")
    if args.as_gpu:  # The peers stay this GPU's.
        older_gpu.pretend(int(args.as_gpu.removeprefix("sm")))

    def save(so_far: results.Results) -> None:
        if args.output:
            args.output.write_text(so_far.to_json() + "\n")

    with contextlib.redirect_stdout(sys.stderr):  # A peer may log.
        measured = runner.run(cells, options, save)
    print(measured.to_json() if args.json else report.render(measured))
    draw(measured)


def _suite_cells(args: argparse.Namespace, options: Options) -> Iterator[tuple[str, Cell]]:
    chosen = {name: getattr(args, name) for name in CHOICES if getattr(args, name)}
    suites = list(SUITES) if "all" in args.suites else args.suites or ["decode"]
    for name in chosen:
        if not any(name in SUITES[suite].takes for suite in suites):
            takers = ", ".join(suite for suite in SUITES if name in SUITES[suite].takes)
            raise ValueError(f"--{name.replace('_', '-')} has no effect on {', '.join(suites)}; it is for {takers}")
    for suite in suites:
        own = options._replace(**{name: chosen[name] for name in SUITES[suite].takes if name in chosen})
        yield from ((suite, cell) for cell in SUITES[suite].cells(own))


def _report(args: argparse.Namespace) -> None:
    draw = _plotter(args.plot)
    stored = results.load(args.file)
    if args.suites and "all" not in args.suites:
        held = dict.fromkeys(row.suite for row in stored.rows)
        wanted = [checks.choice(f"the suite to show from {args.file}", suite, held) for suite in args.suites]
        stored.rows = [row for row in stored.rows if row.suite in wanted]
    print(report.render(stored, markdown=True))
    draw(stored)


def _plotter(path: Path | None) -> Callable[[results.Results], None]:
    """Fails before a run, not after it."""
    if path is None:
        return lambda _: None
    checks.choice("the plot's file type", path.suffix, PLOT_FORMATS)
    try:
        from mla_core.bench import plot
    except ModuleNotFoundError as error:
        raise ValueError(f"--plot needs {error.name}: pip install matplotlib") from error
    return lambda measured: plot.draw(measured, path)


def _page_size(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"page size is {text!r}; it must be a whole number of tokens")
    return mla.CacheSpec(page_size=int(text)).page_size
