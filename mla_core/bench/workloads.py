"""Decode workloads: their shapes and traffic, and the names that users give them."""

from __future__ import annotations

import random
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import torch

from mla_core import CacheSpec
from mla_core.runtime import checks

SCALE = 192**-0.5
POOL_TOKENS = 72_000 * 64  # 5.3 GB in bf16, a hundred times an H100's L2.
MAX_LAYERS = 16
SYSTEM_PROMPT = 512
MAX_HEADS, MAX_QUERY_LEN, MAX_REQUESTS, MAX_CONTEXT = 1024, 4096, 1 << 14, 1 << 23

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": checks.FP8}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_UNITS = {"m": 1 << 20, "k": 1 << 10, "": 1}
_LONG_NAMES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"} | dict.fromkeys(
    ("e4m3", "fp8_e4m3", "float8_e4m3fn"), "fp8"
)


class Shape(NamedTuple):
    heads: int
    query_len: int

    def __str__(self) -> str:
        return f"{self.heads}x{self.query_len}"


class Traffic(NamedTuple):
    """The context lengths of one step's requests."""

    name: str
    lengths: tuple[int, ...]
    forks: tuple[tuple[int, int, int], ...] = ()  # A request, one whose pages it begins with, and for how many keys.

    def on_one_prefix(self, keys: int | None = None) -> Traffic:
        """Every request begins with the first one's `keys`; by default, as many as the shortest has."""
        keys = min(self.lengths) if keys is None else keys
        return self._replace(forks=tuple((request, 0, keys) for request in range(1, len(self.lengths)) if keys))


def stored_as(spec: CacheSpec) -> str:
    return spec.format if spec.is_packed else DTYPE_NAMES[spec.dtype]


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    return DTYPES[checks.choice("dtype", _LONG_NAMES.get(name, name), DTYPES)]


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(r"(\d+)(?:x(\d+))?", _squeeze(text))
    if not match:
        raise ValueError(f"shape is {text!r}; it must be heads x query tokens, such as 16x1 or 128x2")
    shape = Shape(int(match[1]), int(match[2] or 1))
    checks.integer(f"the head count of {shape}", shape.heads, 1, MAX_HEADS)
    checks.integer(f"the query length of {shape}", shape.query_len, 1, MAX_QUERY_LEN)
    return shape


def parse_count(text: str) -> int:
    """Such as `32768`, `32,768`, `32K` or `0.5m`. k is 1024."""
    pattern = r"(\d+(?:\.\d+)?|[1-9]\d{0,2}(?:[,_ ]\d{3})+) *([km]?)"
    if not (match := re.fullmatch(pattern, text.strip().lower())):
        raise ValueError(f"{text!r} is not a count; it must be one number, such as 64, 32768, 32k or 1m")
    count = Fraction(re.sub("[,_ ]", "", match[1])) * _UNITS[match[2]]
    if "." in match[1] and not match[2]:  # 32.768 is a thousand times as much to some.
        raise ValueError(f"{text!r} is not a count; it must be a whole number")
    return round(count)


def even_traffic(requests: int, context: int, shared: int) -> Traffic:
    """Requests of exactly `context` tokens, of which the first `shared` are the same in all."""
    checks.integer("--batch", requests, 1, MAX_REQUESTS)
    checks.integer("--context", context, 1, MAX_CONTEXT)
    if shared > context:
        raise ValueError(
            f"--shared is {_count(shared)}, but --context is {_count(context)}; the prefix is a part of the context"
        )
    name = f"{requests}x{_count(context)}-even" + f", {_count(shared)} shared" * bool(shared)
    return Traffic(name, (context,) * requests).on_one_prefix(shared)


def _count(count: int) -> str:
    return next(f"{count // size}{unit}" for unit, size in _UNITS.items() if count % size == 0)


