"""The results of a run, and their JSON form.

Every later release must open a stored file: add fields with defaults, and change the meaning of none.
"""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Timing:
    name: str
    role: str
    time: float
    error: float | None = None
    detail: str = ""

    def __post_init__(self) -> None:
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

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1)


def load(path: Path) -> Results:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] <= FORMAT:
            timings = ([_known(Timing, timing) for timing in row["timings"]] for row in stored["rows"])
            rows = [_known(Row, row | {"timings": own}) for row, own in zip(stored["rows"], timings, strict=True)]
            return _known(Results, stored | {"rows": rows})
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a result file of `mla-core bench`: {problem}") from error
    raise ValueError(f"{path} has format {stored['format']}, and this release reads up to {FORMAT}; upgrade mla-core")


def _known(kind: Any, stored: dict[str, Any]) -> Any:
    """Leaves out the fields that a later release added."""
    return kind(**{field.name: stored[field.name] for field in dataclasses.fields(kind) if field.name in stored})
