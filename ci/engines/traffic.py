"""The cases of the whole-model benchmark, and how each is timed on any engine."""

import random
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

K = 1024
# Windows of decode steps, after one that is not timed. Short steps get more, since the host's noise shows in them.
FEWEST_WINDOWS, MOST_WINDOWS, DECODE_SECONDS = 3, 12, 0.4
STRAY_HITS = 8  # Random prompts may begin alike.

FIRST_TOKEN, DECODE, RATE = "first token, s", "decode, ms a step", "new tokens a second"
Figures = dict[str, float]
Tops = list[dict[int, float]]
"""The likeliest tokens at each step of one request, with their log-probabilities."""


class Progress(NamedTuple):
    request: int
    tokens: int  # New ones, since the request's last report.
    cached: int  # Of its prompt.
    finished: bool


class Server(Protocol):
    """An engine that has started. It decodes greedily, and ignores the end of a text."""

    backend: str
    vocabulary: int

    def submit(self, prompt: list[int], new_tokens: int, every: int = 1) -> int:
        """Returns the request's number. Its first token is reported at once, the others `every` at a time or less."""

    def poll(self) -> list[Progress]:
        """Lets the engine work until it has something to report, or for one step."""

    def drop_all(self) -> None:
        """Ends every request, and returns once the GPU is idle. Prefixes stay in the cache."""

    def score(self, prompts: list[list[int]], token: int, steps: int) -> list[Tops]:
        """Makes each prompt go on with `token`, again and again. A step's values may all be off by one amount."""


class Scale(NamedTuple):
    """The benchmark's own sizes, or a rehearsal's."""

    divisor: int = 1  # Of every prompt's length.
    requests: int = 64
    step_tokens: int = 8 * K
    window: int = 16
    rounds: int = 3

    @property
    def new_tokens(self) -> int:
        """So many that a batch's first request is still decoding when the last window ends."""
        return 24 * self.window


FULL, REHEARSAL = Scale(), Scale(divisor=256, requests=2, step_tokens=192, window=2, rounds=1)


