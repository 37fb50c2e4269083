"""A short call of each op, for the tests that repeat one under pressure and compare its bits."""

import torch

import mla_core as mla
from mla_core.testing.cases import DecodeCase, SparseCase
from mla_core.testing.expanded import PrefillCase
from mla_core.testing.features import BF16, PACKED, PLAIN, QUANTISED
from mla_core.testing.indexer import IndexerCase
from mla_core.testing.pools import OTHER_TOKENS
from mla_core.testing.sharing import SharingCase
from mla_core.testing.sparse import TwoCacheCase

V4, V41, V41_FOUR_BITS, FOUR_BITS = (OTHER_TOKENS[size] for size in ("584", "528", "288", "352"))
KV_LENS, QUERY_LENS = [3000, 0, 70, 700], [4, 1, 3, 1]
SHARING_LENS, FORKS = [3000] * 12, [(child, 0, 2500) for child in range(1, 12)]


def differ(results, others):
    """On the device, so that nothing waits."""
    return torch.stack([(result != other).any() for result, other in zip(results, others, strict=True)]).any()


def projections(device):
    """The new tokens have no slots, so the cache stays as it is."""
    case, tokens = DecodeCase(PLAIN, 16, KV_LENS, 1, device), len(KV_LENS)
    shapes = (16, 256, 512), (tokens, 576), (tokens, 16, 192)
    weights, keys, q = (torch.randn(shape, dtype=BF16, device=device) for shape in shapes)
    w_uk, w_uv = (weights / 12).split(128, 1)
    new = torch.full((tokens,), -1, device=device), *keys.split([512, 64], 1), *q.split([128, 64], 2)

    def call():
        absorbed = mla.update_cache(case.cache, *new, w_uk=w_uk, static_w_uk=True)
        return case.decode(q=absorbed, w_uv=w_uv.mT, out=None)

    return call


def indexer(device):
    case = IndexerCase(64, [9001, 70, 0, 2500], QUERY_LENS, device, exact=False)
    return lambda: (mla.score_keys(*case.arguments), mla.select_keys(*case.arguments, top_k=2048))


# Short calls spend most of their time starting and ending, which is where the warps trade registers and arguments.
CALLS = {
    "bf16": lambda device: DecodeCase(PLAIN, 16, KV_LENS, QUERY_LENS, device).decode,
    "fp8": lambda device: DecodeCase(QUANTISED, 16, KV_LENS, 1, device).decode,
    "16-bit query": lambda device: DecodeCase(QUANTISED, 16, KV_LENS, QUERY_LENS, device, query_dtype=BF16).decode,
    "shared prefixes": lambda device: SharingCase(PLAIN, 16, SHARING_LENS, 1, device, FORKS).decode,
    "sparse": lambda device: SparseCase(PACKED, 64, 3, 200, device, query_dtype=BF16).attend,
    "4 bits": lambda device: SparseCase(FOUR_BITS, 16, 3, 200, device, query_dtype=BF16).attend,
    "two caches": lambda device: TwoCacheCase(V4, V4, 16, 3, (70, 200), device, query_dtype=BF16).attend,
    "two formats": lambda device: TwoCacheCase(V41, V41_FOUR_BITS, 16, 3, (70, 200), device, query_dtype=BF16).attend,
    "prefill": lambda device: PrefillCase.make([(5, 9), (5, 0), (40, 300)], device).run,
    "projections": projections,
    "indexer": indexer,
}
