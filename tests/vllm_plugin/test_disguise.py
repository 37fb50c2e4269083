"""A Hopper GPU that poses as an older one. `test_sparse` holds such engines to transformers, and audits them."""

import functools

import pytest
import torch
import triton
import triton.language as tl

pytest.importorskip("transformers")

from rich.console import Console

from ci.engines import throughput, traffic
from ci.engines.vllm import disguise
from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.throughput import ENGINE, Server
from ci.models import seeded
from tests.vllm_plugin import sparse_engines
from tests.vllm_plugin.engines import Engine

pytestmark = [pytest.mark.slow, pytest.mark.hopper]


@pytest.mark.parametrize(
    ("capability", "extras", "refusal"),
    [
        (80, ("libraries",), "No valid attention backend"),
        (86, (), "requires DeepGEMM"),
        (89, (), "requires DeepGEMM"),
    ],
)
def test_vllm_alone_does_not_start(capability, extras, refusal, pool, tmp_path):
    engine = Engine("v3.2-experts", {"attention_backend": None}, extras=extras, poses_as=capability)
    job = sparse_engines.run, engine, sparse_engines.CHECKPOINTS[engine.checkpoint](tmp_path / "model"), tmp_path
    with pytest.raises((ValueError, RuntimeError), match=refusal):
        sparse_engines.runner(engine).run(*job, log=tmp_path / "log")


def serve_as(capability, setup, backend):
    if backend:
        disguise.pose_as(capability)
    return Server(setup, backend)


@pytest.mark.parametrize("capability", [80, 86, 89])
def test_published_widths_agree_with_vllm_on_hopper(capability, pool, tmp_path):
    """Up to 33k tokens, with no planted weights: all 64 heads of the indexer decide which 2048 keys are seen."""
    engine = ENGINE._replace(runner=ENGINE.runner._replace(prepare=None), start=functools.partial(serve_as, capability))
    model, scale = seeded.write_config(seeded.SPARSE, tmp_path / "model"), traffic.Scale(requests=4, rounds=0)
    setup = throughput.Setup(str(model), seeded.SPARSE, scale, {"long": traffic.Batch(1, 34 * traffic.K)}, {})
    comparison = throughput.Comparison(engine, setup, [throughput.DEFAULT], None, Console(width=120))
    comparison.run(tmp_path)
    gaps = comparison.results[engine.ours].gaps
    print(gaps)
    assert "32768+1024" in gaps and max(gaps.values()) <= comparison.most_gap


@triton.jit
def plant(x, FAULT: tl.constexpr):
    tile = x + tl.arange(0, 256)[:, None] * 256 + tl.arange(0, 256)
    if FAULT == "type":
        tl.store(x, tl.load(x).to(tl.float8e4nv).to(tl.float16))
    elif FAULT == "instruction":
        tl.extra.cuda.gdc_wait()
    elif FAULT == "memory":  # One operand takes 128 KiB.
        rows = x + tl.arange(0, 16)[:, None] * 256 + tl.arange(0, 256)
        tl.store(rows, tl.dot(tl.load(rows), tl.load(tile)))


def errors_of_planted_faults():
    errors, x = {}, torch.zeros(256, 256, dtype=torch.float16, device="cuda")
    for fault in ("none", "type", "instruction", "memory"):
        try:
            plant[(1,)](x, fault, num_warps=8)
        except triton.TritonError as error:
            errors[fault] = type(error).__name__
    return errors


def test_the_disguise_refuses_what_the_older_gpu_would(pool, tmp_path):
    runner = vllm_engine.RUNNER._replace(prepare=functools.partial(disguise.pose_as, 86))
    errors = runner.run(errors_of_planted_faults, log=tmp_path / "log")
    assert errors == {"type": "CompilationError", "instruction": "PTXASError", "memory": "OutOfResources"}
