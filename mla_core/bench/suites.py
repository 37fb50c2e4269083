"""The suites, by the names that `mla-core bench` takes."""

from mla_core.bench import corners, decode, deepseek_v4, formats, indexer, prefill, projections, sharing, sparse, update
from mla_core.bench.cells import Suite

_WORK = ("shapes", "traffic")
_CASE = (*_WORK, "dtypes")
_PAGES = (*_CASE, "layouts", "page_sizes")

SUITES = {
    "decode": Suite(
        "the main grid, against FlashMLA, FlashAttention-3 and FlashInfer", decode.grid, (*_PAGES, "query_dtype")
    ),
    "fp8-batch": Suite("FP8, 64 requests of 1k, 8k and 32k, against the same", decode.fp8_batch, _WORK),
    "layouts": Suite("other layouts and page sizes, against plain pages of 64", decode.layouts, _PAGES),
    "bf16-query": Suite("a bf16 query over an FP8 cache, against an FP8 query", decode.wide_query, _WORK),
    "invariant": Suite("batch_invariant=True, against the default and one-split FA3", decode.invariant, _CASE),
    "sharing": Suite(
        "share_prefixes=True on traffic that shares, against the peers", sharing.gain, (*_CASE, "query_dtype")
    ),
    "sharing-cost": Suite("share_prefixes=True, against False", sharing.cost, (*_CASE, "query_dtype")),
    "sharing-build": Suite("the device time of build with share_prefixes=True, against False", sharing.build, _WORK),
    "tree": Suite("a random tree of new tokens, against a chain", decode.tree, _CASE),
    "sparse": Suite("sparse_attention over the top 2048, against the peers of decode", sparse.cells, _CASE),
    "v4": Suite("DeepSeek-V4's two caches and sinks, against FlashMLA", deepseek_v4.cells, ("shapes",)),
    "v4-unpacked": Suite("its prefill over unpacked keys, against the same", deepseek_v4.unpacked_cells, ("shapes",)),
    "indexer": Suite("score_keys and select_keys, against DeepGEMM and vLLM's top-k", indexer.cells, _WORK),
    "portable": Suite("the portable kernels, against vLLM's TRITON_MLA", decode.portable, _CASE),
    "portable-caches": Suite("the portable kernels over narrow caches, against bf16", formats.portable, _WORK),
    "four-bit": Suite("352-byte tokens, against 656", formats.four_bit, _WORK),
    "build": Suite("the device time of MetadataBuilder.build", decode.build, _CASE),
    "step": Suite("61 layers with planning, against the peers with theirs", decode.step, _CASE),
    "host": Suite("the host time of an eager decode", decode.host, _CASE),
    "large": Suite("a 1M-token context and 1024 requests, per token against 128x8k", decode.large, _CASE),
    "update": Suite("update_cache, against vLLM's rope, store and concatenation", update.fused, ("shapes", "dtypes")),
    "update-in-place": Suite("update_cache_, against vLLM's rope and store", update.in_place, ("shapes", "dtypes")),
    "projections": Suite(
        "w_uk and w_uv, against the same ops with torch.bmm", projections.cells, (*_CASE, "query_dtype")
    ),
    "prefill": Suite("causal prefill, against FlashAttention-3", prefill.prefill, _WORK),
    "extend": Suite("extends over a cached prefix, against FlashAttention-3", prefill.extend, _WORK),
    "extend-paths": Suite("the absorbed and the expanded extend, and the rule's choice", prefill.extend_paths, _WORK),
    "corners": Suite("cases off the grid in which a peer has been faster", corners.cells),
}
