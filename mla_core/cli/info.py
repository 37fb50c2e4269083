"""`mla-core info`."""

import argparse
from functools import partial
from typing import Any

import torch

import mla_core as mla
from mla_core import advice, checkpoint, settings
from mla_core.absorbed.choice import choose_on
from mla_core.bench import runner, workloads
from mla_core.cli.facts import hardware, print_facts
from mla_core.cli.values import one, user_path
from mla_core.formats.tokens import FORMATS
from mla_core.runtime import checks, devices
from mla_core.testing.offline import GPUS

_NO_GPU = "CPU (no GPU found; --gpu h100 shows what would run on one)"
_SIBLINGS = (
    GPUS["sm90"]._replace(name="H200"),
    GPUS["sm90"]._replace(name="H800"),
    GPUS["sm90"]._replace(name="H20", processors=78),
    GPUS["sm89"]._replace(name="RTX 4090", processors=128),
    devices.A40,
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


def add_info(commands: Any) -> None:
    dtype, shape = one(workloads.parse_dtype), one(workloads.parse_shape)

    info = commands.add_parser("info", help="whether the engines take a model, or the kernels chosen for a shape")
    info.set_defaults(command=partial(_info, info))
    info.add_argument(
        "model", nargs="?", type=user_path, metavar="MODEL", help="a checkpoint's folder, or its config.json"
    )
    info.add_argument("--tp", type=int, default=1, help="with MODEL: tensor-parallel ranks (1)")
    info.add_argument("--drafts", type=int, default=0, help="with MODEL: draft tokens a step, from its own layer (0)")
    info.add_argument("--shape", type=shape, default="16x1", help="heads on this rank x query tokens (16x1)")
    info.add_argument("--dtype", type=dtype, help="of the cache: bf16 (default), fp16 or fp8")
    token_format = one(lambda text: checks.choice("format", text, FORMATS))
    info.add_argument("--format", type=token_format, default="uniform", help=f"{', '.join(FORMATS)} (uniform)")
    info.add_argument("--query-dtype", type=dtype, help="over an fp8 cache (default: the cache's)")
    info.add_argument("--layout", default="plain", help="plain (default), segmented or shuffled")
    info.add_argument("--page-size", type=int, default=64, help="in tokens (64)")
    info.add_argument("--latent-dim", type=int, default=512, help="(512)")
    info.add_argument("--rope-dim", type=int, help="(64, or 0 in a format that has no rope part)")
    info.add_argument("--sparse", action="store_true", help="answer for sparse attention")
    info.add_argument("--batch-invariant", action="store_true", help="answer for batch-invariant decode")
    info.add_argument("--gpu", type=one(_gpu), help=f"answer for another GPU than this one: {', '.join(_GPUS)}")


def _info(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    defaults = parser.parse_args([])
    for name in _OF_A_SHAPE if args.model else _OF_A_MODEL:
        if getattr(args, name) != getattr(defaults, name):
            raise ValueError(f"--{name.replace('_', '-')} {'does not go with' if args.model else 'needs'} MODEL")
    if args.model:
        _model_info(args)
    else:
        _shape_info(args)


def _model_info(args: argparse.Namespace) -> None:
    model = checkpoint.read_model(args.model)
    if not (args.gpu or torch.cuda.is_available()):
        raise ValueError(f"torch {torch.__version__} finds no GPU; name one, as with --gpu h100")
    gpu = args.gpu or devices.describe(devices.resolve("cuda"))
    print_facts([("device", hardware(gpu)), *advice.facts(model, gpu, args.tp, args.dtype, args.drafts)])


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
    stored = workloads.stored_as(spec)
    facts = {
        "device": _NO_GPU if described.arch == "cpu" else hardware(described) + " by --gpu" * bool(args.gpu),
        "MLA_KERNELS": settings.kernels(),
        "cache": f"{stored}, {spec.latent_dim} + {spec.rope_dim} wide, {spec.layout} pages of {spec.page_size}",
        "query": f"{workloads.DTYPE_NAMES[query_dtype]}, {args.shape} (heads x tokens)",
        "sparse" if args.sparse else "decode": f"{choice.family} kernels ({choice.config})",
        "why": choice.reason,
        "warning": choice.warning,
    }
    print_facts((runner.versions() | facts).items())


def _gpu(text: str) -> devices.Device:
    known = _GPUS | GPUS
    return known[checks.choice("gpu", text.replace(" ", ""), known)]
