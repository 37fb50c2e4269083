"""Processes that share a GPU preempt one another's kernels, at any instruction."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from mla_core.testing.cases import DecodeCase, SparseCase
from mla_core.testing.expanded import PrefillCase
from mla_core.testing.features import BF16, PACKED, PLAIN, QUANTISED
from mla_core.testing.pools import OTHER_TOKENS
from mla_core.testing.sparse import TwoCacheCase
from tests.stress.test_serving import differ

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SECONDS = 15
V4 = OTHER_TOKENS["584"]
KV_LENS, QUERY_LENS = [3000, 0, 70, 700], [4, 1, 3, 1]
# Short calls spend most of their time starting and ending, which is where the warps trade registers and arguments.
CALLS = {
    "bf16": lambda device: DecodeCase(PLAIN, 16, KV_LENS, QUERY_LENS, device).decode,
    "fp8": lambda device: DecodeCase(QUANTISED, 16, KV_LENS, 1, device).decode,
    "16-bit query": lambda device: DecodeCase(QUANTISED, 16, KV_LENS, QUERY_LENS, device, query_dtype=BF16).decode,
    "sparse": lambda device: SparseCase(PACKED, 64, 3, 200, device, query_dtype=BF16).attend,
    "two caches": lambda device: TwoCacheCase(V4, V4, 16, 3, (70, 200), device, query_dtype=BF16).attend,
    "prefill": lambda device: PrefillCase.make([(5, 9), (5, 0), (40, 300)], device).run,
}


def count_wrong_results(name, all_compiled):
    call = CALLS[name](torch.device("cuda", 0))
    want, wrong = call(), torch.zeros((), dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            wrong += differ(call(), want)
    all_compiled.wait(300)
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        for _ in range(10):
            graph.replay()
        torch.cuda.synchronize()
    return int(wrong)


def test_a_preempted_kernel_gives_the_same_bits():
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(CALLS), spawn) as processes:
        counts = processes.map(count_wrong_results, CALLS, [manager.Barrier(len(CALLS))] * len(CALLS))
        assert dict(zip(CALLS, counts, strict=True)) == dict.fromkeys(CALLS, 0)
