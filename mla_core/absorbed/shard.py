"""One rank's part of a context that is spread over several."""

from dataclasses import dataclass

import torch

from mla_core.runtime import checks
from mla_core.runtime.composite import Composite

MAX_WORLD, MAX_INTERLEAVE = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Shard(Composite):
    """One rank's share of each request's keys, under context parallelism.

    Global position p lives on rank `p // interleave % world`, which keeps its positions in order with no gaps.
    """

    rank: int
    world: int
    interleave: int = 1

    def __post_init__(self) -> None:
        checks.integer("world", self.world, 1, MAX_WORLD)
        checks.integer("rank", self.rank, 0, self.world - 1)
        checks.integer("interleave", self.interleave, 1, MAX_INTERLEAVE)


WHOLE = Shard(0, 1)


def local_lengths(kv_lens: torch.Tensor, shard: Shard) -> torch.Tensor:
    """How many of each request's keys the rank holds."""
    period = shard.world * shard.interleave
    rest = kv_lens % period - shard.rank * shard.interleave
    return kv_lens // period * shard.interleave + rest.clamp(0, shard.interleave)
