"""Processes that share a GPU preempt one another's kernels, at any instruction."""

import multiprocessing
import time
from collections import ChainMap
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.stress.calls import CALLS, differ

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

PROCESSES, SECONDS = 4, 30


def count_wrong_results(names, all_compiled):
    calls, graphs = {name: CALLS[name](torch.device("cuda", 0)) for name in names}, []
    wanted = {name: call() for name, call in calls.items()}
    wrong = {name: torch.zeros((), dtype=torch.int64, device="cuda") for name in names}
    for name, call in calls.items():
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            for _ in range(50):
                wrong[name] += differ(call(), wanted[name])
    all_compiled.wait(300)
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        for graph in graphs:
            graph.replay()
        torch.cuda.synchronize()
    return {name: int(count) for name, count in wrong.items()}


def test_a_preempted_kernel_gives_the_same_bits():
    spawn, shares = multiprocessing.get_context("spawn"), [list(CALLS)[first::PROCESSES] for first in range(PROCESSES)]
    with spawn.Manager() as manager, ProcessPoolExecutor(PROCESSES, spawn) as processes:
        counts = processes.map(count_wrong_results, shares, [manager.Barrier(PROCESSES)] * PROCESSES)
        assert dict(ChainMap(*counts)) == dict.fromkeys(CALLS, 0)
