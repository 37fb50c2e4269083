"""Reads the case file. Keys and words ignore letter case and surrounding spaces; anything unknown is an error."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

DEFAULT = Path(__file__).parents[1] / "accuracy.toml"


def tidy(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


def tidy_task(name: Any) -> Any:
    """The harness minds the letter case of a task's name, and some have capitals."""
    return "gsm8k" if tidy(name) == "gsm8k" else name


def tidy_metric(name: Any) -> Any:
    return ",".join(map(tidy, name.split(","))) if isinstance(name, str) else name


Word = BeforeValidator(tidy)
Engine = Annotated[Literal["core", "vllm", "sglang"], Word]
Count = Annotated[int, Field(ge=1)]
Shots = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def tidy_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        keys = [re.sub(r"[\s-]+", "_", tidy(key)) for key in table]
        for key, value in zip(keys, table.values(), strict=True):
            if key not in cls.model_fields:
                raise ValueError(f"{key} is no key here; the keys are {', '.join(cls.model_fields)}")
            if keys.count(key) > 1:
                raise ValueError(f"{key} is given twice")
            if isinstance(value, bool):  # It would be read as 0 or 1.
                raise ValueError(f"{key} is true or false; it must be a number or a word")
        return dict(zip(keys, table.values(), strict=True))


class Case(Table):
    name: Annotated[str, Word]
    model: Annotated[Literal["deepseek-v3", "deepseek-v2-lite", "glm-4.7-flash"], Word]
    heads: Count | None = None
    layout: Annotated[Literal["plain", "segmented", "shuffled"], Word] = "plain"
    page_size: Count = 64
    cache: Annotated[Literal["auto", "fp8"], Word] = "auto"
    interpreted: list[Engine] = []
    vllm: dict[str, Any] = {}
    sglang: dict[str, Any] = {}

    @field_validator("name")
    @classmethod
    def fit_for_a_file(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w .+-]{0,99}", name, re.ASCII):
            raise ValueError("it names a log, so it must be 1 to 100 ASCII letters, digits, spaces and ._+-")
        return name

    @model_validator(mode="after")
    def whole_groups(self) -> Self:
        if self.layout == "shuffled" and self.page_size % 16:
            raise ValueError(f"page_size is {self.page_size}; the shuffled layout needs a multiple of 16")
        return self


class Gaps(Table):
    float32: Positive
    bfloat16: Positive
    fp8: Positive


class Smoke(Table):
    seconds: Positive
    max_gap: Gaps
    cases: Annotated[list[Case], Field(min_length=1)]

    @field_validator("cases")
    @classmethod
    def named_once(cls, cases: list[Case]) -> list[Case]:
        if twice := _repeated([case.name for case in cases]):
            raise ValueError(f"two cases are named {twice}")
        return cases


class Threshold(Table):
    engine: Annotated[Literal["vllm", "sglang"], Word]
    model: Annotated[str, Field(min_length=1), Word]
    score: Annotated[float, Field(gt=0, le=1)]
    shots: Shots | None = None


class Full(Table):
    task: Annotated[str, Field(min_length=1), BeforeValidator(tidy_task)]
    metric: Annotated[str, Field(min_length=1), BeforeValidator(tidy_metric)]
    shots: Shots
    concurrency: Count
    seconds: Positive
    baseline_margin: Share
    thresholds: list[Threshold] = []

    @field_validator("thresholds")
    @classmethod
    def one_for_a_model(cls, rows: list[Threshold]) -> list[Threshold]:
        if twice := _repeated([f"{row.model} in {row.engine}" for row in rows]):
            raise ValueError(f"two rows are for {twice}")
        return rows

    def threshold(self, engine: str, model: str) -> Threshold | None:
        """The folders above a checkpoint may be named after other models."""
        rows = [row for row in self.thresholds if row.engine == engine and row.model in model.lower()]
        return max(rows, key=lambda row: (model.lower().rfind(row.model), len(row.model)), default=None)


class Cases(Table):
    smoke: Smoke
    full: Full


def read(path: Path) -> Cases:
    """Raises a ValueError that names the file, the place in it and what would do."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return Cases.model_validate(tomllib.loads(text))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (see byte {error.start}): save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not TOML: {error}{_foreign_character(text, error)}") from None
    except ValidationError as error:
        raise ValueError("\n".join(f"{path}: {_describe(fault)}" for fault in error.errors())) from None


def _foreign_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names what an editor has put in the line of `error`, which may look right."""
    if "\0" in text:
        return "; it has the zero bytes of UTF-16: save it as UTF-8"
    line = re.search(r"at line (\d+)", str(error))
    foreign = line and re.search(r"[^\t -~]", text.split("\n")[int(line[1]) - 1])
    return f"; that line has a {unicodedata.name(foreign[0], 'control character')}" if foreign else ""


def _repeated(names: list[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)


def _describe(fault: Any) -> str:
    place = "".join(f" #{part + 1}" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    value = "" if isinstance(fault["input"], dict | list) else f" is {fault['input']!r}"
    return f"{place or 'top level'}{value}: {fault['msg'].removeprefix('Value error, ')}"
