"""The trials of each feature. `mla-core check` runs them with a few seeds, and the stress tests with many.

`python -m mla_core.testing.features DEVICE FEATURE` checks one feature in this process.
"""

import itertools
import sys
from functools import partial

import torch

from mla_core import CacheSpec
from mla_core.runtime.checks import FP8
from mla_core.testing import indexer, trials
from mla_core.testing.pools import OTHER_TOKENS

BF16, FP16 = torch.bfloat16, torch.float16
PLAIN, QUANTISED, PACKED = CacheSpec(), CacheSpec(dtype=FP8), CacheSpec(dtype=FP8, format="fp8_ds_mla")
SHUFFLED_FP8 = CacheSpec(16, dtype=FP8, layout="shuffled")

FEATURES: dict[str, list[partial[None]]] = {
    "decode": [
        partial(trials.decode, spec=PLAIN),
        partial(trials.decode, spec=PLAIN, rows=16),
        partial(trials.decode, spec=PLAIN, rows=32),
        partial(trials.decode, spec=CacheSpec(1)),
        partial(trials.decode, spec=CacheSpec(7, 256, 32), rows=32),
        partial(trials.decode, spec=CacheSpec(rope_dim=0), rows=16),
        partial(trials.decode, spec=CacheSpec(latent_dim=256)),
        partial(trials.decode, spec=CacheSpec(16, 256, 0), rows=32),
    ],
    "fp8": [
        partial(trials.decode, spec=QUANTISED, rows=16),
        partial(trials.decode, spec=QUANTISED),
        partial(trials.decode, spec=CacheSpec(7, dtype=FP8)),
        partial(trials.decode, spec=CacheSpec(latent_dim=256, dtype=FP8), rows=32),
        partial(trials.decode, spec=CacheSpec(rope_dim=0, dtype=FP8)),
    ],
    "fp8-16bit-query": [
        partial(trials.decode, spec=QUANTISED, query_dtype=BF16),
        partial(trials.decode, spec=QUANTISED, query_dtype=FP16, rows=16),
        partial(trials.decode, spec=CacheSpec(7, dtype=FP8), query_dtype=BF16, rows=32),
        partial(trials.decode, spec=CacheSpec(1, 256, dtype=FP8), query_dtype=BF16),
        partial(trials.decode, spec=CacheSpec(rope_dim=0, dtype=FP8), query_dtype=BF16, rows=16),
    ],
    "fp8-ds-mla": [
        partial(trials.decode, spec=PACKED, query_dtype=BF16),
        partial(trials.decode, spec=CacheSpec(24, dtype=FP8, format="fp8_ds_mla"), query_dtype=BF16),
        partial(trials.decode, spec=PACKED, query_dtype=BF16, batch_invariant=True),
        partial(trials.sharing, spec=PACKED, query_dtype=BF16),
    ],
    "formats": [
        *(partial(trials.cache, spec=spec) for spec in OTHER_TOKENS.values()),
        *(partial(trials.sparse, spec=spec, query_dtype=BF16, rows=16) for spec in OTHER_TOKENS.values()),
        partial(trials.sparse, spec=CacheSpec(2, rope_dim=0, dtype=FP8, format="fp8_ds_mla_v4"), query_dtype=BF16),
        partial(trials.decode, spec=OTHER_TOKENS["352"], query_dtype=BF16),
        partial(trials.update, spec=OTHER_TOKENS["352"], heads=16, style="gptj"),
    ],
    "segmented": [
        partial(trials.decode, spec=CacheSpec(16, dtype=FP16, layout="segmented")),
        partial(trials.decode, spec=CacheSpec(480, dtype=FP8, layout="segmented"), rows=32),
    ],
    "shuffled": [
        partial(trials.decode, spec=CacheSpec(layout="shuffled")),
        partial(trials.decode, spec=SHUFFLED_FP8, rows=16),
    ],
    "tree-mask": [
        partial(trials.decode, spec=PLAIN, rows=32, tree=True),
        partial(trials.decode, spec=SHUFFLED_FP8, query_dtype=BF16, tree=True),
    ],
    "shard": [
        partial(trials.decode, spec=PLAIN, shard=(4, 1)),
        partial(trials.decode, spec=QUANTISED, shard=(3, 16), tree=True),
        partial(trials.decode, spec=OTHER_TOKENS["352"], query_dtype=BF16, rows=16, shard=(3, 16), tree=True),
    ],
    "batch-invariant": [
        partial(trials.decode, spec=PLAIN, batch_invariant=True),
        partial(trials.decode, spec=QUANTISED, batch_invariant=True, shard=(2, 1), tree=True),
    ],
    "sparse": [
        partial(trials.sparse, spec=PLAIN, rows=16, ragged=True),
        partial(trials.sparse, spec=PLAIN, ragged=True),
        partial(trials.sparse, spec=CacheSpec(1, dtype=FP8), rows=16),
        partial(trials.sparse, spec=PACKED, query_dtype=BF16),
        partial(trials.sparse, spec=PACKED, query_dtype=BF16, rows=16),
        partial(trials.sparse, spec=CacheSpec(rope_dim=0)),
        partial(trials.sparse, spec=OTHER_TOKENS["656-no-rope"], query_dtype=BF16),
    ],
    "sparse-options": [
        partial(trials.sparse_options, spec=PLAIN, other=PACKED, rows=16),
        partial(trials.sparse_options, spec=OTHER_TOKENS["528"], other=OTHER_TOKENS["288"], query_dtype=BF16, rows=16),
        partial(trials.sparse_options, spec=OTHER_TOKENS["584"], other=OTHER_TOKENS["584"], query_dtype=BF16),
        partial(trials.sparse_options, spec=QUANTISED, other=CacheSpec(2), query_dtype=BF16),
    ],
    "shared-prefixes": [
        partial(trials.sharing, spec=PLAIN),
        partial(trials.sharing, spec=PLAIN, rows=64),
        partial(trials.sharing, spec=CacheSpec(1, dtype=FP8), rows=32, tree=True),
        partial(trials.sharing, spec=SHUFFLED_FP8, query_dtype=BF16),
        partial(trials.sharing, spec=QUANTISED, query_dtype=BF16, rows=32),
    ],
    "projections": [
        partial(trials.projections, spec=PLAIN, heads=16, nope=128, value=128),
        partial(trials.projections, spec=QUANTISED, heads=40, nope=192, value=256),
    ],
    "indexer": [
        partial(indexer.quantise, page_size=64, heads=64, dtype=BF16),
        partial(indexer.quantise, page_size=7, heads=5, dtype=torch.float32),
        partial(indexer.select, heads=64, page_size=64, top_k=2048),
        partial(indexer.select, heads=6, page_size=7, top_k=100),
        partial(indexer.prompt, heads=32, top_k=2048),
    ],
    "sinks": [
        partial(trials.sink, spec=CacheSpec(dtype=FP16)),
        partial(trials.sink, spec=QUANTISED, query_dtype=BF16, rows=16),
        partial(trials.sink, spec=PACKED, query_dtype=BF16),
    ],
    "out-of-range": [
        partial(trials.out_of_range, spec=PLAIN, rows=16),
        partial(trials.out_of_range, spec=CacheSpec(1)),
        partial(trials.out_of_range, spec=QUANTISED, query_dtype=BF16),
    ],
    "prefill": [
        partial(trials.prefill),
        partial(trials.prefill, widths=(192, 64, 256), dtype=FP16, pair=False),
        partial(trials.prefill, widths=(64, 32, 64)),
    ],
    "extend": [partial(trials.extend, spec=PLAIN, heads=2), partial(trials.extend, spec=SHUFFLED_FP8, heads=12)],
    "graphs": [
        partial(trials.graph, spec=PLAIN, rows=16),
        partial(trials.graph, spec=PLAIN),
        partial(trials.sharing, spec=PLAIN, replay=True),
    ],
    "update": [
        partial(trials.update, spec=QUANTISED, heads=12, style="gptj"),
        partial(trials.update, spec=CacheSpec(7, 256, 32, layout="segmented"), heads=5, style="neox"),
        partial(trials.update, spec=CacheSpec(layout="shuffled"), heads=128, style="gptj"),
        partial(trials.update, spec=PACKED, heads=16, style="neox"),
    ],
    "cache": [partial(trials.cache, spec=spec) for spec in (SHUFFLED_FP8, PLAIN, PACKED)],
    "merge": [
        partial(trials.merge, heads=16, width=512, dtype=BF16),
        partial(trials.merge, heads=3, width=80, dtype=FP16),
    ],
    "tables": [partial(trials.tables, page_size=64), partial(trials.tables, page_size=1)],
}

SEEDS = 8


def _check_here(device: str, feature: str) -> None:
    if not __debug__:
        sys.exit("The checks are assertions, which PYTHONOPTIMIZE turns off; unset it.")
    torch.set_num_threads(1)
    for trial, seed in itertools.product(FEATURES[feature], range(SEEDS)):
        try:
            trial(trials.Draw(seed, torch.device(device)))
        except Exception as error:
            error.add_note(f"With seed {seed} and {trial.keywords}.")
            raise


if __name__ == "__main__":
    _check_here(*sys.argv[1:])
