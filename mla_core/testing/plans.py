"""Reads a plan back, so that a test can assert where it cuts."""

from mla_core.kernels.pieces import Cut, Piece, Worker
from mla_core.metadata import Step


def read_pieces(step: Step) -> list[list[Piece]]:
    """Each worker's pieces, in its order."""
    records = step.builder.plan.tolist()
    workers = [Worker(*record[:4]) for record in records[: step.builder.config.workers]]
    return [[Piece(*record[:8]) for record in records[worker.first : worker.last]] for worker in workers]


def read_cuts(step: Step) -> list[Cut]:
    """One for each share of a merge."""
    records = step.builder.plan[: step.builder.config.workers].tolist()
    return [cut for record in records if (cut := Cut(*record[4:9])).rows]
