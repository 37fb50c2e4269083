"""The buffers and launches with which a builder finds shared prefixes, and plans to read them once."""

import torch

from mla_core.kernels.common.pieces import RECORD, Mode
from mla_core.kernels.common.shared_rows import SHARED_RECORD
from mla_core.kernels.plan.balanced import PlanConfig, line_records
from mla_core.kernels.plan.groups import LEVELS, Groups, choose_levels, count_members, hash_prefixes, list_groups
from mla_core.kernels.plan.requests import Requests
from mla_core.kernels.plan.sharing import Room, plan_sharing
from mla_core.runtime.launch import constants, launch
from mla_core.tuning.decode import PACES, PLAN_WARPS

MAX_SHARERS = 2048  # Every request is compared with every other.
MAX_SHARED_ROWS = 16384  # Each takes two rows of partials.


def can_share(config: PlanConfig, heads: int, batch_invariant: bool) -> bool:
    """Two requests must fit into a block. An invariant row is summed in one order, whatever its neighbours."""
    return 2 * heads <= config.block_rows and not batch_invariant


def shared_rows(heads: int, max_tokens: int) -> int:
    return min(heads * max_tokens, MAX_SHARED_ROWS)


def extra_partial_rows(config: PlanConfig, heads: int, max_tokens: int) -> int:
    """Those of the groups' line, and of the blocks that are in one piece."""
    return 2 * config.workers * config.block_rows + 2 * shared_rows(heads, max_tokens)


def divide(config: PlanConfig, heads: int, max_requests: int, max_tokens: int) -> Room:
    """The table of shared rows has a block to spare, since a kernel looks up all the rows of a group's last."""
    rows, sharers = shared_rows(heads, max_tokens), min(max_requests, MAX_SHARERS)
    first = config.workers + -(-(rows + config.block_rows) * SHARED_RECORD.value // RECORD.value)
    return Room(sharers, rows, first, first + line_records(config, rows, sharers))


def allocate_groups(sharers: int, device: torch.device) -> torch.Tensor:
    """Room for `Groups`, with every array aligned."""
    shape = (LEVELS.value + len(Groups._fields) - 1, -(-sharers // 4) * 4)
    return torch.zeros(shape, dtype=torch.int32, device=device)


def read_groups(buffer: torch.Tensor) -> Groups:
    return Groups(buffer[: LEVELS.value], *buffer[LEVELS.value :])


def deal(
    plan: torch.Tensor,
    buffer: torch.Tensor,
    room: Room,
    config: PlanConfig,
    requests: Requests,
    mode: Mode,
    page_table: torch.Tensor,
    page_size: int,
) -> None:
    """Fills `plan`, in five launches and with no sync."""
    groups, size = read_groups(buffer), min(requests.size, room.sharers)
    device, step, fixed = plan.device, (*requests[:-1], constants(mode)), constants(config)
    tables = (page_table, page_table.stride(0), groups, fixed, page_size)
    if size:
        launch(hash_prefixes, (size,), device, *step, *tables, num_warps=PLAN_WARPS)
        launch(choose_levels, (size,), device, size, *tables, num_warps=PLAN_WARPS)
        launch(count_members, (size,), device, size, groups, num_warps=PLAN_WARPS)
    launch(list_groups, (1,), device, size, room.max_rows, groups, fixed, num_warps=PLAN_WARPS)
    arguments = (*step, plan, fixed, constants(PACES), groups, *room._replace(sharers=size))
    launch(plan_sharing, (config.workers,), device, *arguments, num_warps=PLAN_WARPS)
