"""Reads a plan back, so that a test can assert where it splits."""

import torch

from mla_core.absorbed.plan import Step
from mla_core.kernels.common.pieces import SPLIT_RECORD, FixedSplit, Piece, Sharing, SplitBlock, Worker


def read_pieces(step: Step) -> list[list[Piece]]:
    """Each worker's pieces, in its order."""
    records = step.builder.plan.tolist()

    def pieces_of(worker: list[int]) -> list[Piece]:
        first, last, *_ = Worker(*worker[:4])
        turn, jump, _ = Sharing(*worker[9:12]) if step.mode.sharing else (last, 0, 0)
        return [Piece(*record[:8]) for record in records[first:turn] + records[turn + jump : last + jump]]

    return list(map(pieces_of, records[: step.builder.config.workers]))


def read_fixed_splits(step: Step) -> list[list[list[Piece]]]:
    """Of a batch-invariant plan: for each wave, each worker's pieces."""
    waves = []
    for wave in step.builder.plan.cpu():
        workers = [Worker(*record[:4]) for record in wave[: step.builder.config.workers].tolist()]
        splits = wave.view(-1, SPLIT_RECORD.value)
        waves.append(
            [[_piece(wave, FixedSplit(*split)) for split in splits[w.first : w.last].tolist()] for w in workers]
        )
    return waves


def _piece(wave: torch.Tensor, split: FixedSplit) -> Piece:
    return Piece(*wave[split.block, :8].tolist())._replace(begin=split.begin, end=split.end, partial=split.partial)


def read_split_blocks(step: Step) -> list[SplitBlock]:
    """One for each share of a merge."""
    records = step.builder.plan[: step.builder.config.workers].tolist()
    return [block for record in records if (block := SplitBlock(*record[4:9])).rows]
