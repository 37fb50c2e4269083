"""`mla-core bench --model`: turns a checkpoint and a load into the races that its plugins would run."""

import argparse
from collections.abc import Iterator

import torch

from mla_core import advice, checkpoint
from mla_core.bench import deepseek_v4, workloads
from mla_core.bench import model as races
from mla_core.bench.cells import Cell, Options
from mla_core.cli.values import one, user_path
from mla_core.runtime import checks, devices
from mla_core.testing.offline import GPUS

DEFAULTS = {"tp": 1, "drafts": 0, "engine": None, "batch": 64, "context": 8192, "shared": 0}
# The options that a model's race settles, and what to do instead.
SETTLED = {
    "shapes": "the shape follows from --tp and --drafts",
    "traffic": "use --batch, --context and --shared",
    "layouts": "as in an engine, set MLA_CACHE_LAYOUT",
    "page_sizes": "as in an engine, set MLA_PAGE_SIZE",
    "query_dtype": "as in an engine, set MLA_FP8_QUERY",
    "as_gpu": "the engines' kernels run only as this GPU; give it with a suite",
}


def add_options(bench: argparse.ArgumentParser) -> None:
    add = bench.add_argument_group("one model against its engine's default kernel, in place of a suite").add_argument
    count = one(workloads.parse_count)
    add("--model", type=user_path, help="a checkpoint's folder, or its config.json; --dtype is its cache's")
    add("--tp", type=int, help="tensor-parallel ranks (1)")
    add("--drafts", type=int, help="draft tokens a step (0)")
    add("--engine", help="vllm or sglang (default: each that takes the model)")
    add("--batch", type=count, metavar="N", help="requests (64)")
    add("--context", type=count, metavar="TOKENS", help="of each request, such as 32k or 32768 (8k)")
    add("--shared", type=count, metavar="TOKENS", help="how much of the context is a prefix of all requests (0)")


def check_options(args: argparse.Namespace) -> None:
    """Refuses options that would have no effect."""
    if args.model is None:
        for name in DEFAULTS:
            if getattr(args, name) is not None:
                raise ValueError(f"--{name} needs --model")
        return
    if args.suites:
        raise ValueError(f"the suite {args.suites[0]} does not go with --model, which times the model's own decode")
    for name, instead in SETTLED.items():
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} does not go with --model; {instead}")


def cells(given: argparse.Namespace, options: Options) -> Iterator[tuple[str, Cell]]:
    args = argparse.Namespace(**vars(given) | {name: DEFAULTS[name] for name in DEFAULTS if vars(given)[name] is None})
    traffic = workloads.even_traffic(args.batch, args.context, args.shared)
    checks.integer("--drafts", args.drafts, 0, workloads.MAX_QUERY_LEN - 1)
    if args.context <= args.drafts:
        raise ValueError(f"--context is {args.context}; it must hold the step's {1 + args.drafts} new tokens")
    model = checkpoint.read_model(args.model)
    if model.attention == "other":
        raise ValueError(f"{model.architecture} is no MLA model: its config has no 'kv_lora_rank'")
    layers = _compressed_layers(model, args) if model.attention == "compressed" else [None]
    # Without a GPU nothing will run, but faults in the input are still named first.
    gpu = GPUS["sm90"] if options.device.type == "cpu" else devices.describe(options.device)
    for dtype in args.dtypes or [None]:
        for serving, engines in _servings(model, gpu, dtype, args, options).items():
            if serving.top_k is not None:
                checks.integer("the model's index_topk", serving.top_k, 1)
            shape = workloads.Shape(serving.heads, serving.query_len)
            case = workloads.Case(shape, traffic, serving.spec, serving.query_dtype)
            race = races.Race(f"{model.architecture}, tp {args.tp}", engines, case, serving.shares, serving.top_k)
            yield from ((races.SUITE, races.cell(race._replace(layer=layer), gpu, options)) for layer in layers)


def _compressed_layers(model: checkpoint.Model, args: argparse.Namespace) -> list[deepseek_v4.Layer | None]:
    """One of each kind that has a compressed cache."""
    if args.shared:
        raise ValueError(f"--shared has no effect on {model.architecture}, whose tokens each list their own keys")
    checks.integer(f"--context, for {model.architecture},", args.context, deepseek_v4.WINDOW + args.drafts + 1)
    ratios = sorted(set(model.config["compress_ratios"]) - {0})
    if not ratios or any(deepseek_v4.BLOCK % ratio for ratio in ratios):
        raise ValueError(f"the model's compress_ratios are {ratios}; they must be divisors of {deepseek_v4.BLOCK}")
    return [deepseek_v4.layer_of(ratio, model.config.get("index_topk", 0), args.context) for ratio in ratios]


def _servings(
    model: checkpoint.Model, gpu: devices.Device, dtype: torch.dtype | None, args: argparse.Namespace, options: Options
) -> dict[advice.Serving, list[str]]:
    """Each way in which the model would be served, with the engines whose plugins would do so."""
    verdicts = {verdict.engine.lower(): verdict for verdict in advice.verdicts(model, gpu, args.tp, dtype, args.drafts)}
    if not verdicts:
        raise ValueError("no plugin is registered to say how the model would be served; install mla-core with pip")
    asked = verdicts.values() if args.engine is None else [verdicts[checks.choice("--engine", args.engine, verdicts)]]
    cache = f" with --dtype {workloads.DTYPE_NAMES[dtype]}" if dtype else ""
    servings: dict[advice.Serving, list[str]] = {}
    refusals = []
    for engine, answer, serving in asked:
        if serving:
            servings.setdefault(serving, []).append(engine)
        else:
            refusals.append(f"The {engine} plugin refuses the model{cache}: {'; '.join(answer.refusals)}.")
            options.peers.note(refusals[-1])
    if not servings:
        raise ValueError(f"there is nothing to time. {' '.join(refusals)}")
    return servings
