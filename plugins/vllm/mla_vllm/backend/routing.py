"""Where a step's batch divides between the absorbed path and the expanded one.

vLLM sorts a batch by its new tokens, and absorbs the requests up to a threshold. The core's costs choose that anew
for each step.
"""

from itertools import accumulate
from typing import Any, NamedTuple

from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.attention.backend import CommonAttentionMetadata

import mla_core as mla

SHORT_EXTEND = 128  # The threshold of vLLM's FlashMLA backend.


class Route(NamedTuple):
    threshold: int
    shared_prefixes: list[tuple[list[int], int]]  # Among the expanded requests, counted from their first.


def choose(batch: CommonAttentionMetadata, spec: mla.CacheSpec, impl: Any, decode_len: int, shares: bool) -> Route:
    """Drafts are always absorbed, since the host knows their lengths only roughly."""
    news = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff().tolist()
    lengths = batch.seq_lens_cpu_upper_bound[: batch.num_reqs].tolist()
    prefixes = [max(length - new, 0) if new > decode_len else 0 for new, length in zip(news, lengths, strict=True)]
    shared = []
    if shares:
        with gpu_sync_allowed():
            shared = mla.find_shared_prefixes(
                spec, batch.block_table_tensor[: len(news)], prefixes, heads=impl.num_heads
            )

    thresholds = list(accumulate(news, max, initial=decode_len))  # The least that absorbs so many requests.
    counts = [count for count, new in enumerate(news) if new > thresholds[count]] + [len(news)]
    if spec.is_fp8:  # Absorbed tokens see one another rounded. No more of them do so than without the flag.
        counts = [count for count in counts if thresholds[count] <= max(SHORT_EXTEND, decode_len)]
    sizes = {"heads": impl.num_heads, "nope_dim": impl.qk_nope_head_dim, "value_dim": impl.v_head_dim}
    count = mla.count_absorbed(spec, news, prefixes, **sizes, shared_prefixes=shared, among=counts)
    shared = [([request - count for request in requests if request >= count], keys) for requests, keys in shared]
    return Route(thresholds[count], shared)
