"""What trained models do to keys and queries, and Gaussian ones hide.

Each function changes real `[..., width]` queries and one request's `[keys, ..., width]` keys in place. `scale` is the
softmax's. Outliers hurt a product that keeps few bits, and sinks hurt probabilities that have a short range.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

SINK_LEAD = 18.0  # Its score over the other keys'. e^-18 is half of float16's least number.


class Numerics(NamedTuple):
    queries: Callable[[torch.Tensor], object]
    keys: Callable[[torch.Tensor, float], object]


def _channels(x: torch.Tensor, *shares: float) -> list[int]:
    """Spread over the whole width, so that they reach each half of the latent and the rope part."""
    return [int(share * x.shape[-1]) for share in shares if x.shape[-1]]


def _outlier_queries(q: torch.Tensor) -> None:
    q[..., _channels(q, 0.01, 0.55, 0.93)] += 8
    q[..., _channels(q, 0.3, 0.97)] *= 5000


def _outlier_keys(keys: torch.Tensor, scale: float) -> None:
    """Some channels are large on both sides. Others are large in the query only, and make up for it here."""
    keys[..., _channels(keys, 0.01, 0.55, 0.93)] += 48
    keys[..., _channels(keys, 0.3, 0.97)] /= 5000


def _sink_queries(q: torch.Tensor) -> None:
    q *= 0.1
    q[..., -1:] = 4


def _sink_keys(keys: torch.Tensor, scale: float, sink: slice) -> None:
    """A sink takes nearly all of the attention and has almost no value, so the others decide the output."""
    keys += 1
    keys[sink] *= 0.01
    keys[..., -1:] = 0
    keys[sink, ..., -1:] = SINK_LEAD / (4 * scale)


NUMERICS = {
    "gaussian": Numerics(lambda q: None, lambda keys, scale: None),
    "outliers": Numerics(_outlier_queries, _outlier_keys),
    # The slowest rope pairs hardly turn, and models keep large constants in them.
    "constant rope": Numerics(lambda q: q[..., -2:].fill_(16), lambda keys, scale: keys[..., -2:].fill_(64)),
    "sink first": Numerics(_sink_queries, partial(_sink_keys, sink=slice(1))),
    "sink last": Numerics(_sink_queries, partial(_sink_keys, sink=slice(-1, None))),
}
