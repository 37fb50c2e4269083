"""A step's plan: built once on the device, used by every layer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from mla_core import checks, devices
from mla_core.kernels.launch import Launcher, constants
from mla_core.kernels.pieces import RECORD
from mla_core.kernels.portable.plan import MAX_TEAM, Requests, plan_pieces
from mla_core.spec import CacheSpec
from mla_core.tuning.decode import plan_config

MAX_ROWS = 1 << 30  # heads x max_tokens; keeps row numbers within 32 bits.
MAX_LENGTH = 1 << 30


@dataclass(frozen=True, eq=False)
class Step:
    """What `MetadataBuilder.build` returns. It refers to its inputs, and lasts until the builder's next `build`."""

    builder: MetadataBuilder
    page_table: torch.Tensor
    kv_lens: torch.Tensor
    query_starts: torch.Tensor
    max_query_len: int
    causal: bool

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        return self.page_table.data_ptr(), self.kv_lens.data_ptr(), self.query_starts.data_ptr()


class MetadataBuilder:
    """Holds one plan, in a buffer that never moves, and no scratch.

    `heads` is the query's head count as `decode` will get it. `max_requests` and `max_tokens` bound a
    step's requests and query tokens, padding included.
    """

    def __init__(
        self, spec: CacheSpec, heads: int, max_requests: int, max_tokens: int, device: torch.device | str = "cuda"
    ) -> None:
        check_sizes(spec, heads, max_requests, max_tokens)
        self.spec, self.heads, self.max_requests, self.max_tokens = spec, heads, max_requests, max_tokens
        self.device = devices.resolve(device)
        self.gpu = devices.describe(self.device)
        self.family = devices.family(self.gpu)
        self.config = config = plan_config(spec, self.gpu, self.family)
        # A record for each worker, for each cut, and for each row block once its band is filled up.
        records = 2 * config.workers + heads * max_tokens // config.block_rows + MAX_TEAM.value * max_requests
        self.plan = torch.zeros(records, RECORD.value, dtype=torch.int32, device=self.device)
        self.planned: tuple[int, ...] = ()  # The `addresses` of the latest step.

    def build(
        self,
        page_table: torch.Tensor,
        kv_lens: torch.Tensor,
        query_starts: torch.Tensor,
        max_query_len: int,
        *,
        causal: bool = True,
    ) -> Step:
        """Plans a step with one launch, no sync and no new buffer.

        `page_table` is `[requests, pages]`, `kv_lens` is `[requests]` and includes the new tokens, and request i
        has the query tokens from `query_starts[i]` to `query_starts[i + 1]`: at most `max_query_len` of them.
        """
        checks.tensor("page_table", page_table, ("requests", "pages"), checks.INDICES, self.device)
        size, width = page_table.shape
        checks.tensor("kv_lens", kv_lens, (size,), checks.INDICES, self.device)
        checks.tensor("query_starts", query_starts, (size + 1,), checks.INDICES, self.device)
        checks.integer("max_query_len", max_query_len, 0)
        checks.instance("causal", causal, bool)
        if size > self.max_requests:
            raise ValueError(f"page_table has {size} requests; the builder's max_requests is {self.max_requests}")
        max_length = min(width * self.spec.page_size, MAX_LENGTH)
        if checks.values_wanted(self.device):
            checks.within("kv_lens", kv_lens, 0, max_length)
            checks.within("query_starts (bounded by max_tokens)", query_starts, 0, self.max_tokens)
            checks.within("query_starts.diff() (bounded by max_query_len)", query_starts.diff(), 0, max_query_len)
        if self.family != "torch":
            bounds = (self.max_tokens, min(max_query_len, self.max_tokens), max_length)
            requests = Requests(kv_lens, query_starts, size, self.heads, *bounds, int(causal))
            with Launcher(self.device, (self.config, kv_lens.dtype, query_starts.dtype)) as launch:
                arguments = (*requests, self.plan, constants(self.config))
                launch(plan_pieces, (self.config.workers, 1, 1), arguments, num_warps=1)
        step = Step(self, page_table, kv_lens, query_starts, max_query_len, causal)
        self.planned = step.addresses
        return step


def check_sizes(spec: CacheSpec, heads: int, max_requests: int, max_tokens: int) -> None:
    checks.instance("spec", spec, CacheSpec)
    checks.integer("heads", heads, 1)
    checks.integer("max_requests", max_requests, 1)
    checks.integer("max_tokens", max_tokens, 1, MAX_ROWS // heads)
