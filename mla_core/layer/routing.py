"""Sorts a batch of prefills, extends and decodes between the absorbed path and the expanded one."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import torch

from mla_core.absorbed.plan import MetadataBuilder, Step
from mla_core.expanded.paths import decode_is_cheaper
from mla_core.expanded.plan import ExtendPlan, Lengths, check_lengths, upload
from mla_core.layer.config import Geometry
from mla_core.runtime import checks
from mla_core.runtime.checks import NO_PAGE


class MixedStep(NamedTuple):
    """One step's tokens, and the path that each takes. Every layer reuses it, until the builder's next `build`."""

    positions: torch.Tensor
    slots: torch.Tensor
    paths: list[tuple[slice | torch.Tensor, Step | ExtendPlan]]  # Each with the tokens that take it.
    builder: MetadataBuilder


def plan_mixed(
    geometry: Geometry, builder: MetadataBuilder, page_table: torch.Tensor, query_lens: Lengths, prefix_lens: Lengths
) -> MixedStep:
    """Finds each token's position and slot, sends each request down the cheaper path, and plans both paths.

    A request's path depends on its own lengths alone. Only the absorbed path is batch-invariant.
    """
    spec, heads, device = builder.spec, builder.heads, builder.device
    query_lens, prefix_lens = check_lengths(query_lens, prefix_lens)
    checks.tensor("page_table", page_table, (len(query_lens), "pages"), checks.INDICES, device)
    lengths = [prefix + new for prefix, new in zip(prefix_lens, query_lens, strict=True)]
    longest, tokens = max(lengths, default=0), sum(query_lens)
    for count, things, limit, most in (
        (len(lengths), "requests", "the builder's max_requests", builder.max_requests),
        (tokens, "new tokens", "the builder's max_tokens", builder.max_tokens),
        (longest, "tokens in one request", "the layer's max_positions", geometry.max_positions),
        (longest, "tokens in one request", "the room in a row of page_table", page_table.shape[1] * spec.page_size),
    ):
        if count > most:
            raise ValueError(f"query_lens and prefix_lens have {count} {things}; {limit} is {most}")

    counts, ends = torch.tensor([query_lens, lengths], dtype=torch.int64, device="cpu")
    owner = torch.repeat_interleave(counts)
    positions = upload(torch.arange(tokens, device="cpu") + (ends - counts.cumsum(0))[owner], device)
    pages = page_table[upload(owner, device), positions // spec.page_size]
    if checks.values_wanted(device):
        checks.within("page_table", pages, 0, 2**31 - 1)
    # A negative slot would be skipped in silence, and one that overflows could be another request's.
    slots = pages.long().where(pages >= 0, NO_PAGE).clamp(max=NO_PAGE) * spec.page_size + positions % spec.page_size

    sizes = {"heads": heads, "nope_dim": geometry.nope_dim, "value_dim": geometry.value_dim}
    absorbed: list[int] = []
    expanded: list[int] = []
    for request, (new, prefix) in enumerate(zip(query_lens, prefix_lens, strict=True)):
        if new:
            absorb = builder.batch_invariant or decode_is_cheaper(spec, new, prefix, **sizes)
            (absorbed if absorb else expanded).append(request)
    paths: list[tuple[slice | torch.Tensor, Step | ExtendPlan]] = []
    for requests in filter(None, (absorbed, expanded)):
        chosen, news = counts.new_tensor(requests), [query_lens[request] for request in requests]
        table, rows = page_table[_index(chosen, device)], _index(torch.isin(owner, chosen).nonzero()[:, 0], device)
        if requests is absorbed:
            kv_lens, starts = upload(ends[chosen], device), upload([0, *accumulate(news)], device)
            paths.append((rows, builder.build(table, kv_lens, starts, max(news))))
        else:
            paths.append((rows, ExtendPlan(spec, table, news, (ends - counts)[chosen], heads=heads)))
    return MixedStep(positions, slots, paths, builder)


def _index(ascending: torch.Tensor, device: torch.device) -> slice | torch.Tensor:
    """An index that selects these rows: a slice where one will do, so that nothing is copied."""
    first, last = int(ascending[0]), int(ascending[-1])
    return slice(first, last + 1) if last - first + 1 == len(ascending) else upload(ascending, device)
