"""Finds the cached prefixes that a step's extends have in common, for a caller that has no page table on the host."""

from itertools import pairwise

import numpy
import torch

from mla_core.expanded.plan import Lengths, as_list, check_table
from mla_core.formats.spec import CacheSpec
from mla_core.runtime import checks, devices
from mla_core.tuning import prefill as tuning


def find_shared_prefixes(
    spec: CacheSpec, page_table: torch.Tensor, prefix_lens: Lengths, *, heads: int
) -> list[tuple[list[int], int]]:
    """`shared_prefixes` for an `ExtendPlan`. Where they nest, it goes by how many keys each would spare.

    It waits for the device, to read the table. So it finds none where even equal prefixes would not repay that.
    Give a request the length 0 to leave it out.
    """
    checks.instance("spec", spec, CacheSpec)
    checks.integer("heads", heads, 1)
    check_table(spec, page_table, prefix_lens := as_list("prefix_lens", prefix_lens))
    devices.describe(page_table.device)  # It refuses all but a CPU and a GPU.
    pages = {request: count for request, length in enumerate(prefix_lens) if (count := length // spec.page_size)}
    longest = max(pages.values(), default=0)
    if (sum(pages.values()) - longest) * spec.page_size * heads < tuning.WORTH_A_SYNC:
        return []

    first = min(pages)
    table = page_table[first : max(pages) + 1, :longest].cpu().numpy()
    rows = {request: table[request - first, :count] for request, count in pages.items()}
    order = sorted(rows, key=lambda request: rows[request].tobytes())  # Rows that begin alike become neighbours.
    shared: list[tuple[list[int], int]] = []
    while len(order) > 1:  # The rows that a run came between may still share with one another.
        runs = _best_runs(numpy.array([_common(rows[a], rows[b]) for a, b in pairwise(order)]))
        found = [(sorted(order[begin:end]), count * spec.page_size) for begin, end, count in runs if count]
        if not found:
            break
        taken = {request for requests, _ in found for request in requests}
        shared, order = shared + found, [request for request in order if request not in taken]
    return shared


def _common(a: numpy.ndarray, b: numpy.ndarray) -> int:
    size = min(len(a), len(b))
    return int(numpy.append(a[:size] != b[:size], True).argmax())


def _best_runs(common: numpy.ndarray) -> list[tuple[int, int, int]]:
    """Cuts a line of rows into the runs that save most, given how many pages each row has in common with the next.

    Returns where each run begins and ends, and its common pages. It saves those for every row but one.
    """
    saved, last_runs = numpy.zeros(len(common) + 2, numpy.int64), []  # For the rows before each end.
    for end in range(1, len(common) + 2):
        pages = numpy.append(numpy.minimum.accumulate(common[: end - 1][::-1])[::-1], 0)  # For each begin.
        totals = saved[:end] + pages * numpy.arange(end - 1, -1, -1)
        begin = int(totals.argmax())
        saved[end] = totals[begin]
        last_runs.append((begin, end, int(pages[begin])))
    runs = [last_runs[-1]]
    while runs[-1][0]:
        runs.append(last_runs[runs[-1][0] - 1])
    return runs
