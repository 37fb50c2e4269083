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
def hide(scores: tl.tensor, position: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Masks `[rows, keys]` scores. It selects, because a hidden score may be NaN."""
    return tl.where(position[None, :] < visible[:, None], scores, float("-inf"))
