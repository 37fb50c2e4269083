"""The kernel families of `prefill`. A new one is a class here, listed in `FAMILIES`."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from mla_core.kernels.common.rows import rows_of
from mla_core.kernels.prefill.hopper import launch as hopper
from mla_core.kernels.prefill.hopper.shared import ROWS
from mla_core.kernels.prefill.operands import Operands
from mla_core.kernels.prefill.portable import portable_prefill
from mla_core.kernels.prefill.schedule import PrefillBatch, most_tickets
from mla_core.runtime.devices import Device
from mla_core.runtime.launch import constants, launch
from mla_core.tuning import prefill as tuning
from mla_core.tuning.prefill import PrefillPlanConfig


class Family(Protocol):
    """A kernel that attends to the tiles of a schedule."""

    name: str
    arch: str | None  # Of the GPUs that it is written for; None for any.

    def obstacle(self, operands: Operands) -> str | None:
        """Why it cannot take these widths or strides, if it cannot."""

    def config(self, operands: Operands, gpu: Device) -> Any:
        """The kernel's tiles, for operands that have no obstacle."""

    def plan_config(self, operands: Operands, requests: int, gpu: Device) -> PrefillPlanConfig:
        """How many workers share the call, and how many query rows a tile has."""

    def attend(
        self, workers: int, batch: PrefillBatch, operands: Operands, lse: torch.Tensor, scale: float, config: Any
    ) -> None:
        """Launches a program for each worker. `scale` leads to a base-2 exponent."""


class Hopper(Family):
    """A Gluon kernel that is built on SM90's wgmma and TMA. Each SM's worker draws tiles until none is left."""

    name, arch = "hopper", "sm90"

    def obstacle(self, operands: Operands) -> str | None:
        return None if tuning.hopper(*operands.widths) and hopper.takes(operands) else hopper.NEEDS

    def config(self, operands: Operands, gpu: Device) -> Any:
        return tuning.hopper(*operands.widths)

    def plan_config(self, operands: Operands, requests: int, gpu: Device) -> PrefillPlanConfig:
        return PrefillPlanConfig(gpu.processors, ROWS.value)

    attend = staticmethod(hopper.attend)


class Portable(Family):
    """A Triton kernel for any GPU, width and stride. Each worker takes one tile."""

    name, arch = "portable", None

    def obstacle(self, operands: Operands) -> str | None:
        return None

    def config(self, operands: Operands, gpu: Device) -> Any:
        return tuning.portable(gpu, *operands.widths)

    def plan_config(self, operands: Operands, requests: int, gpu: Device) -> PrefillPlanConfig:
        (tokens, heads, _), rows = operands.out.shape, self.config(operands, gpu).rows
        return PrefillPlanConfig(most_tickets(requests, tokens, heads, rows), rows)

    def attend(
        self, workers: int, batch: PrefillBatch, operands: Operands, lse: torch.Tensor, scale: float, config: Any
    ) -> None:
        rows = (None if tensor is None else rows_of(tensor) for tensor in operands)
        arguments = (*rows, lse, scale, *batch, constants(config))
        launch(portable_prefill, (workers,), lse.device, *arguments, num_warps=config.warps, num_stages=config.stages)


FAMILIES: Sequence[Family] = (Hopper(), Portable())
"""In the order in which they are tried. The last has no obstacles."""


def choose(operands: Operands, gpu: Device, kernels: str) -> tuple[Family, list[str]]:
    """The first family that can run under that value of `MLA_KERNELS`, and why these operands miss this GPU's own."""
    obstacles = []
    for family in (family for family in FAMILIES if not gpu.obstacle(family.arch, kernels)):
        if not (obstacle := family.obstacle(operands)):
            break
        obstacles.append(obstacle)
    return family, obstacles