def parse_traffic(text: str) -> Traffic:
    """`32x4k` is 32 requests of 1k to 7k tokens; in `32x4k-even`, or alone, a request has exactly 4k."""
    name = _squeeze(text)
    if named := (GRID_TRAFFIC | SHARED_TRAFFIC).get(name):
        return named
    match = re.fullmatch(r"(\d+)x(\d+)([km]?)(-even)?", name)
    if not match:
        names = ", ".join(["skew", *SHARED_TRAFFIC])
        raise ValueError(f"traffic is {text!r}; it must be requests x tokens, such as 64x4k or 64x4k-even, or {names}")
    requests, mean = int(match[1]), parse_count(match[2] + match[3])
    checks.integer(f"the request count of {name}", requests, 1, MAX_REQUESTS)
    checks.integer(f"the context length of {name}", mean, 1, MAX_CONTEXT)
    spread = 0 if match[4] or requests == 1 else mean * 3 // 4
    return Traffic(name, _draw(random.Random(0), requests, mean - spread, mean + spread))


def _squeeze(text: str) -> str:
    return "".join(text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split())


def _draw(rng: random.Random, requests: int, shortest: int, longest: int) -> tuple[int, ...]:
    return tuple(rng.randint(shortest, longest) for _ in range(requests))


def _grid_traffic() -> dict[str, Traffic]:
    rng = random.Random(0)
    lengths = {
        "1x32k": (32768,),
        "8x2k": _draw(rng, 8, 1024, 3072),
        "64x4k": _draw(rng, 64, 1024, 7168),
        "128x8k": _draw(rng, 128, 2048, 14336),
        "skew": (100_000, *_draw(rng, 63, 64, 1024)),
    }
    return {name: Traffic(name, lengths[name]) for name in lengths}


def _shared_traffic(name: str, groups: int, members: int, prefix: int, least: int, most: int) -> Traffic:
    """Groups whose members share `prefix` keys, and then have their own. They lie scattered, and all begin alike."""
    rng, size = random.Random(0), groups * members
    places, lengths = rng.sample(range(size), size), _draw(rng, size, prefix + least, prefix + most)
    leaders = places[::members]
    forks = [(leader, leaders[0], SYSTEM_PROMPT) for leader in leaders[1:]]
    forks += [(place, leaders[index // members], prefix) for index, place in enumerate(places) if index % members]
    return Traffic(name, lengths, tuple(forks))


GRID_TRAFFIC = _grid_traffic()
SHARED_TRAFFIC = {
    name: _shared_traffic(name, *sizes)
    for name, sizes in {
        "document": (1, 64, 32768, 256, 768),
        "agents": (1, 64, 12288, 1024, 7168),
        "rollouts": (16, 8, 8192, 1024, 3072),
        "repository": (1, 8, 102400, 128, 1024),
        "chat": (1, 256, 2048, 256, 768),
    }.items()
}
GRID_SHAPES = tuple(map(parse_shape, ("12", "16", "16x2", "16x4", "32", "64", "64x2", "96", "128", "128x2")))


@dataclass(frozen=True)
class Case:
    """A workload before it has tensors."""

    shape: Shape
    traffic: Traffic
    spec: CacheSpec
    query_dtype: torch.dtype

    def __post_init__(self) -> None:
        if (shortest := min(self.traffic.lengths)) < self.shape.query_len:
            raise ValueError(
                f"traffic {self.traffic.name} has a request of {shortest} tokens; "
                f"shape {self.shape} needs at least {self.shape.query_len}"
            )
        if not self.spec.is_fp8 and self.query_dtype != self.spec.dtype:
            query, cache = DTYPE_NAMES[self.query_dtype], DTYPE_NAMES[self.spec.dtype]
            raise ValueError(f"the query dtype is {query} over a {cache} cache; only an fp8 cache takes another")

    @property
    def standard(self) -> Case:
        """The same work as the peers take it: plain pages of 64, and the cache's usual query dtype."""
        return replace(self, spec=replace(self.spec, page_size=64, layout="plain"), query_dtype=self.spec.query_dtype)

    @property
    def tokens(self) -> int:
        return sum(self.traffic.lengths)

    @property
    def bytes(self) -> int:
        return self.tokens * self.spec.stored_width * self.spec.dtype.itemsize

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.shape.heads * self.shape.query_len * (self.spec.width + self.spec.latent_dim)
