"""Says which decode kernel a shape gets on a device, and why."""

from dataclasses import dataclass

import torch

from mla_core import settings
from mla_core.formats.spec import CacheSpec
from mla_core.kernels.decode.hopper.shared import HopperDecodeConfig
from mla_core.runtime import checks, devices
from mla_core.runtime.devices import Device, Family
from mla_core.tuning import decode as tuning


@dataclass(frozen=True)
class Choice:
    family: Family
    config: str  # For people: its form may change.
    reason: str
    warning: str | None = None  # Set where an engine's own backend is probably faster.

    @property
    def summary(self) -> str:
        """One line for a start-up log."""
        return f"{self.family} kernels ({self.config}): {self.reason}"


def choose_decode(
    spec: CacheSpec,
    heads: int,
    max_query_len: int = 1,
    device: torch.device | str = "cuda",
    query_dtype: torch.dtype | None = None,
    *,
    batch_invariant: bool = False,
    sparse: bool = False,
) -> Choice:
    """What `decode` would run, or `sparse_attention`. `query_dtype` defaults to the cache's, or bfloat16 if packed."""
    gpu = devices.describe(devices.resolve(device))
    return choose_on(gpu, spec, heads, max_query_len, query_dtype, batch_invariant, sparse)


def choose_on(
    gpu: Device,
    spec: CacheSpec,
    heads: int,
    max_query_len: int,
    query_dtype: torch.dtype | None,
    batch_invariant: bool,
    sparse: bool,
) -> Choice:
    """`gpu` need not be on this machine."""
    checks.instance("spec", spec, CacheSpec)
    checks.instance("batch_invariant", batch_invariant, bool)
    checks.instance("sparse", sparse, bool)
    checks.integer("heads", heads, 1, tuning.WAVE_ROWS if batch_invariant else None)
    checks.integer("max_query_len", max_query_len, 1)
    if sparse and batch_invariant:
        raise ValueError("sparse is given with batch_invariant=True, but sparse attention is not batch-invariant")
    query_dtype = query_dtype or spec.query_dtype
    if query_dtype not in (dtypes := tuning.query_dtypes(spec, gpu)):
        raise TypeError(f"query_dtype is {query_dtype}; this cache takes {', '.join(map(str, dtypes))}")
    allowed = devices.family(gpu)
    if allowed == "torch":
        if gpu.arch == "cpu" and settings.kernels() != "torch":
            return Choice("torch", "float32", "a CPU runs the references unless TRITON_INTERPRET=1")
        return Choice(
            "torch", "float32", "MLA_KERNELS=torch", "the references are slow and cannot be captured in a graph"
        )

    plan = tuning.plan_config(spec, gpu, allowed)
    shape = tuning.Shape(spec, heads if sparse else heads * max_query_len, query_dtype, sparse, batch_invariant)
    config = tuning.decode_config(shape, plan, gpu, allowed).attend
    if isinstance(config, HopperDecodeConfig):
        loader = f"TMA in boxes of {config.box} tokens" if config.box else "cp.async gather"
        widen = ", keys widened to float16" if config.widen else ""
        detail = f"{plan.workers} workers, {config.rows} rows, {config.stages} stages, {loader}{widen}"
        return Choice("hopper", detail, f"{gpu.name} is SM90 and the cache is 512 + 64")
    detail = f"{plan.workers} workers, {config.rows} rows by {config.keys} keys"
    reason = tuning.hopper_obstacle(spec, query_dtype) if allowed == "hopper" else _why_not_hopper(gpu)
    # The engines have hand-written kernels for Hopper, data-centre Blackwell and AMD.
    rivalled = gpu.arch in ("sm90", "sm100", "sm103") or gpu.arch.startswith("gfx")
    warning = f"on {gpu.name}, the engine's own MLA backend is probably faster than the portable kernels"
    return Choice("portable", detail, str(reason), warning if rivalled else None)


def _why_not_hopper(gpu: Device) -> str:
    if settings.kernels() == "portable":
        return "MLA_KERNELS=portable"
    return "Triton's interpreter is on" if gpu.arch in ("cpu", "sm90") else f"{gpu.name} is {gpu.arch}, not SM90"
