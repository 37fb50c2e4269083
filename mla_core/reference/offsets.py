"""Which rows of a ragged batch belong to which request, whatever its offsets hold."""

from collections.abc import Iterator
from itertools import pairwise

import torch


def requests(starts: torch.Tensor, most: int) -> Iterator[tuple[slice, bool]]:
    """Each request's rows, and whether its offsets are in order and within `most`. One that fails takes the rest."""
    for begin, end in pairwise(starts.tolist()):
        if not 0 <= begin <= end <= most:
            yield slice(min(max(begin, 0), most), None), False
            return
        yield slice(begin, end), True
