"""Says which prefill kernel a model's heads get on a device, and why."""

import torch

from mla_core import settings
from mla_core.absorbed.choice import Choice, reference_choice
from mla_core.expanded import families
from mla_core.expanded.prefill import check_head_dims
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.prefill.operands import Operands
from mla_core.runtime import checks, devices


def choose_prefill(spec: CacheSpec, head_dims: tuple[int, int], device: torch.device | str = "cuda") -> Choice:
    """What `extend` would run, for heads of that nope and value width."""
    checks.instance("spec", spec, CacheSpec)
    check_head_dims(head_dims, spec.rope_dim)
    (nope_dim, value_dim), gpu = head_dims, devices.describe(devices.resolve(device))
    if gpu.uses_reference:
        return reference_choice(gpu)

    widths = (nope_dim + spec.rope_dim, nope_dim, spec.rope_dim, value_dim, value_dim)
    q, k, k_rope, v, out = (torch.empty(1, 1, width, dtype=torch.bfloat16, device="meta") for width in widths)
    operands = Operands(q, k, k_rope if spec.rope_dim else None, v, out)
    family, obstacles = families.choose(operands, gpu, settings.kernels())
    config = f"{family.config(operands, gpu).keys} keys at a time"
    if family.arch is not None:
        return Choice(family.name, config, f"{gpu.name} is {family.arch.upper()}")
    reason = obstacles[0] if obstacles else gpu.obstacle(families.FAMILIES[0].arch, settings.kernels())
    warning = f"on {gpu.name}, the engine's own prefill is probably faster than the {family.name} kernel"
    return Choice(family.name, config, str(reason), None if gpu.arch == "cpu" else warning)
