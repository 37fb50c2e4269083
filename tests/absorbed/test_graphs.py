"""What an engine does with CUDA graphs, and what it needs of compilation."""

import pytest
import torch
import triton

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase
from mla_core.testing.measures import same_bits
from mla_core.testing.plans import read_pieces

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]


def capture(run):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    return graph, result


def test_replay_follows_lengths_that_grow_from_one(device):
    case = DecodeCase(mla.CacheSpec(dtype=FP8), 12, [100_000], 1, device)
    case.kv_lens.fill_(1)
    step = case.build()
    graph, replayed = capture(lambda: case.decode(step))
    for length in (2, 50, 64, 65, 1000, 100_000):
        case.kv_lens.fill_(length)
        step = case.build()
        graph.replay()
        assert all(map(same_bits, replayed, case.decode(step)))
        case.verify(*replayed)
    assert sum(map(bool, read_pieces(step))) > 0.95 * case.builder.config.workers


@pytest.mark.parametrize(
    ("heads", "dtype", "options"),
    [
        *((heads, dtype, {}) for heads in (16, 128) for dtype in (torch.bfloat16, FP8)),
        (16, torch.bfloat16, {"tree": True, "shard": mla.Shard(1, 3, 16)}),
    ],
)
def test_replay_after_a_build_with_shorter_queries(heads, dtype, options, device):
    case = DecodeCase(mla.CacheSpec(dtype=dtype), heads, [900, 70, 3000], 4, device, **options)
    step = case.build()
    graph, replayed = capture(lambda: case.decode(step))
    for starts, longest in (([0, 1, 2, 3], 1), ([0, 2, 2, 3], 2), ([0, 4, 5, 8], 4)):
        case.query_starts.copy_(torch.tensor(starts))
        case.build(max_query_len=longest)
        graph.replay()
        case.verify(*replayed)


def test_layers_that_follow_each_other_do_not_overtake(device):
    """Kernels start before their predecessor ends. Each layer here reads and overwrites what the last one left."""
    case = DecodeCase(mla.CacheSpec(), 64, [3000, 70, 9000], 1, device)
    buffers = [case.q.clone(), case.q.clone()]

    def layers(between):
        for buffer in buffers:
            buffer.copy_(case.q)
        step = case.build()
        for layer in range(16):
            q, out = buffers[layer % 2], buffers[1 - layer % 2][..., :512]
            mla.decode(q, case.cache, step, scale=case.scale, out=out, workspace=case.workspace)
            between()
        return buffers[0].clone()

    want = layers(torch.cuda.synchronize)
    graph, replayed = capture(lambda: layers(lambda: None))
    for _ in range(50):
        graph.replay()
        assert same_bits(replayed, want)


def test_no_sync(device):
    case = DecodeCase(mla.CacheSpec(), 16, [19, 300], 1, device)
    case.decode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = case.decode()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    case.verify(*result)


def test_nothing_compiles_after_the_first_step(device, monkeypatch):
    case = DecodeCase(mla.CacheSpec(), 16, [70] * 256, 1, device)
    compiled = []
    for size in (3, *range(1, 257)):
        table = case.page_table[-size:, : 2 + size % 2].contiguous()
        step = case.builder.build(table, case.kv_lens[-size:], case.query_starts[: size + 1], 1)
        mla.decode(case.q[:size], case.cache, step, scale=case.scale)
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    assert not compiled
