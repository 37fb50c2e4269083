"""What a model with an indexer rules out. `mla_sglang.rules` asks, and nothing here imports SGLang."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mla_sglang.rules import Model, Options

ARCHITECTURES = frozenset({"DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"})
PAGE_SIZE = 64
# The flags that choose the backend's kernels, each with its default. The user may give no other value.
ROUTES: dict[str, Any] = {"dsa_prefill_backend": None, "dsa_decode_backend": None}
# For each flag, the value that turns it off, and why it has to be off.
UNSUPPORTED: dict[str, tuple[Any, str]] = {}


def routes(option: "Options") -> dict[str, Any]:
    """The values that lead to the hooks."""
    return dict.fromkeys(ROUTES, "flashmla_sparse")


def cache_format(fp8: bool) -> str:
    return "packed" if fp8 else "uniform"


def model_faults(model: "Model") -> Iterator[str]:
    yield from ()


def option_refusals(option: "Options", model: "Model") -> Iterator[str]:
    yield from ()
