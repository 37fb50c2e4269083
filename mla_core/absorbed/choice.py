"""Says which decode kernel a shape gets on a device, and why."""

from dataclasses import dataclass

import torch

from mla_core import settings
from mla_core.absorbed import families, sharing
from mla_core.formats.spec import CacheSpec
from mla_core.runtime import checks, devices
from mla_core.runtime.devices import Device
from mla_core.tuning import decode as tuning


@dataclass(frozen=True)
class Choice:
    """The kernels that a shape gets, for a start-up log or a test."""

    family: str  # "hopper", "portable" or "torch"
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
    share_prefixes: bool = False,
) -> Choice:
    """What `decode` would run, or `sparse_attention`. `query_dtype` defaults to the format's, or else the cache's."""
    gpu = devices.describe(devices.resolve(device))
    return choose_on(gpu, spec, heads, max_query_len, query_dtype, batch_invariant, sparse, share_prefixes)


def choose_on(
    gpu: Device,
    spec: CacheSpec,
    heads: int,
    max_query_len: int,
    query_dtype: torch.dtype | None,
    batch_invariant: bool,
    sparse: bool,
    share_prefixes: bool = False,
) -> Choice:
    """As `choose_decode`, for a GPU that need not be on this machine."""
    checks.instance("spec", spec, CacheSpec)
    checks.instance("batch_invariant", batch_invariant, bool)
    checks.instance("sparse", sparse, bool)
    checks.instance("share_prefixes", share_prefixes, bool)
    in_waves = batch_invariant and not sparse  # A sparse call keeps its kernel, and only leaves its lists whole.
    checks.integer("heads", heads, 1, tuning.WAVE_ROWS if in_waves else None)
    checks.integer("max_query_len", max_query_len, 1)
    query_dtype = query_dtype or spec.query_dtype
    if query_dtype not in (dtypes := tuning.query_dtypes(spec, gpu)):
        raise TypeError(f"query_dtype is {query_dtype}; this cache takes {', '.join(map(str, dtypes))}")
    if gpu.uses_reference:
        return reference_choice(gpu)

    kernels = settings.kernels()
    plan = families.plan_config(spec, gpu, kernels)
    shares = share_prefixes and not sparse and sharing.can_share(plan, heads, batch_invariant)
    shape = tuning.Shape(
        spec, heads if sparse else heads * max_query_len, query_dtype, sparse, in_waves, heads * shares
    )
    family, obstacles = families.choose(shape, gpu, kernels)
    config = family.config(shape, plan, gpu)
    detail = f"{config.workers} workers, {family.describe(config)}" + ", sharing prefixes" * shares
    if family.arch is not None:
        reason = f"{gpu.name} is {family.arch.upper()} and the cache is {spec.latent_dim} + {spec.rope_dim}"
        return Choice(family.name, detail, reason)
    # The engines have hand-written kernels for Hopper, data-centre Blackwell and AMD.
    rivalled = gpu.arch in ("sm90", "sm100", "sm103") or gpu.arch.startswith("gfx")
    warning = f"on {gpu.name}, the engine's own MLA backend is probably faster than the {family.name} kernels"
    return Choice(family.name, detail, "; ".join(dict.fromkeys(obstacles)), warning if rivalled else None)


def sharing_pays(spec: CacheSpec, heads: int, max_query_len: int = 1, query_dtype: torch.dtype | None = None) -> bool:
    """Whether `share_prefixes=True` gains on requests that share, and costs next to nothing on others."""
    checks.instance("spec", spec, CacheSpec)
    checks.integer("heads", heads, 1)
    checks.integer("max_query_len", max_query_len, 1)
    checks.dtype("query_dtype", query_dtype := query_dtype or spec.query_dtype, (*checks.FLOATS, checks.FP8))
    return heads * max_query_len <= tuning.most_sharer_rows(spec, query_dtype)


def reference_choice(gpu: Device) -> Choice:
    if gpu.arch == "cpu" and settings.kernels() != "torch":
        return Choice("torch", "float32", "a CPU runs the references unless TRITON_INTERPRET=1")
    return Choice("torch", "float32", "MLA_KERNELS=torch", "the references are slow and cannot be captured in a graph")
