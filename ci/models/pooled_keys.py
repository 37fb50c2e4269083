"""As `sparse_weights`, for an indexer that chooses among groups of four tokens.

The embedding's first columns say which class a token is in, and no layer writes over them. An index key depends on
its group's class alone, the cut falls among the silent groups, and attention gives those no weight.
"""

import random

import torch

from ci.models.sparse_weights import DROPPED, KEPT, RANKS, SILENT

GROUP = 4
STEP_TOKENS = 512
HIDDEN, VOCABULARY = 1024, 512
ONE, IS_SILENT, RANK, FACTS = range(4)  # Places in the hidden state, and their number.


def embedding(tokens: int = VOCABULARY) -> torch.Tensor:
    """Already normalised, but for the facts, as a draft layer will see it."""
    classes, table = RANKS[0, torch.arange(tokens) % 8], torch.randn(tokens, HIDDEN).sign()
    table[:, :FACTS] = torch.stack([torch.ones(tokens), classes == SILENT, classes**2], 1)
    return table


def wire(matrix: torch.Tensor, rows: int | slice, source: int, gain: float) -> None:
    """In those rows, only the given input counts."""
    matrix[rows] = 0
    matrix[rows, source] = gain


def rank_keys(key: torch.Tensor, query: torch.Tensor, head_weights: torch.Tensor) -> None:
    """Rewrites an indexer's matrices. The first column of the query's latent must be `ONE`."""
    for matrix in (key, query, head_weights):
        matrix.zero_()
    for row, (source, gain) in enumerate([(RANK, 1), (RANK, -1), (ONE, 4), (ONE, -4)]):  # Their mean is 0.
        key[row, source] = gain
    query[0, 0] = head_weights[0, ONE] = 1


def batches(groups: int) -> list[list[list[int]]]:
    """Two batches for an indexer that keeps so many groups. The second shares prefixes with the first.

    The longest prompt goes well past the cut, and no group to drop comes before there is one.
    """
    rng = random.Random(0)
    ids = {kind: [token for token in range(8, VOCABULARY) if RANKS[0, token % 8] == kind] for kind in range(3)}

    def prompt(length: int) -> list[int]:
        kinds = [KEPT, *rng.choices([KEPT, SILENT], k=groups - 1), *rng.choices([KEPT, DROPPED, DROPPED], k=length)]
        return [token for kind in kinds for token in rng.choices(ids[kind], k=GROUP)][:length]

    short, long, almost_a_window, medium = map(prompt, (5, GROUP * groups + 950, 120, 700))
    return [[short, long, almost_a_window, medium], [long[:-22] + prompt(3), long[:600] + prompt(150)]]
