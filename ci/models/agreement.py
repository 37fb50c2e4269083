"""Prompts for any engine, and how far its answers are from those of transformers in float32."""

import functools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

STEP_TOKENS = 192
"""The budget of tokens for one step that the prompts are made for."""
LONG_STEP_TOKENS = 896
"""So many new tokens over a short prefix are expanded from 16 heads up, by the rule of `decode_is_cheaper`."""
LONG_CONTEXT = 1280
SHARERS, SHARED_TOKENS = (16, 3584) if torch.cuda.is_available() else (4, 384)
"""So many requests on so long a prefix repay sharing it, on an H100 or in the interpreter."""
NEW_TOKENS = 16
TOP_TOKENS = 16


class Completion(NamedTuple):
    """A greedy answer, with the log-probabilities of the `TOP_TOKENS` likeliest tokens at each step."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]
    cached_tokens: int


class Agreement(NamedTuple):
    equal_tokens: int
    tokens: int
    gap: float  # The root mean square of the differences in log-probability.
    worst_gap: float
    first_gap: float  # As `gap`, at the first new token alone: the one that a prefill computes.

    def __str__(self) -> str:
        return f"{self.equal_tokens}/{self.tokens} tokens equal, gap {self.gap:.2g} (worst {self.worst_gap:.2g})"


def batches(vocabulary: int) -> list[list[list[int]]]:
    """Two batches of prompts, to be sent one after the other.

    Under `STEP_TOKENS` the first mixes decodes with short and long chunks of prefill. The second shares prefixes
    with it, and adds a few tokens to one and many to the other.
    """
    draw = random.Random(0).choices
    short, long, almost_a_page, medium, few, many = (draw(range(2, vocabulary), k=n) for n in (5, 300, 63, 150, 3, 150))
    return [[short, long, almost_a_page, medium], [long[:280] + few, long[:140] + many]]


def long_prompt(vocabulary: int) -> list[int]:
    """To be sent after `batches`, whose longest prompt it continues by a step of `LONG_STEP_TOKENS` and a little."""
    prefix = batches(vocabulary)[0][1][:256]
    return prefix + random.Random(1).choices(range(2, vocabulary), k=LONG_STEP_TOKENS + 8)


def sharers(vocabulary: int) -> list[list[list[int]]]:
    """Two batches: a prompt, and then `SHARERS` that go on from it. They fit `STEP_TOKENS`, or a few steps."""
    draw = functools.partial(random.Random(3).choices, range(2, vocabulary))
    prefix = draw(k=SHARED_TOKENS)
    return [[prefix + draw(k=1)], [prefix + draw(k=(40, 3, 30, 9)[n % 4]) for n in range(SHARERS)]]


def load_reference(model: Path | str) -> Any:
    transformers.logging.set_verbosity_error()  # It would list the draft layer and the scales, which it ignores.
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False).eval()


def compare(reference: Any, completions: Sequence[Completion]) -> Agreement:
    """The reference reads the engine's own tokens, so one different choice does not spoil the steps after it."""
    equal, gaps, firsts = [], [], []
    for completion in completions:
        rows = _logprobs(reference, completion)
        for row, token, top in zip(rows, completion.tokens, completion.logprobs, strict=True):
            equal.append(int(row.argmax()) == token)
            gaps.append(row[list(top)] - torch.tensor(list(top.values())))
        firsts.append(gaps[-len(rows)])
    gap, first_gap = (float(torch.cat(part).square().mean().sqrt()) for part in (gaps, firsts))
    return Agreement(sum(equal), len(equal), gap, float(torch.cat(gaps).abs().max()), first_gap)


def distance(ours: Sequence[Completion], theirs: Sequence[Completion]) -> float:
    """As `Agreement.gap`, between two engines, up to the step at which their answers part."""
    gaps = []
    for one, other in zip(ours, theirs, strict=True):
        for step, (top, other_top) in enumerate(zip(one.logprobs, other.logprobs, strict=True)):
            if one.tokens[:step] == other.tokens[:step]:
                gaps += [top[token] - other_top[token] for token in top.keys() & other_top.keys()]
    return float(torch.tensor(gaps).square().mean().sqrt())


def replay(model: Any, completions: Sequence[Completion]) -> list[Completion]:
    """The same tokens, with the log-probabilities that a transformers model gives them."""
    replayed = []
    for completion in completions:
        values, tokens = (part.tolist() for part in _logprobs(model, completion).topk(TOP_TOKENS))
        logprobs = [dict(zip(*top, strict=True)) for top in zip(tokens, values, strict=True)]
        replayed.append(completion._replace(logprobs=logprobs))
    return replayed


@torch.no_grad()
def _logprobs(model: Any, completion: Completion) -> torch.Tensor:
    logits = model(torch.tensor([completion.prompt + completion.tokens[:-1]]), use_cache=False).logits
    return logits[0, len(completion.prompt) - 1 :].log_softmax(-1)
