"""What a suite is given and what it yields."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from mla_core.bench.peers import Peers
from mla_core.bench.results import Role
from mla_core.bench.workloads import POOL_TOKENS, Shape, Traffic

BOUND = 0.004


class Options(NamedTuple):
    """What the user asked for. Where a field is empty, the suite chooses."""

    device: torch.device
    peers: Peers
    shapes: Sequence[Shape] = ()
    traffic: Sequence[Traffic] = ()
    dtypes: Sequence[torch.dtype] = ()
    layouts: Sequence[str] = ()
    page_sizes: Sequence[int] = ()
    query_dtype: torch.dtype | None = None
    pool_tokens: int = POOL_TOKENS


class Contestant(NamedTuple):
    name: str
    role: Role
    launch: Callable[..., Any]  # Takes the layer. It is captured in a graph, so it must not sync.
    layers: int  # How many launches are timed together. Each should touch other memory.
    error: Callable[[Any], float] | None  # Takes what `launch(0)` returned. Only a floor has none.
    bound: float = BOUND
    work: float = 1.0  # Divides the time, where a cell's contestants run workloads of different sizes.
    detail: str = ""  # Which kernels ran.


class Cell(NamedTuple):
    """One row of a table. It holds no tensor, so that a run can list all its cells first."""

    table: str
    labels: dict[str, str]
    prepare: Callable[[], list[Contestant]]
    unit: str = "us per layer"
    clock: Literal["device", "host"] = "device"
    bytes: int = 0  # The least that one launch must move,
    flops: int = 0  # and compute.


class Suite(NamedTuple):
    about: str
    cells: Callable[[Options], Iterator[Cell]]
    takes: tuple[str, ...] = ()  # The fields of `Options` that the user may set for it.
