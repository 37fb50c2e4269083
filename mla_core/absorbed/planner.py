"""How large a plan is, and the launch that fills it."""

import torch

from mla_core import settings
from mla_core.absorbed import families, sharing
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.common.pieces import RECORD, SPLIT_RECORD, Mode
from mla_core.kernels.plan.balanced import PlanConfig, line_records, plan_balanced
from mla_core.kernels.plan.invariant import MAX_SPLITS, Waves, plan_invariant, splits_within
from mla_core.kernels.plan.requests import Requests
from mla_core.kernels.plan.sharing import Room
from mla_core.runtime import checks, devices
from mla_core.runtime.launch import constants, launch
from mla_core.tuning import decode as tuning

MAX_ROWS = 1 << 30  # heads x max_tokens; keeps row numbers within 32 bits.
MAX_TOKENS = 1 << 24  # And requests; likewise for offsets in the plan.


class Planner:
    """Deals batches of up to the given sizes to a fixed set of workers. The sizes must have passed `check_sizes`.

    It keeps the value of `MLA_KERNELS` that it was made under, since the family decides the workers.
    """

    def __init__(
        self,
        spec: CacheSpec,
        heads: int,
        max_requests: int,
        max_tokens: int,
        device: torch.device,
        batch_invariant: bool = False,
        share_prefixes: bool = False,
    ) -> None:
        self.spec, self.heads, self.max_requests, self.max_tokens = spec, heads, max_requests, max_tokens
        self.device, self.batch_invariant = device, batch_invariant
        self.gpu = devices.describe(device)
        self.kernels, self.uses_reference = settings.kernels(), self.gpu.uses_reference
        self.config = config = families.plan_config(spec, self.gpu, self.kernels)
        self.shares_prefixes = share_prefixes and sharing.can_share(config, heads, batch_invariant)
        self.partial_rows = partial_rows(config, heads, max_tokens, batch_invariant, share_prefixes)
        if batch_invariant:
            self.wave_tokens = tokens = tuning.wave_tokens(heads, max_tokens)
            self._blocks = heads * tokens // config.block_rows + min(max_requests, tokens)
            # A record for each worker and each block; then the splits, with the last round of dealing filled up.
            splits = self._blocks * MAX_SPLITS.value + config.workers
            records = config.workers + self._blocks + -(-splits * SPLIT_RECORD.value // RECORD.value)
            self.plan_shape: tuple[int, ...] = (-(-max_tokens // tokens), records, RECORD.value)
            self.split_counts = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        else:
            line = line_records(config, heads * max_tokens, max_requests)
            records = config.workers + line
            if self.shares_prefixes:
                room = sharing.divide(config, heads, max_requests, max_tokens)
                self.room, records = tuple(room), room.own_records + line
                self.groups = sharing.allocate_groups(room.sharers, device)
            self.plan_shape = (records, RECORD.value)

    def deal(self, plan: torch.Tensor, requests: Requests, mode: Mode, page_table: torch.Tensor) -> None:
        """Fills `plan`, which is int32 of `plan_shape`, with no sync."""
        config = self.config
        arguments = (*requests[:-1], constants(mode), plan, constants(config))
        if self.batch_invariant:
            waves = Waves(self.split_counts, self.wave_tokens, plan.shape[1], self._blocks)
            grid = (len(plan), splits_within(requests.max_length))
            launch(plan_invariant, grid, self.device, *arguments, *waves, num_warps=tuning.INVARIANT_WARPS)
        elif mode.sharing:
            sharing.deal(plan, self.groups, Room(*self.room), config, requests, mode, page_table, self.spec.page_size)
        else:
            paces = constants(tuning.PACES)
            launch(plan_balanced, (config.workers,), self.device, *arguments, paces, num_warps=tuning.PLAN_WARPS)


def partial_rows(config: PlanConfig, heads: int, max_tokens: int, batch_invariant: bool, share_prefixes: bool) -> int:
    shares = share_prefixes and sharing.can_share(config, heads, batch_invariant)
    extra = sharing.extra_partial_rows(config, heads, max_tokens) if shares else 0
    return tuning.partial_rows(config, heads, max_tokens, batch_invariant) + extra


def most_tokens(heads: int) -> int:
    return min(MAX_ROWS // heads, MAX_TOKENS)


def check_sizes(
    spec: CacheSpec, heads: int, max_requests: int, max_tokens: int, batch_invariant: bool, share_prefixes: bool
) -> None:
    checks.instance("spec", spec, CacheSpec)
    checks.instance("batch_invariant", batch_invariant, bool)
    checks.instance("share_prefixes", share_prefixes, bool)
    checks.integer("heads", heads, 1, tuning.WAVE_ROWS if batch_invariant else None)
    checks.integer("max_requests", max_requests, 1, MAX_TOKENS)
    checks.integer("max_tokens", max_tokens, 1, most_tokens(heads))
