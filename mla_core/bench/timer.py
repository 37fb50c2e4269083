"""Two clocks. Both give each contestant's median microseconds per launch, with the contestants taking turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from mla_core.bench.cells import Contestant

ROUNDS = 7
# A card that is kept busy lowers its clock by up to a fifth within a few rounds, which favours whoever goes first.
REST = 2  # After each replay, in times of its length.
EVICTOR_BYTES = 256 << 20  # Several times any L2.


def on_device(contestants: Sequence[Contestant]) -> list[float]:
    """Replays a graph of each contestant's layers, from a cold L2. Their kernels must be compiled already."""
    evictor = torch.ones(EVICTOR_BYTES // 4, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay(graph: torch.cuda.CUDAGraph, layers: int) -> float:
        evictor.sum()  # It also keeps the GPU busy while the host launches the graph.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds = start.elapsed_time(end)
        time.sleep(REST * milliseconds / 1e3)
        return milliseconds * 1e3 / layers

    return _medians([partial(replay, _capture(contestant), contestant.layers) for contestant in contestants])


def on_host(contestants: Sequence[Contestant], device: torch.device) -> list[float]:
    """How long eager calls keep the host busy. The device's work is not waited for."""

    def call(contestant: Contestant) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        _launch_layers(contestant)
        return (time.perf_counter() - start) * 1e6 / contestant.layers

    return _medians([partial(call, contestant) for contestant in contestants])


def _capture(contestant: Contestant) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _launch_layers(contestant)
    return graph


def _launch_layers(contestant: Contestant) -> None:
    for layer in range(contestant.layers):
        contestant.launch(layer)


def _medians(samplers: Sequence[Callable[[], float]]) -> list[float]:
    rounds = [[sample() for sample in samplers] for _ in range(ROUNDS)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]
