"""For `mla-core info` and `bench`: whether each engine takes a model on a GPU, and with what cache and kernels.

The verdicts are the plugins' own. Each has an entry point in the group `mla_core.engines`, which needs no engine:
`advise(model, arch, layout, fp8, drafts)` returns the fields of an `Advice`.
"""

from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import NamedTuple

import torch

from mla_core import settings
from mla_core.absorbed.choice import Choice, choose_on, sharing_pays
from mla_core.checkpoint import Model
from mla_core.formats.index_keys import KEY_BYTES
from mla_core.formats.spec import CacheSpec
from mla_core.runtime import checks
from mla_core.runtime.devices import Device


class Advice(NamedTuple):
    refusals: list[str]
    flags: str
    is_known: bool  # Whether the plugin knows this architecture. Any other is judged once it is built.
    format: str  # Of the cache.
    warning: str | None = None  # Where the engine has something that may be faster.


class Serving(NamedTuple):
    """What a plugin would run in a decode step, on each rank."""

    spec: CacheSpec
    heads: int
    query_len: int
    query_dtype: torch.dtype
    shares: bool  # Whether shared prefixes are read once.
    top_k: int | None  # None for dense attention, and 0 if a sparse model's config does not say.
    choice: Choice


class Verdict(NamedTuple):
    engine: str
    advice: Advice
    serving: Serving | None  # None if there are refusals.


def verdicts(model: Model, gpu: Device, ranks: int, dtype: torch.dtype | None, drafts: int) -> list[Verdict]:
    """One for each engine. `dtype` is the cache's; a 16-bit one is the model's too."""
    checks.integer("--tp", ranks, 1)
    checks.integer("--drafts", drafts, 0)
    fp8 = model.asks_for_fp8 if dtype is None else dtype == checks.FP8
    own, model, layout = model, _in_dtype(model, dtype), settings.cache_layout()
    # Both engines spell it so. Without it, SGLang runs in float16 a model whose config names no 16-bit type.
    dtype_flag = "" if own.names_dtype and own.dtype == model.dtype else f" --dtype {model.dtype}"
    heads = model.config.get("num_attention_heads")
    if model.attention != "other" and heads % ranks:  # type: ignore[operator]
        raise ValueError(f"--tp is {ranks}; it must divide the model's {heads} heads")
    found = []
    for engine in sorted(entry_points(group="mla_core.engines"), key=lambda point: point.name, reverse=True):
        advice, serving = Advice(**engine.load()(model, gpu.arch, layout, fp8, drafts)), None
        advice = advice._replace(flags=advice.flags + dtype_flag)
        try:
            serving = None if advice.refusals else _serving(model, advice.format, gpu, ranks, fp8, drafts)
        except ValueError as error:
            advice.refusals.append(f"the kernels do not take its cache: {error}")
        found.append(Verdict(engine.name, advice, serving))
    return found


def facts(model: Model, gpu: Device, ranks: int, dtype: torch.dtype | None, drafts: int) -> Iterator[tuple[str, str]]:
    """The verdicts, as lines for people."""
    yield "model", f"{model.architecture} in {_in_dtype(model, dtype).dtype}"
    if model.asks_for_fp8 and dtype is None:
        yield "  note", "its quantisation asks for an FP8 cache, so that is assumed"
    elif model.asks_for_fp8 and dtype != checks.FP8:
        yield "  warning", "its quantisation asks for an FP8 cache: name the 16-bit type with --kv-cache-dtype"
    if drafts and not any(model.config.get(key) for key in ("num_nextn_predict_layers", "dspark_block_size")):
        yield "  warning", "num_nextn_predict_layers is 0 or absent, so it may need a drafter from another checkpoint"
    for engine, advice, serving in verdicts(model, gpu, ranks, dtype, drafts):
        if serving is None:
            yield engine, f"refuses it: {'; '.join(advice.refusals)}"
            continue
        spec, choice = serving.spec, serving.choice
        indexer = f", and {KEY_BYTES} more in each that has an indexer" * (serving.top_k is not None)
        yield engine, "takes it" if advice.is_known else "may take it: only the built model can tell"
        yield "  flags", advice.flags
        unit = "token of the window and compressed entry" if model.attention == "compressed" else "token"
        size = spec.stored_width * spec.dtype.itemsize
        yield "  cache", f"{size} bytes a {unit} on every rank, in each MLA layer{indexer}"
        yield "  kernels", f"{choice.family}, for {serving.heads} heads ({choice.config})"
        yield from (("  warning", warning) for warning in (choice.warning, advice.warning) if warning)


def _in_dtype(model: Model, dtype: torch.dtype | None) -> Model:
    return model if dtype in (None, checks.FP8) else model._replace(dtype=str(dtype).removeprefix("torch."))


def _serving(model: Model, format: str, gpu: Device, ranks: int, fp8: bool, drafts: int) -> Serving:
    config, dtype, is_sparse = model.config, getattr(torch, model.dtype), model.attention != "mla"
    latent, rope = (512, 0) if model.attention == "compressed" else (config["kv_lora_rank"], config["qk_rope_head_dim"])
    heads, stored = config["num_attention_heads"] // ranks, checks.FP8 if fp8 or format != "uniform" else dtype
    spec = CacheSpec(settings.page_size() or 64, latent, rope, stored, settings.cache_layout(), format)
    query_dtype = checks.FP8 if spec.takes_scale and settings.fp8_query() else dtype
    shape = (spec, heads, 1 + drafts, query_dtype)
    # Both engines have a prefix cache by default.
    shares = settings.share_prefixes() and not is_sparse and sharing_pays(*shape)
    choice = choose_on(gpu, *shape, batch_invariant=False, sparse=is_sparse, share_prefixes=shares)
    return Serving(*shape, shares, (config.get("index_topk") or 0) if is_sparse else None, choice)
