"""Times the core's attention beside that of vLLM's Hopper layer for DeepSeek-V4.1, which pads no heads."""

import functools
import itertools
from typing import Any

import torch

from mla_core.bench import deepseek_v4, runner
from mla_core.bench.cells import Cell, Contestant
from mla_core.bench.decoders import PEER_BOUND
from mla_core.bench.deepseek_v4 import SCALE, Batch, Layer
from mla_core.bench.workloads import Shape

LAYER = Layer(ratio=2, top_k=512, context=1 << 14)
STEPS = [(1, 1), (8, 1), (64, 1), (256, 1), (1, 4096)]  # Requests, and each one's tokens.


def decode(batch: Batch) -> Any:
    from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla import sparse_mla

    out = torch.empty_like(batch.q)

    def launch(layer: int) -> torch.Tensor:
        lists = batch.windows[layer], batch.compressed[layer]
        window, extra = ((cache.storage.view(torch.uint8), *rest) for cache, *rest in lists)
        sparse_mla(batch.q, *window, *extra, batch.sinks, SCALE, None, None, out, v4_records=True)
        return out

    return launch


def prefill(batch: Batch) -> Any:
    """vLLM first unpacks both caches, which is not timed."""
    return functools.partial(deepseek_v4.flashmla_prefill, torch.ops._flashmla_C, batch.q, batch.sinks, batch)


def race(heads: int, requests: int, tokens: int) -> str:
    batch = Batch(LAYER, Shape(heads, tokens), requests, torch.device("cuda"))
    theirs = Contestant(
        "vLLM", "peer", (prefill if tokens > 1 else decode)(batch), batch.layers, batch.error, PEER_BOUND
    )
    row = runner.measure(Cell("V4.1", {}, lambda: [theirs, deepseek_v4.ours(batch)]), batch.q.device)
    stock, ours = (timing.time for timing in row.timings)
    return f"{heads} heads, {requests} x {tokens} tokens: {ours:.1f} us against {stock:.1f}, {stock / ours:.2f}x"


if __name__ == "__main__":
    import vllm.v1.attention.ops.flashmla  # noqa: F401  It loads the library.

    print(torch.cuda.get_device_name())
    for heads, step in itertools.product((8, 16, 32), STEPS):
        print(race(heads, *step), flush=True)
