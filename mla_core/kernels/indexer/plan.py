"""Finds each token's request, and which of its keys go to which program.

The other kernels have a program for each token of a wave and each *part* of its keys. How many parts there are is the
host's choice, and how long they are is decided here, from the request's length.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import in_range
from mla_core.kernels.common.pdl import admit_next_kernel, await_previous_kernel
from mla_core.kernels.plan.requests import count_ordered


class ScoreConfig(NamedTuple):
    """All that decides a score's bits. None of it may depend on the batch."""

    heads: int  # The model's.
    group: int  # Heads in one product.
    keys: int  # In one product.
    tokens: int  # The most that share their loads of keys; 1 if there are several groups.
    least_part: int  # In keys; a multiple of `keys`.
    warps: int
    stages: int
    registers: int | None  # For each thread. Only NVIDIA's compiler is told.


class Token(NamedTuple):
    """A token's record in the plan. One more word, which `invalid_flag` finds, follows it."""

    request: tl.tensor
    seen: tl.tensor  # It sees the positions before this, which may be negative.
    span: tl.tensor  # The keys of one part.
    block: tl.tensor  # How many tokens its programs score, from itself on: none, if an earlier token's do.


FIELDS = tl.constexpr(len(Token._fields))
RECORD = tl.constexpr(FIELDS.value + 1)


@triton.jit(
    do_not_specialize=[
        "kv_lens", "query_starts", "requests", "tokens", "max_query_len", "max_length", "first", "rows", "parts"
    ]
)  # fmt: skip
def plan_tokens(
    plan: tl.tensor,
    kv_lens: tl.tensor,
    query_starts: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    max_query_len: tl.tensor,
    max_length: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    config: ScoreConfig,
    ROWS: tl.constexpr,
) -> None:
    """Plans the wave of `rows` tokens from `first`. A token that is padding, or invalid, sees nothing."""
    await_previous_kernel()
    admit_next_kernel()

    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, ordered = first + row, count_ordered(query_starts, requests, tokens)
    request = _last_at_most(query_starts, ordered + 1, token)
    begin = tl.load(query_starts + request).to(tl.int32)
    belongs = (request < ordered) & (begin <= token)
    end = tl.load(query_starts + request + 1, belongs, 0).to(tl.int32)
    length = tl.load(kv_lens + request, belongs, 0)
    valid = belongs & in_range(length, max_length + 1) & (end - begin <= max_query_len)
    invalid = tl.where(belongs, ~valid, (request == ordered) & (ordered < requests))
    length = tl.where(valid, length, 0).to(tl.int32)

    span = tl.maximum(tl.cdiv(tl.cdiv(length, parts), config.keys) * config.keys, config.least_part)
    leads = valid & ((token - tl.maximum(begin, first)) % config.tokens == 0)
    block = tl.where(leads, tl.minimum(tl.minimum(end, first + rows) - token, config.tokens), 0)
    record = Token(request, tl.where(valid, length - (end - 1 - token), 0), span, block)
    for field in tl.static_range(FIELDS):
        tl.store(plan + row * RECORD + field, record[field], row < rows)
    tl.store(invalid_flag(plan, row), invalid.to(tl.int32), row < rows)


@triton.jit
def read_token(plan: tl.tensor, row: tl.tensor) -> Token:
    record = plan + row * RECORD
    return Token(tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3))


@triton.jit
def invalid_flag(plan: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Points to whether the token has no answer. A kernel that sets this does not read it."""
    return plan + row * RECORD + FIELDS


@triton.jit
def part_of(token: Token, part: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the keys of `part` begin, and where those end that some of `tokens` tokens from this one see."""
    begin = part * token.span
    return begin, tl.where(tokens > 0, tl.minimum(begin + token.span, token.seen + tokens - 1), 0)


@triton.jit
def _last_at_most(values: tl.tensor, count: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """For each bound, the index of the last of `count` ascending values that does not exceed it, or else 0."""
    index = tl.zeros_like(bound)
    while count > 1:
        half = count // 2
        index = tl.where(tl.load(values + index + half) <= bound, index + half, index)
        count = count - half
    return index