class Batch(NamedTuple):
    """Requests that arrive together. Each has `own` tokens that are new to the engine, after a cached `prefix`."""

    requests: int
    own: int
    prefix: int = 0
    shared: bool = False
    decodes: bool = True

    def scaled(self, scale: Scale) -> "Batch":
        own, prefix = self.own // scale.divisor, self.prefix // scale.divisor
        return self._replace(requests=min(self.requests, scale.requests), own=own, prefix=prefix)

    def context(self, scale: Scale) -> int:
        return self.prefix + self.own + scale.new_tokens

    def cache_tokens(self, scale: Scale) -> int:
        """With room for what earlier rounds left behind a prefix, so that no prefix is evicted first."""
        tail = self.own + scale.new_tokens + 64
        return self.prefix * (1 if self.shared else self.requests) + self.requests * tail * (3 if self.prefix else 1)

    def warm_up(self, server: Server, scale: Scale) -> None:
        """Lets the engine compile what it leaves to requests. A longer prompt would bring no other kernel."""
        self._replace(own=min(self.own, scale.step_tokens + 256)).time(server, scale, "warm-up")

    def time(self, server: Server, scale: Scale, seed: str) -> Figures:
        """The time until every request has a token, and then that of a step in which all of them decode."""
        prefixes = self._cache_prefixes(server)
        prompts = [prefix + draw(server, self.own, f"{self} {seed} {n}") for n, prefix in enumerate(prefixes)]
        began = time.perf_counter()
        requests = [server.submit(prompt, scale.new_tokens, scale.window) for prompt in prompts]
        firsts = _first_tokens(server, requests)
        figures = {FIRST_TOKEN: time.perf_counter() - began}
        for first in firsts:
            if not 0.9 * self.prefix <= first.cached <= self.prefix + STRAY_HITS:
                raise RuntimeError(
                    f"a request found {first.cached} tokens in the cache, but its prefix has {self.prefix}: "
                    f"the case needs prefix caching, and a cache of {self.cache_tokens(scale)} tokens"
                )
        if self.decodes:
            figures[DECODE] = 1e3 * self._decode_seconds(server, scale.window)
        server.drop_all()
        return figures

    def _cache_prefixes(self, server: Server) -> list[list[int]]:
        """Each request's. They are the same in every round, so only the first has to compute them."""
        count = 1 if self.shared else self.requests
        prefixes = [draw(server, self.prefix, f"prefix {n} of {count}") for n in range(count)]
        if self.prefix:
            _first_tokens(server, [server.submit([*prefix, 0], 1) for prefix in prefixes])
            server.drop_all()
        return prefixes * (self.requests // count)

    def _decode_seconds(self, server: Server, window: int) -> float:
        self._step_seconds(server, window)
        steps = [self._step_seconds(server, window) for _ in range(FEWEST_WINDOWS)]
        while len(steps) < MOST_WINDOWS and window * sum(steps) < DECODE_SECONDS:
            steps.append(self._step_seconds(server, window))
        return statistics.median(steps)

    def _step_seconds(self, server: Server, steps: int) -> float:
        began, tokens = time.perf_counter(), 0
        while tokens < steps * self.requests:
            reports = server.poll()
            if any(report.finished for report in reports):
                raise RuntimeError(f"a request ended before decode was timed: {self.requests} must run at once")
            tokens += sum(report.tokens for report in reports)
        return (time.perf_counter() - began) * self.requests / tokens


class Stream(NamedTuple):
    """Clients that each send a new request when their last one ends, so that prefills keep arriving among decodes."""

    requests: int
    shortest: int
    longest: int

    def scaled(self, scale: Scale) -> "Stream":
        return Stream(min(self.requests, scale.requests), self.shortest // scale.divisor, self.longest // scale.divisor)

    def context(self, scale: Scale) -> int:
        return self.longest + scale.new_tokens

    def cache_tokens(self, scale: Scale) -> int:
        return self.requests * (self.context(scale) + 64)

    def warm_up(self, server: Server, scale: Scale) -> None:
        self.time(server, scale, "warm-up")

    def time(self, server: Server, scale: Scale, seed: str) -> Figures:
        """From when the opening requests have a token until twice as many later ones have, with the median wait."""
        arrivals, sent, waits = iter(list(self._arrivals(server, scale, seed))), dict[int, float](), list[float]()
        opening = {server.submit(*next(arrivals)) for _ in range(self.requests)}
        began, tokens = 0.0, 0
        while opening or len(waits) < 2 * self.requests:
            reports, now = server.poll(), time.perf_counter()
            began, tokens = (now, 0) if opening else (began, tokens + sum(report.tokens for report in reports))
            for report in reports:
                opening.discard(report.request)
                if report.request in sent:
                    waits.append(now - sent.pop(report.request))
                if report.finished:
                    sent[server.submit(*next(arrivals))] = now
        server.drop_all()
        return {FIRST_TOKEN: statistics.median(waits), RATE: tokens / (now - began)}

    def _arrivals(self, server: Server, scale: Scale, seed: str) -> Iterator[tuple[list[int], int]]:
        """Prompts, and the lengths of their answers. Drawn beforehand, and more than a round can use."""
        lengths = random.Random(seed).randint
        for n in range(5 * self.requests):
            prompt = draw(server, lengths(self.shortest, self.longest), f"{self} {seed} {n}")
            yield prompt, lengths(scale.window, 4 * scale.window)


Case = Batch | Stream
CASES: dict[str, Case] = {
    "1x32k": Batch(1, 32 * K),
    "64x4k": Batch(64, 4 * K),
    "8x64k": Batch(8, 64 * K),
    "cached+256": Batch(16, 256, prefix=32 * K),
    "cached+512": Batch(16, 512, prefix=32 * K, decodes=False),
    "cached+2k": Batch(16, 2 * K, prefix=32 * K, decodes=False),
    "shared+512": Batch(64, 512, prefix=32 * K, shared=True),
    "stream": Stream(32, 256, 2 * K),
}


def draw(server: Server, count: int, seed: str) -> list[int]:
    return random.Random(seed).choices(range(2, server.vocabulary), k=count)


def _first_tokens(server: Server, requests: list[int]) -> list[Progress]:
    firsts: dict[int, Progress] = {}
    while len(firsts) < len(requests):
        for report in server.poll():
            firsts.setdefault(report.request, report)
    return list(firsts.values())
