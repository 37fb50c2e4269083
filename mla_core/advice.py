"""Answers `mla-core info MODEL`: whether each engine takes a model on a GPU, and with what cache and kernels.

The verdicts are the plugins' own. Each has an entry point in the group `mla_core.engines`, which needs no engine:
`advise(model, arch, layout, fp8, drafts)` returns the fields of an `Advice`.
"""

import json
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mla_core import settings
from mla_core.absorbed.choice import choose_on, sharing_pays
from mla_core.formats.index_keys import KEY_BYTES
from mla_core.formats.spec import CacheSpec
from mla_core.layer.section import Section
from mla_core.runtime import checks
from mla_core.runtime.devices import Device

NESTS = ("text_config", "language_config", "llm_config")  # Where a model with images keeps its language model.


class Model(NamedTuple):
    architecture: str
    attention: str  # "mla", "sparse", "compressed" or "other"
    dtype: str  # That of its activations on a GPU.
    config: Mapping[str, Any]  # The language model's.


class Advice(NamedTuple):
    refusals: list[str]
    flags: str
    is_known: bool  # Whether the plugin knows this architecture. Any other is judged once it is built.
    format: str  # Of the cache.


def read_model(path: Path) -> Model:
    """From a checkpoint's folder, or its `config.json`."""
    file = path / "config.json" if path.is_dir() else path
    try:
        whole = Section("config", json.loads(file.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error
    text = whole.section(nest) if (nest := whole.spelling(*NESTS)) in whole else whole
    if not (names := whole.entries("architectures") or text.entries("architectures")):
        raise ValueError(f"{file} has no 'architectures', by which the engines choose a model's class")
    if "compress_ratios" in text or any("compressed" in str(kind) for kind in text.entries("layer_types")):
        attention = "compressed"
    elif "kv_lora_rank" not in text:
        attention = "other"
    else:
        attention = "sparse" if "index_topk" in text or "dsa_config" in text else "mla"
        text.size("kv_lora_rank"), text.size("qk_rope_head_dim", least=0), text.size("num_attention_heads")
        if "index_topk" in text:
            text.size("index_topk")
    dtypes = [section.values[key] for section in (text, whole) for key in ("dtype", "torch_dtype") if key in section]
    is_half = bool(dtypes) and str(dtypes[0]).strip().lower().removeprefix("torch.") in ("float16", "half")
    return Model(str(names[0]).strip(), attention, "float16" if is_half else "bfloat16", text.values)


def facts(model: Model, gpu: Device, ranks: int, dtype: torch.dtype | None, drafts: int) -> Iterator[tuple[str, str]]:
    """Lines for people. `dtype` is the cache's; a 16-bit one is the model's too."""
    checks.integer("--tp", ranks, 1)
    checks.integer("--drafts", drafts, 0)
    fp8, layout = dtype == checks.FP8, settings.cache_layout()
    if dtype is not None and not fp8:
        model = model._replace(dtype=str(dtype).removeprefix("torch."))
    heads = model.config.get("num_attention_heads")
    if model.attention in ("mla", "sparse") and heads % ranks:  # type: ignore[operator]
        raise ValueError(f"--tp is {ranks}; it must divide the model's {heads} heads")
    yield "model", f"{model.architecture} in {model.dtype}"
    for engine in sorted(entry_points(group="mla_core.engines"), key=lambda point: point.name, reverse=True):
        advice = Advice(**engine.load()(model, gpu.arch, layout, fp8, drafts))
        try:
            details = [] if advice.refusals else [*_serving(model, advice, gpu, ranks, fp8, drafts)]
        except ValueError as error:
            advice.refusals.append(f"the kernels do not take its cache: {error}")
        if advice.refusals:
            yield engine.name, f"refuses it: {'; '.join(advice.refusals)}"
        else:
            yield engine.name, "takes it" if advice.is_known else "may take it: only the built model can tell"
            yield from details


def _serving(
    model: Model, advice: Advice, gpu: Device, ranks: int, fp8: bool, drafts: int
) -> Iterator[tuple[str, str]]:
    config, dtype, is_sparse = model.config, getattr(torch, model.dtype), model.attention == "sparse"
    widths, heads = (config["kv_lora_rank"], config["qk_rope_head_dim"]), config["num_attention_heads"] // ranks
    spec = CacheSpec(
        settings.page_size() or 64, *widths, checks.FP8 if fp8 else dtype, settings.cache_layout(), advice.format
    )
    query_dtype = checks.FP8 if spec.takes_scale and settings.fp8_query() else dtype
    shape = (spec, heads, 1 + drafts, query_dtype)
    shares = settings.share_prefixes() and sharing_pays(*shape)  # Both engines have a prefix cache by default.
    choice = choose_on(gpu, *shape, batch_invariant=False, sparse=is_sparse, share_prefixes=shares)
    indexer = f", and {KEY_BYTES} more in each that has an indexer" * is_sparse
    yield "  flags", advice.flags
    yield (
        "  cache",
        f"{spec.stored_width * spec.dtype.itemsize} bytes a token on every rank, in each MLA layer{indexer}",
    )
    yield "  kernels", f"{choice.family}, for {heads} heads ({choice.config})"
    if choice.warning:
        yield "  warning", choice.warning
