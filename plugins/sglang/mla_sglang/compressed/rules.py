"""What a model with a compressed cache rules out. `mla_sglang.rules` asks, and nothing here imports SGLang."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mla_sglang.rules import Model, Options

ARCHITECTURES = frozenset({"DeepseekV4ForCausalLM"})
PAGE_SIZE = 256
# The flags that choose the backend's kernels, each with its default. The user may give no other value.
ROUTES: dict[str, Any] = {}
# For each flag, the value that turns it off, and why it has to be off.
UNSUPPORTED: dict[str, tuple[Any, str]] = {}


def routes(option: "Options") -> dict[str, Any]:
    """The values that lead to the hooks."""
    return {}


def cache_format(fp8: bool) -> str:
    return "packed"


def model_faults(model: "Model") -> Iterator[str]:
    yield "attends to a sliding window and a compressed cache, in layers that only SGLang's own backend serves"


def option_refusals(option: "Options", model: "Model") -> Iterator[str]:
    yield from ()
