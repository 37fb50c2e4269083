"""A sparse call as DeepSeek-V4 makes it: over two caches, with a sink for each head."""

from typing import Any

import torch

import mla_core as mla
from mla_core.reference import decode as reference
from mla_core.testing.cases import SparseCase


class TwoCacheCase(SparseCase):
    """`topks` are the widths of the two lists. Head 0 has no sink; the others' weigh about as the keys do."""

    def __init__(
        self,
        spec: mla.CacheSpec,
        other: mla.CacheSpec,
        heads: int,
        tokens: int,
        topks: tuple[int, int],
        device: torch.device,
        *,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(spec, heads, tokens, topks[0], device, seed=seed, **options)
        second = SparseCase(other, heads, tokens, topks[1], device, seed=seed + 1, **options)
        self.extra = second.cache, second.indices, second.lengths
        self.sinks = torch.full((heads,), -torch.inf, device=device)
        self.sinks[1:] = (self.expected()[1][:1].sum(0).clamp(min=0) + self._normal(heads))[1:]

    def attend(self, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return super().attend(**{"extra": self.extra, "sinks": self.sinks} | options)

    def expected(self, causal: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        real, lists = self.q.float() * (self.q_scale or 1.0), (self.cache, self.indices)
        return reference.sparse_attention(
            real, *lists, scale=self.scale, lengths=self.lengths, sinks=self.sinks, extra=self.extra
        )
