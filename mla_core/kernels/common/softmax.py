"""The online softmax, in base 2. Triton and Gluon kernels both call it: it creates no tensor of its own."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

FLOOR = tl.constexpr(-1e30)  # The least reference. It is finite, so that a wholly masked tile gives no NaN.


class Softmax(NamedTuple):
    """For each row: the exponent that its weights are relative to, and their sum so far."""

    reference: tl.tensor
    total: tl.tensor


@triton.jit
def begin(zeros: tl.tensor) -> Softmax:
    """`zeros` is float32 `[rows]`."""
    return Softmax(zeros + FLOOR, zeros)


@triton.jit
def update(
    state: Softmax, scores: tl.tensor, scale: tl.tensor, SLACK: tl.constexpr = 0
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Takes raw `[rows, keys]` scores, -inf where masked, and a positive `scale` with log2(e) in it.

    Returns the new state, the tile's weights, and the factor by which each row's earlier weights decay.
    With `SLACK`, the reference moves only once it is that many binades low, so the factor is mostly 1.
    """
    peak = tl.max(scores, 1) * scale
    if SLACK == 0:
        reference = tl.maximum(state.reference, peak)
    else:
        reference = tl.where(peak > state.reference + SLACK, peak, state.reference)
    if isinstance(scale, tl.tensor) and len(scale.shape) == 1:  # One for each row.
        scale = scale[:, None]
    weights = tl.exp2(scores * scale - reference[:, None])
    decay = tl.exp2(state.reference - reference)
    return Softmax(reference, state.total * decay + tl.sum(weights, 1)), weights, decay


@triton.jit
def of_partials(lses: tl.tensor) -> tuple[Softmax, tl.tensor]:
    """From the base-2 LSEs of `[rows, parts]` to the state of each whole row, as a column, and the parts' weights."""
    reference = tl.maximum(tl.max(lses, 1), FLOOR)[:, None]
    weights = tl.exp2(lses - reference)
    return Softmax(reference, tl.sum(weights, 1)[:, None]), weights


@triton.jit
def normaliser(total: tl.tensor) -> tl.tensor:
    """The factor from a weighted sum to a mean. A row that saw no key has the sum 0, and keeps it."""
    return 1 / tl.maximum(total, 1e-30)


@triton.jit
def log2_sum(state: Softmax) -> tl.tensor:
    """The base-2 LSE; -inf for a row that saw no key."""
    empty = state.total == 0
    return tl.where(empty, float("-inf"), state.reference + tl.log2(state.total + empty.to(tl.float32)))


@triton.jit
def of_pair(lse_a: tl.tensor, lse_b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From two parts' natural-log LSEs to each one's share, and the whole's LSE. An empty part has -inf."""
    top = tl.maximum(lse_a, lse_b)
    reference = tl.where(top == -float("inf"), 0.0, top)
    weight_a, weight_b = tl.exp(lse_a - reference), tl.exp(lse_b - reference)
    total = tl.maximum(weight_a + weight_b, 1.0)  # Below 1 only if both parts are empty.
    return weight_a / total, weight_b / total, top + tl.log(total)
