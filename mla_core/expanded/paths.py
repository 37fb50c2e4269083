"""Which of MLA's two algorithms serves a request, or the front of a batch, sooner."""

from collections.abc import Sequence

import numpy

from mla_core.expanded.plan import Lengths, SharedPrefixes, as_list, check_lengths, check_shared
from mla_core.formats.spec import CacheSpec
from mla_core.runtime import checks
from mla_core.tuning import prefill as tuning


def decode_is_cheaper(
    spec: CacheSpec, query_len: int, prefix_len: int, *, heads: int, nope_dim: int = 128, value_dim: int = 128
) -> bool:
    """Whether `decode` serves a request sooner than `extend`.

    `decode` does several times the arithmetic for each pair of a query and a key; `extend` expands each key first.
    """
    for name, value in (("query_len", query_len), ("prefix_len", prefix_len)):
        checks.integer(name, value, 0)
    costs = _costs(spec, heads, nope_dim, value_dim)
    expanded = costs.expanded(query_len, prefix_len) + costs.expansion(prefix_len)
    return costs.absorbed(query_len, prefix_len) <= expanded + tuning.EXTEND_START * (prefix_len > 0)


def count_absorbed(
    spec: CacheSpec,
    query_lens: Lengths,
    prefix_lens: Lengths,
    *,
    heads: int,
    nope_dim: int = 128,
    value_dim: int = 128,
    shared_prefixes: SharedPrefixes | None = None,
    among: Sequence[int] | None = None,
) -> int:
    """How many of a batch's first requests should take `decode`, if the others take `extend`.

    `shared_prefixes` is as `ExtendPlan` would get it. `among` lists the answers that the caller can act on.
    """
    costs, (news, prefixes) = _costs(spec, heads, nope_dim, value_dim), check_lengths(query_lens, prefix_lens)
    counts = list(range(len(news) + 1)) if among is None else as_list("among", among)
    checks.integer("the length of among", len(counts), 1)
    checks.integer("the largest of among", max(counts), 0, len(news))

    new, prefix, count = (numpy.array(values, numpy.int64) for values in (news, prefixes, sorted(counts, reverse=True)))
    keys, shared = numpy.where(new > 0, prefix, 0), numpy.zeros_like(prefix)
    for requests, length in check_shared(shared_prefixes, prefixes):  # If any is expanded, the last is. It pays.
        shared[[request for request in requests if news[request]][:-1]] = length - length % spec.page_size
    extra = costs.absorbed(new, prefix) - costs.expanded(new, prefix, shared) - costs.expansion(keys - shared)
    cached = numpy.flatnonzero(keys).max(initial=-1)
    starts = tuning.EXTEND_START * (count <= cached) + tuning.SECOND_PATH * ((count > 0) & (count < len(news)))
    return int(count[(numpy.append(0, extra.cumsum())[count] + starts).argmin()])


def _costs(spec: CacheSpec, heads: int, nope_dim: int, value_dim: int) -> tuning.Costs:
    checks.instance("spec", spec, CacheSpec)
    for name, value in (("heads", heads), ("nope_dim", nope_dim), ("value_dim", value_dim)):
        checks.integer(name, value, 1)
    return tuning.Costs(spec, heads, nope_dim + value_dim)
