"""Whether two backends give a whole model the same log-probabilities, where no float32 reference would fit."""

import math
import statistics

from ci.engines.traffic import K, Scale, Server, Tops, draw

LENGTHS = (5, 63, 100, 300, 1000, 2000, 4 * K, 9000, 32 * K)
ADDED = (64, K)  # To the longest prompt, once that is cached: a chunk to absorb, and one to expand.
TOKEN, TOP_TOKENS = 7, 20
UNRELATED = 1.0  # The gap of a step at which the two have no likely tokens in common.

Answers = dict[str, Tops]


def collect(server: Server, scale: Scale, context: int, control: bool = False) -> Answers:
    """Every backend reads the same tokens. The `control` has another older half in each prompt, as if misread."""
    chunks = [min(added, scale.step_tokens) for added in ADDED]
    lengths = [length for length in LENGTHS if length + max(chunks) + scale.window <= context]
    prompts = [draw(server, n // 2, f"older {n} {control}") + draw(server, n - n // 2, f"newer {n}") for n in lengths]
    longer = [prompts[-1] + draw(server, added, f"added {added}") for added in chunks]
    tops = server.score(prompts, TOKEN, scale.window) + server.score(longer, TOKEN, scale.window)
    return dict(zip([*map(str, lengths), *(f"{lengths[-1]}+{added}" for added in chunks)], tops, strict=True))


def gaps(one: Answers, other: Answers) -> dict[str, float]:
    """For each prompt, the root mean square of the differences in log-probability."""
    return {name: overall([_gap(*step) for step in zip(one[name], other[name], strict=True)]) for name in one}


def overall(parts: list[float]) -> float:
    return math.sqrt(statistics.fmean(part * part for part in parts))


def _gap(one: dict[int, float], other: dict[int, float]) -> float:
    """About the step's mean difference, since forcing a token may shift all the others."""
    differences = [one[token] - other[token] for token in (one.keys() & other.keys()) - {TOKEN}]
    if len(differences) < 2:
        return UNRELATED
    mean = sum(differences) / len(differences)
    return overall([difference - mean for difference in differences])
