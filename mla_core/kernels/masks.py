"""Which keys a query sees. Masks go by a key's position in its request, so any cut between tiles is legal."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def visible_keys(length: tl.tensor, horizon: tl.tensor, token: tl.tensor) -> tl.tensor:
    """How many of a request's `length` keys query `token` sees, if token 0 would see `horizon`.

    A causal mask from the bottom right has `horizon = length - last token`; none has `horizon = length`.
    """
    return tl.minimum(horizon + token, length)


@triton.jit
def hide(scores: tl.tensor, column: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Keeps the columns from `begin` up to `end`, which broadcast against the `[rows, keys]` scores.

    It selects, because a hidden score may be NaN. In a matrix unit's layout only bits 1 and 2 of a column differ
    between threads: moved to the other side of the comparison, they leave constants in place of registers.
    """
    fixed, own = (column & ~6)[None, :], (column & 6)[None, :]
    return tl.where((fixed >= begin - own) & (fixed < end - own), scores, float("-inf"))
