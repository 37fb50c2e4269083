"""Holds `mla-core info MODEL` to what a started engine did. SGLang's tests use it too."""

import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import torch

from mla_core import advice, checkpoint, settings
from mla_core.runtime import devices
from mla_core.runtime.checks import FP8
from mla_core.testing.offline import GPUS
from mla_core.testing.older_gpu import OLDER

ON_GPU = torch.cuda.is_available()
# `info` has no option for these. They change the kernels' tiles.
OTHER_TILES = {
    "VLLM_BATCH_INVARIANT",
    "enable_deterministic_inference",
    "decode_context_parallel_size",
    "dcp_size",
    "speculative_adaptive",
    "disaggregation_mode",
}
# Nor for these, which are a sparse model's other formats in vLLM.
OTHER_FORMATS = ("fp8_e4m3", "nvfp4_ds_mla")


def ask(engine, model, variables, gpu=GPUS["sm90"], ranks=1, dtype=None, drafts=0):
    """The variables stay out of the environment, from which other threads start engines."""
    with mock.patch.object(settings.knobs, "getenv", (os.environ | variables).get):
        verdicts = advice.verdicts(checkpoint.read_model(model), gpu, ranks, dtype, drafts)
    return next(verdict for verdict in verdicts if verdict.engine == engine)


def assert_refuses(engine, model, changes, variables, error, **options):
    """`info` refuses the model with those changes to its config, and its first reason is in the engine's `error`."""
    with tempfile.NamedTemporaryFile("w") as config:
        print(json.dumps(json.loads((model / "config.json").read_text()) | changes), file=config, flush=True)
        reasons = ask(engine, Path(config.name), variables, **options).advice.refusals
    assert reasons and reasons[0] in error


def assert_agrees(engine, model, options, variables, log, token_bytes=None, poses_as=None):
    """`info` takes the model, and names the heads, the cache and the kernels that start-up wrote into `log`.

    `engine` is "vLLM" or "SGLang", and `options` are in its own words. `token_bytes` has those of each of its caches.
    """
    gpu = devices.describe(devices.resolve("cuda")) if ON_GPU else GPUS["sm90"]
    if poses_as:
        gpu = OLDER[f"sm{poses_as}"]._replace(processors=gpu.processors)
    cache_dtype, page_size = options.get("kv_cache_dtype", ""), options.get("block_size") or options.get("page_size")
    variables = variables | ({"MLA_PAGE_SIZE": str(page_size)} if page_size else {})
    ranks = options.get("tensor_parallel_size") or options.get("tp_size", 1) // options.get("attn_dp_size", 1)
    drafts = options.get("speculative_config", {}).get("num_speculative_tokens")
    drafts = drafts or options.get("speculative_num_draft_tokens", 1) - 1
    _, answer, told = ask(engine, model, variables, gpu, ranks, FP8 if "fp8" in cache_dtype else None, drafts)
    assert answer.refusals == []

    spec, text = told.spec, log.read_text(errors="replace")
    shards = options.get("decode_context_parallel_size") or options.get("dcp_size", 1)  # Each attends for all of them.
    wanted = [rf"\b{told.choice.family} kernels \(", rf"\b{told.heads * shards} heads,"]
    if not (engine == "vLLM" and told.top_k is not None and cache_dtype in OTHER_FORMATS):
        in_float32 = not (ON_GPU or spec.is_fp8 or "dtype" in options)  # As the engines run on a CPU.
        wanted.append(rf"(?<!query) in ({torch.float32 if in_float32 else spec.dtype}|{spec.format})[,;]")
        assert token_bytes in (None, {spec.stored_width * (4 if in_float32 else spec.dtype.itemsize)})
        is_usual = OTHER_TILES.isdisjoint(options | variables) and options.get("enable_prefix_caching", True)
        has_own_pages = {*re.findall(r"pages of (\d+) in torch", text)} - {str(spec.page_size)}  # A hybrid model may.
        if ON_GPU and is_usual and not has_own_pages:
            wanted.append(re.escape(f"{told.choice.config}): "))
    lines = [line for line in text.splitlines() if " kernels (" in line]
    assert any(all(re.search(part, line) for part in wanted) for line in lines), (wanted, lines)
