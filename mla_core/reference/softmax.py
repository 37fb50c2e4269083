"""The masked softmax that both kinds of attention share."""

from collections.abc import Iterator

import torch

MOST_SCORES = 1 << 24  # Held at once.


def blocks(tokens: int, scores_per_token: int) -> Iterator[slice]:
    """Query tokens are independent. Taking a few at a time keeps memory in proportion to the keys."""
    size = max(MOST_SCORES // max(scores_per_token, 1), 1)
    return (slice(first, min(first + size, tokens)) for first in range(0, tokens, size))


def softmax(scores: torch.Tensor, seen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The probabilities and the LSE. A row that sees no key gets zeros and -inf."""
    scores = scores.masked_fill(~seen, -torch.inf)
    return scores.softmax(-1).where(seen, 0), scores.logsumexp(-1)
