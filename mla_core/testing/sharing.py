"""Decode steps whose requests share pages, and the groups that a plan found in one."""

import random
from collections.abc import Sequence
from typing import Any

import torch

import mla_core as mla
from mla_core.absorbed.sharing import read_groups
from mla_core.kernels.plan.sharing import Room
from mla_core.testing.cases import DecodeCase, poisoned

Fork = tuple[int, int, int]
"""A request, an earlier one whose pages it begins with, and for how many keys."""


class SharingCase(DecodeCase):
    """A `DecodeCase` under `share_prefixes`. A fork takes every page that its parent holds enough of."""

    def __init__(
        self,
        spec: mla.CacheSpec,
        heads: int,
        kv_lens: Sequence[int],
        query_lens: int | Sequence[int],
        device: torch.device,
        forks: Sequence[Fork],
        **options: Any,
    ) -> None:
        super().__init__(spec, heads, kv_lens, query_lens, device, **options)
        for child, parent, keys in forks:
            keys = min(keys, kv_lens[parent], kv_lens[child])
            pages = -(-keys // spec.page_size) if keys == kv_lens[child] else keys // spec.page_size
            self.page_table[child, :pages] = self.page_table[parent, :pages]
        sizes = (heads, max(len(kv_lens), 1), max(len(self.q), 1), device)
        self.builder = mla.MetadataBuilder(spec, *sizes, share_prefixes=True)
        self.workspace = poisoned((mla.workspace_bytes(spec, *sizes, share_prefixes=True),), torch.uint8, device)


def random_forks(rng: random.Random, kv_lens: Sequence[int]) -> list[Fork]:
    """A random tree. Some requests end inside their parent's pages, and some take all of them, new tokens included."""
    parents = [rng.randrange(child) for child in range(1, len(kv_lens))]
    depths = [rng.choice((kv_lens[parent], rng.randint(0, kv_lens[parent]))) for parent in parents]
    return list(zip(range(1, len(kv_lens)), parents, depths, strict=True))


def groups_of(step: mla.Step) -> dict[tuple[int, ...], int]:
    """The members of each group that the step's plan has, and how many tiles they share."""
    groups, size = read_groups(step.builder.groups), min(len(step.page_table), Room(*step.builder.room).sharers)
    firsts, tiles = groups.first[:size].tolist(), groups.tiles.tolist()
    listed = groups.listed[: groups.totals[0]].tolist()
    return {tuple(index for index, own in enumerate(firsts) if own == first): tiles[first] for first in listed}
