"""What the rules read of a launch: its arguments and its model, as plain values."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

Options = Callable[[str], Any]
"""Gives an argument's value by its name in `ServerArgs`, or None for its default. A dictionary's `get` is one."""


class Model(NamedTuple):
    architecture: str
    attention: Literal["mla", "sparse", "compressed", "other"]
    dtype: str  # That of its activations, such as "bfloat16".
    config: Mapping[str, Any]  # The language model's.
