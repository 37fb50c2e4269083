"""The `mla-core` command."""

import argparse
import contextlib
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import mla_core as mla
from mla_core import advice, settings
from mla_core.absorbed.choice import choose_on
from mla_core.bench import report, results, runner, workloads
from mla_core.bench.cells import Cell, Options
from mla_core.bench.peers import Peers
from mla_core.bench.suites import SUITES
from mla_core.formats.layouts import LAYOUTS
from mla_core.formats.tokens import FORMATS
from mla_core.kernels.common.numerics import INTERPRETED
from mla_core.runtime import checks, devices
from mla_core.testing import features
from mla_core.testing.offline import GPUS

PLOT_FORMATS = (".png", ".svg", ".pdf")
CHOICES = ("shapes", "traffic", "dtypes", "layouts", "page_sizes", "query_dtype")
_NO_GPU = "CPU (no GPU found; --gpu h100 shows what would run on one)"
_SIBLINGS = (
    GPUS["sm90"]._replace(name="H200"),
    GPUS["sm90"]._replace(name="H800"),
    GPUS["sm90"]._replace(name="H20", processors=78),
    GPUS["sm89"]._replace(name="RTX 4090", processors=128),
    GPUS["sm89"]._replace(name="A40", arch="sm86", processors=84),
)
_GPUS = {gpu.name.lower().replace(" ", ""): gpu for gpu in (*GPUS.values(), *_SIBLINGS)}
# The options of `info` that need a model, and those that describe a shape in its place.
_OF_A_MODEL = ("tp", "drafts")
_OF_A_SHAPE = (
    "shape",
    "format",
    "query_dtype",
    "layout",
    "page_size",
    "latent_dim",
    "rope_dim",
    "sparse",
    "batch_invariant",
)


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        args.command(args)
    except (ValueError, TypeError, OSError, runner.WrongResult, torch.OutOfMemoryError) as error:
        print(f"mla-core: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _info(args: argparse.Namespace) -> None:
    defaults = _parser().parse_args(["info"])
    for name in _OF_A_SHAPE if args.model else _OF_A_MODEL:
        if getattr(args, name) != getattr(defaults, name):
            raise ValueError(f"--{name.replace('_', '-')} {'does not go with' if args.model else 'needs'} MODEL")
    if args.model:
        _model_info(args)
    else:
        _shape_info(args)


def _model_info(args: argparse.Namespace) -> None:
    model = advice.read_model(args.model)
    if not (args.gpu or torch.cuda.is_available()):
        raise ValueError(f"torch {torch.__version__} finds no GPU; name one, as with --gpu h100")
    gpu = args.gpu or devices.describe(devices.resolve("cuda"))
    _print_facts([("device", _hardware(gpu)), *advice.facts(model, gpu, args.tp, args.dtype, args.drafts)])


def _shape_info(args: argparse.Namespace) -> None:
    dtype = args.dtype or (torch.bfloat16 if args.format == "uniform" else checks.FP8)
    usual_rope_dim = FORMATS[args.format].requires.get("rope_dim", (64,))[-1]
    rope_dim = usual_rope_dim if args.rope_dim is None else args.rope_dim
    spec = mla.CacheSpec(args.page_size, args.latent_dim, rope_dim, dtype, args.layout, args.format)
    device = devices.resolve("cuda" if torch.cuda.is_available() else "cpu")
    described = args.gpu or devices.describe(device)
    query_dtype = args.query_dtype or spec.query_dtype
    heads, query_len = args.shape
    choice = choose_on(described, spec, heads, query_len, query_dtype, args.batch_invariant, args.sparse)
    stored = spec.format if spec.is_packed else workloads.DTYPE_NAMES[spec.dtype]
    facts = {
        "device": _NO_GPU if described.arch == "cpu" else _hardware(described) + " by --gpu" * bool(args.gpu),
        "MLA_KERNELS": settings.kernels(),
        "cache": f"{stored}, {spec.latent_dim} + {spec.rope_dim} wide, {spec.layout} pages of {spec.page_size}",
        "query": f"{workloads.DTYPE_NAMES[query_dtype]}, {args.shape} (heads x tokens)",
        "sparse" if args.sparse else "decode": f"{choice.family} kernels ({choice.config})",
        "why": choice.reason,
        "warning": choice.warning,
    }
    _print_facts((runner.versions() | facts).items())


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
    facts = {"device": _hardware(described), "kernels": family + ", interpreted" * bool(INTERPRETED)}
    _print_facts((runner.versions() | {"system": platform.platform()} | facts).items())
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


def _hardware(device: devices.Device) -> str:
    shared = f"{device.shared_bytes // 1024} KB shared memory"
    return f"{device.name} ({device.arch}, {device.processors} processors, {shared})"


def _print_facts(facts: Iterable[tuple[str, str | None]]) -> None:
    for name, fact in facts:
        if fact:
            print(f"{name:<12} {fact}")


def _bench(args: argparse.Namespace) -> None:
    chosen = {name: getattr(args, name) for name in CHOICES if getattr(args, name)}
    suites = list(SUITES) if "all" in args.suites else args.suites or ["decode"]
    for name in chosen:
        if not any(name in SUITES[suite].takes for suite in suites):
            takers = ", ".join(suite for suite in SUITES if name in SUITES[suite].takes)
            raise ValueError(f"--{name.replace('_', '-')} has no effect on {', '.join(suites)}; it is for {takers}")
    draw = _plotter(args.plot)
    device = devices.resolve("cuda" if torch.cuda.is_available() else "cpu")
    options = Options(device, Peers(device, args.peers))
    cells: list[tuple[str, Cell]] = []
    for suite in suites:
        own = options._replace(**{name: chosen[name] for name in SUITES[suite].takes if name in chosen})
        cells += [(suite, cell) for cell in SUITES[suite].cells(own)]
    if device.type == "cpu":
        raise ValueError(f"bench needs a GPU, and torch {torch.__version__} finds none; info and report run without")

    if settings.kernels() == "torch" or INTERPRETED:
        raise ValueError("bench times compiled kernels; unset MLA_KERNELS=torch and TRITON_INTERPRET")

    def save(so_far: results.Results) -> None:
        if args.output:
            args.output.write_text(so_far.to_json() + "\n")

    with contextlib.redirect_stdout(sys.stderr):  # A peer may log.
        measured = runner.run(cells, options, save)
    print(measured.to_json() if args.json else report.render(measured))
    draw(measured)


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mla-core", description="Multi-head Latent Attention kernels in Triton.")
    parser.add_argument("--version", action="version", version=f"mla-core {mla.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{info,check,bench,report}")
    dtype, shape = _one(workloads.parse_dtype), _one(workloads.parse_shape)

    info = commands.add_parser("info", help="whether the engines take a model, or the kernels chosen for a shape")
    info.set_defaults(command=_info)
    info.add_argument("model", nargs="?", type=_path, metavar="MODEL", help="a checkpoint's folder, or its config.json")
    info.add_argument("--tp", type=int, default=1, help="with MODEL: tensor-parallel ranks (1)")
    info.add_argument("--drafts", type=int, default=0, help="with MODEL: draft tokens a step, from its own layer (0)")
    info.add_argument("--shape", type=shape, default="16x1", help="heads on this rank x query tokens (16x1)")
    info.add_argument("--dtype", type=dtype, help="of the cache: bf16 (default), fp16 or fp8")
    token_format = _one(lambda text: checks.choice("format", text, FORMATS))
    info.add_argument("--format", type=token_format, default="uniform", help=f"{', '.join(FORMATS)} (uniform)")
    info.add_argument("--query-dtype", type=dtype, help="over an fp8 cache (default: the cache's)")
    info.add_argument("--layout", default="plain", help="plain (default), segmented or shuffled")
    info.add_argument("--page-size", type=int, default=64, help="in tokens (64)")
    info.add_argument("--latent-dim", type=int, default=512, help="(512)")
    info.add_argument("--rope-dim", type=int, help="(64, or 0 in a format that has no rope part)")
    info.add_argument("--sparse", action="store_true", help="answer for sparse attention")
    info.add_argument("--batch-invariant", action="store_true", help="answer for batch-invariant decode")
    info.add_argument("--gpu", type=_one(_gpu), help=f"answer for another GPU than this one: {', '.join(_GPUS)}")

    check = commands.add_parser("check", help="test each feature on this GPU, in about a minute")
    check.set_defaults(command=_check)
    names = ", ".join(features.FEATURES)
    feature = _each(lambda text: checks.choice("feature", text.replace("_", "-"), features.FEATURES))
    check.add_argument("features", nargs="*", action=feature, metavar="FEATURE", help=f"{names} (default: all)")
    check.add_argument("--device", default="cuda", help="such as cuda:1 (default: the first GPU)")

    bench = commands.add_parser(
        "bench",
        help="check and time the kernels beside their peers",
        epilog="suites:\n" + "\n".join(f"  {name:<12} {suite.about}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    bench.set_defaults(command=_bench)
    suite = _each(lambda text: checks.choice("suite", text, [*SUITES, "all"]))
    bench.add_argument("suites", nargs="*", action=suite, metavar="SUITE", help="see below, or all (default: decode)")
    for option, parse, example in (
        ("--shapes", workloads.parse_shape, "heads x query tokens, such as 16x1,128x2"),
        ("--traffic", workloads.parse_traffic, "requests x context, such as 8x2k,64x8k-even,skew"),
        ("--dtypes", workloads.parse_dtype, "of the cache: bf16, fp16, fp8"),
        ("--layouts", lambda text: checks.choice("layout", text, LAYOUTS), ", ".join(LAYOUTS)),
        ("--page-sizes", _page_size, "in tokens, such as 16,64"),
    ):
        bench.add_argument(option, nargs="+", action=_each(parse), metavar="LIST", help=example)
    bench.add_argument("--query-dtype", type=dtype, metavar="DTYPE", help="over an fp8 cache (default: fp8)")
    bench.add_argument("--peers", type=_path, metavar="PATH", help="a folder, wheel or zip (default: installed vLLM)")
    bench.add_argument("--json", action="store_true", help="print JSON instead of tables")
    bench.add_argument("-o", "--output", type=_new_file, metavar="FILE", help="also store the results as JSON")

    stored = commands.add_parser("report", help="print stored results as Markdown")
    stored.set_defaults(command=_report)
    stored.add_argument("file", type=_path, metavar="FILE", help="from bench --output or --json")
    held = _each(str.strip)
    stored.add_argument("suites", nargs="*", action=held, default=(), metavar="SUITE", help="(default: all in FILE)")
    for command in (bench, stored):
        command.add_argument("--plot", type=_new_file, metavar="FILE", help="also draw a .png, .svg or .pdf")
    return parser


def _one(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keeps the message of a ValueError, which argparse would replace with its own."""

    def parse_one(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error

    return parse_one


def _each(parse: Callable[[str], Any]) -> type[argparse.Action]:
    """A list, whether its items are parted by commas or spaces or come with repeats of the option."""

    class Each(argparse.Action):
        def __call__(self, parser: Any, args: argparse.Namespace, values: Any, option: str | None = None) -> None:
            texts = [text for value in values for text in value.split(",") if text.strip()] or values
            try:
                items = [*(getattr(args, self.dest) or ()), *map(parse, texts)]
            except ValueError as error:
                raise argparse.ArgumentError(self, str(error)) from error
            setattr(args, self.dest, list(dict.fromkeys(items)))

    return Each


def _gpu(text: str) -> devices.Device:
    known = _GPUS | GPUS
    return known[checks.choice("gpu", text.replace(" ", ""), known)]


def _page_size(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"page size is {text!r}; it must be a whole number of tokens")
    return mla.CacheSpec(page_size=int(text)).page_size


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _new_file(text: str) -> Path:
    path = _path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path
