"""Reads a config's values by type, so that one of the wrong type is an error that names its key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from mla_core.runtime import checks

_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Section:
    """One dict of a `config.json`: the whole, or one inside it. Errors call it `name`."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        checks.instance(name, values, Mapping)
        self.name, self.values = name, values

    def __contains__(self, key: str) -> bool:
        """Whether the key has a value other than null."""
        return self.values.get(key) is not None

    def section(self, key: str) -> Section:
        """The dict under `key`, or an empty one."""
        return Section(f"{self.name}[{key!r}]", self.values.get(key) or {})

    def spelling(self, *keys: str) -> str:
        """Of several names for one setting, the first that is in use."""
        return next((key for key in keys if key in self), keys[0])

    def flag(self, key: str, default: bool = False) -> bool:
        """A boolean, 0 or 1, or a word for one. As in the engines, null is false."""
        value = self.values.get(key, default)
        word = "false" if value is None else str(value).strip().lower()
        if word not in _WORDS:
            raise TypeError(f"{self.name}[{key!r}] must be true or false; got {value!r}")
        return _WORDS[word]

    def size(self, key: str, least: int = 1) -> int:
        """An integer that must be there."""
        if key not in self.values:
            raise ValueError(f"{self.name} has no {key!r}; it must be the config.json of a model with latent attention")
        checks.integer(f"{self.name}[{key!r}]", self.values[key], least)
        return self.values[key]

    def number(self, key: str, default: float, zero: float | None = None) -> float:
        """A positive number. Null means `default`, and so do 0 and false unless they mean `zero`."""
        if key not in self:
            return default
        value = self.values[key]
        if value == 0:
            return default if zero is None else zero
        return self._positive(key, value)

    def numbers(self, key: str, count: int) -> list[float]:
        """A list of `count` positive numbers."""
        values = self.entries(key)
        if len(values) != count:
            raise ValueError(f"{self.name}'s {key} has {len(values)} entries; it must have {count}")
        return [self._positive(key, value) for value in values]

    def entries(self, key: str) -> list[Any]:
        """A list, or an empty one."""
        values = self.values[key] if key in self else []
        if not isinstance(values, list | tuple):
            raise TypeError(f"{self.name}[{key!r}] must be a list; got {values!r}")
        return list(values)

    def refuse(self, keys: Iterable[str], feature: str) -> None:
        """Raises if one of `keys` turns on a `feature` that the layer lacks."""
        for key in keys:
            value = self.values.get(key)
            if value and _WORDS.get(str(value).strip().lower(), True):
                raise ValueError(f"{self.name}[{key!r}] is {value!r}, but this layer has no {feature}")

    def _positive(self, key: str, value: object) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return checks.positive(f"{self.name}'s {key}", float(value) if is_number else value)  # type: ignore[arg-type]
