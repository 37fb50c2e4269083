"""Hooks SGLang's `dsa` backend."""

from collections.abc import Callable
from typing import Any


def create(runner: Any, create_stock: Callable[[Any], Any]) -> Any:
    raise NotImplementedError("mla_core does not serve sparse models in SGLang yet")
