"""Which tokens and keys a program takes. Each program works that out for itself, which is quicker than a launch.

A program has a few neighbouring tokens, and one *part* of their keys. How many parts there are is the host's choice,
and how long they are follows from the request's length. Tokens of one request form a *block*, and are scored together.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import in_range

REQUESTS = tl.constexpr(256)  # That a program looks through at a time.


class ScoreConfig(NamedTuple):
    """All that decides a score's bits. None of it may depend on the batch."""

    heads: int  # The model's.
    group: int  # Heads of a token that are kept at hand.
    tokens: int  # The most in a block: a power of two, and 1 if there are several groups.
    keys: int  # In one product.
    columns: int  # The most heads in one product, of one token or of several.
    strip: int  # A product's columns repeat their pattern of threads after so many.
    least_part: int  # In keys; a multiple of `keys`.
    warps: int
    stages: int  # A tile waits for its page's number, so each one in flight takes two.
    prompt_stages: int  # For the largest blocks.
    registers: int | None  # For each thread. Only NVIDIA's compiler is told.
    resident: int  # Programs that the GPU holds at once.


class Wave(NamedTuple):
    """What varies with the batch. Kernels take the fields one by one, since Triton specialises on all of a tuple."""

    weights: tl.tensor
    weight_stride: tl.tensor
    page_table: tl.tensor
    table_stride: tl.tensor
    pages: tl.tensor  # Of the pool.
    kv_lens: tl.tensor
    query_starts: tl.tensor
    requests: tl.tensor
    tokens: tl.tensor  # Of the whole batch.
    max_query_len: tl.tensor
    max_length: tl.tensor
    first: tl.tensor  # This launch has the tokens from here
    last: tl.tensor  # to here,
    share: tl.tensor  # and each program so many.


class Block(NamedTuple):
    """A token that is padding, or invalid, is a block by itself, and sees nothing."""

    first: tl.tensor
    tokens: tl.tensor
    request: tl.tensor
    seen: tl.tensor  # The first token sees the positions before this, which may be negative.
    span: tl.tensor  # The keys of one part.
    invalid: tl.tensor


@triton.jit
def own_tokens(wave: Wave) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's tokens begin and end."""
    first = wave.first + tl.program_id(0) * wave.share
    return first, tl.minimum(first + wave.share, wave.last)


@triton.jit
def find_block(wave: Wave, token: tl.tensor, last: tl.tensor, config: ScoreConfig, EARLY: tl.constexpr) -> Block:
    """The block that begins with `token`, and ends by `last`."""
    request = _find_request(wave, token, EARLY)
    exists = request < wave.requests
    begin, end, is_sound = _offsets(wave, request, EARLY)
    length = load_integers(wave.kv_lens + request, exists, EARLY)
    belongs = exists & (~is_sound | ((begin <= token) & (token < end)))  # Read early, the offsets may have changed.
    valid = belongs & is_sound & in_range(length, wave.max_length + 1) & (end - begin <= wave.max_query_len)
    length, end = tl.where(valid, length, 0).to(tl.int32), tl.where(valid, end, token + 1).to(tl.int32)
    span = tl.maximum(tl.cdiv(tl.cdiv(length, tl.num_programs(1)), config.keys) * config.keys, config.least_part)
    return Block(token, tl.minimum(end, last) - token, request, length - (end - 1 - token), span, belongs & ~valid)


@triton.jit
def own_keys(seen: tl.tensor, span: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's part of the first `seen` keys begins and ends."""
    begin = tl.program_id(1) * span
    return begin, tl.minimum(begin + span, seen)


@triton.jit
def pages_of(wave: Wave, block: Block) -> tl.tensor:
    return wave.page_table + block.request.to(tl.int64) * wave.table_stride


@triton.jit
def load_integers(pointer: tl.tensor, live: tl.tensor, EARLY: tl.constexpr) -> tl.tensor:
    """Before the wait for the previous kernel, a load must leave nothing in L1 that a later one could find there."""
    return tl.load(pointer, live, 0, cache_modifier=".cg" if EARLY else "")


@triton.jit
def _find_request(wave: Wave, token: tl.tensor, EARLY: tl.constexpr) -> tl.tensor:
    """The first request that ends after `token`, or whose offsets are unsound. If there is none, their count."""
    found, start = wave.requests, 0
    while start < found:
        request = start + tl.arange(0, REQUESTS)
        _, end, is_sound = _offsets(wave, request, EARLY)
        found = tl.min(tl.where((request < wave.requests) & (~is_sound | (token < end)), request, wave.requests))
        start += REQUESTS
    return found


@triton.jit
def _offsets(wave: Wave, request: tl.tensor, EARLY: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a request's tokens begin and end, and whether those are in order and within the batch."""
    begin = load_integers(wave.query_starts + request, request < wave.requests, EARLY)
    end = load_integers(wave.query_starts + request + 1, request < wave.requests, EARLY)
    return begin, end, (begin >= 0) & (begin <= end) & (end <= wave.tokens)
