"""Weights and prompts under which a sparse model's choice of keys matters, and rounding cannot change its answer.

An engine's indexer scores in FP8, so near the cut it keeps other keys than a float32 reference does, and under random
weights that would hide any small fault in attention. Here a token's id puts its key in one of three classes. The
indexer ranks kept above silent above dropped, the cut always falls among the silent, and attention gives those no
weight. The dropped ones would get their full share.
"""

import random
from typing import Any

import torch

TOP_K = 256
DROPPED, SILENT, KEPT = 0, 1, 2
# By layer and by a token's id modulo 8.
RANKS = torch.tensor(
    [
        [KEPT, KEPT, KEPT, DROPPED, DROPPED, SILENT, SILENT, SILENT],
        [KEPT, KEPT, DROPPED, KEPT, DROPPED, SILENT, SILENT, SILENT],
    ]
)
ONE, IS_SILENT, RANK = 0, 1, 2  # Places in the hidden state. There is a rank for each layer.
FACTS = RANK + len(RANKS)


def plant(weights: dict[str, torch.Tensor], config: Any) -> None:
    """Rewrites a few rows of a random model."""
    ranks = RANKS[:, torch.arange(config.vocab_size) % 8]
    facts = torch.stack([torch.ones(config.vocab_size), ranks[0] == SILENT, *ranks], 1)
    weights["model.embed_tokens.weight"][:, :FACTS] = facts
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):  # No layer writes over the facts.
            weight[:FACTS] = 0
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}."
        # In the rows named, only the given input counts.
        wires: list[tuple[str, int | slice, int, int]] = [
            ("q_a_proj", 0, ONE, 1),
            ("kv_a_proj_with_mqa", 0, IS_SILENT, 8),
            ("q_b_proj", slice(0, None, config.qk_nope_head_dim + config.qk_rope_head_dim), 0, -16),
            ("kv_b_proj", slice(0, None, config.qk_nope_head_dim + config.v_head_dim), 0, 16),
        ]
        if f"{prefix}self_attn.indexer.wk.weight" in weights:  # The indexer's first head outweighs the others.
            last = config.index_head_dim - 1
            weights[f"{prefix}self_attn.indexer.wq_b.weight"][:last] = 0
            wires += [
                ("indexer.wq_b", last, 0, 1),
                ("indexer.wk", last, RANK + layer, 2),
                ("indexer.weights_proj", 0, ONE, 4096),
            ]
        for name, rows, source, gain in wires:
            matrix = weights[f"{prefix}self_attn.{name}.weight"]
            matrix[rows] = 0
            matrix[rows, source] = gain


def batches(vocabulary: int, top_k: int = TOP_K) -> list[list[list[int]]]:
    """As `agreement.batches`, with prompts on both sides of `top_k`. No key to drop comes before there is a cut."""
    draw = random.Random(0).choices
    ids = range(8, vocabulary)
    early = [token for token in ids if RANKS[:, token % 8].min() > DROPPED]

    def prompt(length: int) -> list[int]:
        first = draw(ids[::8])  # A kept key, so that no query sees only silent ones.
        return (first + draw(early, k=top_k - 1) + draw(ids, k=length))[:length]

    longest = 450 * top_k // TOP_K
    short, long, almost_a_page, medium = map(prompt, (5, longest, 63, 150))
    return [[short, long, almost_a_page, medium], [long[:-20] + draw(ids, k=3), long[:70] + draw(early, k=150)]]
