"""The online softmax, in base 2. Triton and Gluon kernels both call it: it creates no tensor of its own."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.numerics import LOG2_E, nan_unless

FLOOR = tl.constexpr(-1e30)  # The least row max. It is finite, so that a wholly masked tile gives no NaN.


class Softmax(NamedTuple):
    """For each row: the exponent that its probabilities are relative to, and their sum so far.

    The result does not depend on that exponent, so `update` lets it differ from the true maximum where that pays.
    """

    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def begin(zeros: tl.tensor, valid: tl.tensor) -> Softmax:
    """`zeros` is float32 `[rows]`. Rows that are not `valid` end as NaN, in their output and their LSE."""
    return Softmax(zeros + FLOOR, nan_unless(valid, zeros))


@triton.jit
def with_sinks(state: Softmax, sinks: tl.tensor) -> Softmax:
    """A new state takes in, for each row, a natural-log logit that has no value. -inf is none."""
    row_max = tl.maximum(state.row_max, sinks * LOG2_E)
    return Softmax(row_max, state.row_sum + tl.exp2(sinks * LOG2_E - row_max))


@triton.jit
def update(
    state: Softmax, scores: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr, SLACK: tl.constexpr = 0
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Takes in a tile: raw `[rows, keys]` scores, -inf where masked, and a positive `scale` with log2(e) in it.

    Returns the new state, the tile's probabilities, and the factor by which each row's earlier ones decay.
    With `SLACK`, the row max moves only once it is that many binades low, so the factor is mostly 1.

    The caller rounds the probabilities to `DTYPE`. Behind an attention sink, a long context's would all underflow
    float16, though together they count. So they are raised to the top of its range, which ends just below 2^16.
    """
    peak = tl.max(scores, 1) * scale
    if tl.float16 == DTYPE:
        peak -= (15.9 - SLACK) // 1
    if SLACK == 0:
        row_max = tl.maximum(state.row_max, peak)
    else:
        row_max = tl.where(peak > state.row_max + SLACK, peak, state.row_max)
    if isinstance(scale, tl.tensor) and len(scale.shape) == 1:  # One for each row.
        scale = scale[:, None]
    probs = tl.exp2(scores * scale - row_max[:, None])
    decay = tl.exp2(state.row_max - row_max)
    return Softmax(row_max, state.row_sum * decay + tl.sum(probs, 1)), probs, decay


@triton.jit
def of_partials(lses: tl.tensor) -> tuple[Softmax, tl.tensor]:
    """From the base-2 LSEs of `[rows, parts]` to the state of each whole row, as a column, and the parts' weights."""
    row_max = tl.maximum(tl.max(lses, 1), FLOOR)[:, None]
    weights = tl.exp2(lses - row_max)
    return Softmax(row_max, tl.sum(weights, 1)[:, None]), weights


@triton.jit
def normaliser(row_sum: tl.tensor) -> tl.tensor:
    """The factor from a sum of weighted values to the output. A row that saw no key has the sum 0, and keeps it."""
    return 1 / tl.maximum(row_sum, 1e-30, tl.PropagateNan.ALL)


@triton.jit
def log2_sum(state: Softmax) -> tl.tensor:
    """The base-2 LSE; -inf for a row that saw no key."""
    empty = state.row_sum == 0
    return tl.where(empty, float("-inf"), state.row_max + tl.log2(state.row_sum + empty.to(tl.float32)))


@triton.jit
def of_pair(lse_a: tl.tensor, lse_b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From two parts' natural-log LSEs to each one's share, and the whole's LSE. An empty part has -inf."""
    top = tl.maximum(lse_a, lse_b)
    row_max = tl.where(top == -float("inf"), 0.0, top)
    weight_a, weight_b = tl.exp(lse_a - row_max), tl.exp(lse_b - row_max)
    total = tl.where(weight_a + weight_b == 0, 1.0, weight_a + weight_b)
    return weight_a / total, weight_b / total, top + tl.log(total)
