"""Which rows of a ragged batch belong to which request, whatever its offsets hold."""

from collections.abc import Iterator
from itertools import pairwise

import torch


def requests(starts: torch.Tensor, most: int) -> Iterator[tuple[slice, bool]]:
    """Each request's rows, and whether its offsets are in order and within `most`. One that fails takes the rest."""
    for request, (begin, end) in enumerate(pairwise(starts.tolist())):
        if not 0 <= begin <= end <= most:
            yield slice(begin if request else 0, None), False
            return
        yield slice(begin, end), True
