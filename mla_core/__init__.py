"""Multi-head Latent Attention: a paged latent cache and the ops that write it and attend over it."""

from mla_core.runtime import versions  # noqa: F401

# isort: split
from mla_core import settings
from mla_core.absorbed.choice import Choice, choose_decode, sharing_pays
from mla_core.absorbed.decode import decode, workspace_bytes
from mla_core.absorbed.page_table import page_table_from_slots
from mla_core.absorbed.plan import MetadataBuilder, Step
from mla_core.absorbed.projection import max_projected_tokens
from mla_core.absorbed.shard import Shard
from mla_core.absorbed.sparse import sparse_attention
from mla_core.absorbed.tree_mask import pack_tree_mask
from mla_core.cache.kv_cache import KVCache
from mla_core.cache.update import Rotary, update_cache, update_cache_
from mla_core.expanded.choice import choose_prefill
from mla_core.expanded.extend import extend, extend_bytes
from mla_core.expanded.paths import count_absorbed, decode_is_cheaper
from mla_core.expanded.plan import ExtendPlan
from mla_core.expanded.prefill import prefill
from mla_core.expanded.sharing import find_shared_prefixes
from mla_core.formats.spec import CacheSpec
from mla_core.indexer.quantise import quantise_index_query, write_index_keys
from mla_core.indexer.score import score_keys
from mla_core.indexer.select import select_keys
from mla_core.layer.attention import MLAAttention
from mla_core.merge import merge
from mla_core.warm_up import warm_up

__version__ = "0.2.0"

__all__ = [
    "CacheSpec",
    "Choice",
    "ExtendPlan",
    "KVCache",
    "MLAAttention",
    "MetadataBuilder",
    "Rotary",
    "Shard",
    "Step",
    "__version__",
    "choose_decode",
    "choose_prefill",
    "count_absorbed",
    "decode",
    "decode_is_cheaper",
    "extend",
    "extend_bytes",
    "find_shared_prefixes",
    "max_projected_tokens",
    "merge",
    "pack_tree_mask",
    "page_table_from_slots",
    "prefill",
    "quantise_index_query",
    "score_keys",
    "select_keys",
    "settings",
    "sharing_pays",
    "sparse_attention",
    "update_cache",
    "update_cache_",
    "warm_up",
    "workspace_bytes",
    "write_index_keys",
]
