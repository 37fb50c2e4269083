"""The results of a run, and their JSON form.

Every later release must open a stored file: add fields with defaults, and change the meaning of none.
"""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from mla_core.runtime import checks

FORMAT = 1

Role = Literal["ours", "peer", "floor"]
"""Each of "ours" is compared with the fastest "peer". A "floor" only moves the bytes."""


@dataclass(frozen=True)
class Timing:
    name: str
    role: Role
    time: float
    error: float | None = None
    detail: str = ""

    def __post_init__(self) -> None:
        checks.choice(f"the role of {self.name}", self.role, get_args(Role))
        if not 0 < self.time < math.inf:
            raise ValueError(f"the time of {self.name} is {self.time}")


@dataclass(frozen=True)
class Row:
    """A measured cell."""

    suite: str
    table: str
    labels: dict[str, str]
    unit: str
    timings: list[Timing]
    bytes: int = 0
    flops: int = 0

    def best(self, role: str) -> float | None:
        return min((timing.time for timing in self.timings if timing.role == role), default=None)


@dataclass
class Results:
    device: dict[str, Any]
    versions: dict[str, str]
    date: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    complete: bool = False

    def __post_init__(self) -> None:
        if "name" not in self.device:
            raise ValueError("its device has no name")
        if not isinstance(self.versions, dict):
            raise ValueError(f"its versions are {self.versions!r}")
        if not isinstance(self.complete, bool):
            raise ValueError(f"complete is {self.complete!r}; it must be true or false, without quotes")

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1)


def load(path: Path) -> Results:
    """Letter case and spaces do not count in keys, nor in the words by which a report groups and compares."""
    spellings: dict[str, str] = {}

    def title(text: str) -> str:
        """Free text, as the file first spells it."""
        return spellings.setdefault(_word(text), " ".join(str(text).split()))

    def timing(stored: dict[str, Any]) -> Timing:
        return _known(Timing, stored, name=title(stored["name"]), role=_word(stored["role"]))

    def row(stored: dict[str, Any]) -> Row:
        words = {"suite": _word(stored["suite"]), "unit": _word(stored["unit"]), "table": title(stored["table"])}
        labels = {key: title(label) for key, label in dict(stored["labels"]).items()}
        return _known(Row, stored, **words, labels=labels, timings=list(map(timing, stored["timings"])))

    try:
        stored = json.loads(path.read_bytes(), object_hook=lambda table: {_word(key): table[key] for key in table})
        if stored["format"] <= FORMAT:
            return _known(Results, stored, rows=list(map(row, stored["rows"])))
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a result file of `mla-core bench`: {problem}") from error
    raise ValueError(f"{path} has format {stored['format']}, and this release reads up to {FORMAT}; upgrade mla-core")


def _known(kind: Any, stored: dict[str, Any], **read: Any) -> Any:
    """A `kind` of the fields already `read` and the other stored ones, less those that a later release added."""
    return kind(**{field.name: stored[field.name] for field in dataclasses.fields(kind) if field.name in stored} | read)


def _word(text: str) -> str:
    return " ".join(str(text).lower().split())
