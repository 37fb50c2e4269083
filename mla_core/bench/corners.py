"""The corners: shapes and batches off the main grid, at which a peer has been faster. All are in bf16."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import mla_core as mla
from mla_core.bench import decode, prefill
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Cell, Contestant, Options
from mla_core.bench.decoders import fa3_peers, ours
from mla_core.bench.workloads import SCALE, Case, parse_shape, parse_traffic

PADDED_TOKENS = 512


def cells(options: Options) -> Iterator[Cell]:
    for table, corner, shapes, traffic in CORNERS:
        own = options._replace(
            shapes=options.shapes or [parse_shape(name) for name in shapes.split()],
            traffic=options.traffic or [parse_traffic(name) for name in traffic.split()],
            dtypes=[torch.bfloat16],
        )
        # The rates would count keys that are masked or shared.
        yield from (cell._replace(table=table, bytes=0, flops=0) for cell in corner(own))


def _narrow_latent(case: Case, options: Options) -> list[Contestant]:
    """FlashMLA takes no latent but 512."""
    batch = Batch(replace(case, spec=mla.CacheSpec(latent_dim=256)), options.device, options.pool_tokens)
    return [*fa3_peers(batch, options.peers), ours(batch)]


def _padded(case: Case, options: Options) -> list[Contestant]:
    """As in a graph that was captured for a larger batch. The peers get no padding."""
    batch = Batch(case, options.device, options.pool_tokens)
    live, (heads, query_len) = len(batch.q), case.shape
    q = torch.cat([batch.q, batch.q.new_zeros(PADDED_TOKENS - live, *batch.q.shape[1:])])
    builder = mla.MetadataBuilder(case.spec, heads, len(batch.kv_lens), len(q), batch.device)
    step = builder.build(batch.page_table, batch.kv_lens, batch.query_starts, query_len)

    def launch(layer: int) -> torch.Tensor:
        return mla.decode(q, batch.cache(layer), step, scale=SCALE)[:live]

    return [*decode.all_peers(batch, options), ours(batch)._replace(launch=launch)]


def _shared_keys(case: Case, options: Options) -> list[Contestant]:
    """With `share_prefixes`, as in an engine."""
    batch = Batch(replace(case, traffic=case.traffic.on_one_prefix()), options.device, options.pool_tokens)
    return [*decode.all_peers(batch, options), ours(batch, share_prefixes=True)]


def _few_queries(case: Case, options: Options) -> list[Contestant]:
    """With `split_keys`, as FlashAttention-3 splits them."""
    prompts = prefill.Prompts(case.shape.heads, case.traffic.lengths, options.device, 1, case.shape.query_len)
    return [*prompts.fa3(options), prompts.ours(split_keys=True)]


Corner = Callable[[Options], Iterator[Cell]]


def _each(prepare: Callable[[Case, Options], list[Contestant]]) -> Corner:
    def corner(options: Options) -> Iterator[Cell]:
        for case in decode.cases(options, "", "", ""):
            yield decode.cell(case, lambda case: prepare(case, options))

    return corner


# The table, its cells, and their shapes and traffic.
CORNERS: list[tuple[str, Corner, str, str]] = [
    ("one long request, batch-invariant", decode.invariant, "16x1", "1x256k 1x512k 1x2m"),
    ("257 to 320 rows", decode.grid, "64x5 96x3 16x20", "64x4k 128x8k"),
    *(("prompts through decode", decode.grid, f"16x{n}", f"4x{n}-even") for n in (512, 1024, 4096)),
    ("a latent of 256", _each(_narrow_latent), "32x1 32x4", "64x4k"),
    (f"padded to {PADDED_TOKENS} tokens", _each(_padded), "128x1", "1x4k 1x32k"),
    ("prefill of few queries", _each(_few_queries), "16x8 16x512", "1x32k"),
    ("prefill of one head", partial(prefill.prefill, split_keys=True), "1", "1x8k 1x32k"),
    ("requests that share all their keys", _each(_shared_keys), "16x1 64x1 128x1", "8x100k-even"),
]
