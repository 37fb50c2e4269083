"""A valid call of every public function, with all of its tensors given."""

import functools
import inspect
from types import SimpleNamespace

import torch

import mla_core as mla
from mla_core.runtime.checks import FP8
from mla_core.testing.pools import all_bytes

SPEC = mla.CacheSpec()
TOKENS, HEADS, PAGES = 5, 3, 6
CONFIG = {
    "hidden_size": 32, "num_attention_heads": HEADS, "kv_lora_rank": 512, "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64, "v_head_dim": 64, "max_position_embeddings": 128,
}  # fmt: skip
WEIGHTS = {
    "q_proj": (HEADS * 128, 32), "kv_a_proj_with_mqa": (576, 32), "kv_a_layernorm": (512,),
    "kv_b_proj": (HEADS * 128, 512), "o_proj": (32, HEADS * 64),
}  # fmt: skip

# A bare name stands for the scene's object of that name. After a comma, a key names another way to make the call.
CALLS = {
    "CacheSpec": "page_size latent_dim rope_dim dtype layout format",
    "KVCache": "spec storage scale=cache_scale",
    "KVCache.allocate": "spec pages device scale=cache_scale",
    "KVCache.write": "self=cache slots latent k_rope skip_slot",
    "KVCache.read": "self=cache slots dtype skip_slot",
    "KVCache.copy": "self=cache source_slots=slots target_slots skip_slot",
    "Rotary": "cos_sin style",
    "update_cache": "cache slots latent k_rope q_latent q_rope rotary positions q_factor skip_slot out=absorbed",
    "update_cache_": "cache slots latent k_rope q_rope rotary positions skip_slot",
    "update_cache, absorbing": "cache slots latent k_rope q_latent=q_nope q_rope rotary positions out=absorbed w_uk",
    "Shard": "rank world interleave",
    "MetadataBuilder": "spec heads max_requests max_tokens device batch_invariant share_prefixes",
    "MetadataBuilder.build": "self=builder page_table kv_lens query_starts max_query_len causal tree_mask shard",
    "MetadataBuilder.build, sharing": "self=sharing_builder page_table kv_lens query_starts max_query_len",
    "page_table_from_slots": "slot_table rows kv_lens page_size",
    "pack_tree_mask": "mask",
    "decode": "q=absorbed cache step scale out=means workspace return_lse",
    "sparse_attention": "q=absorbed cache indices scale lengths out=means workspace return_lse",
    "decode, projecting": "q=absorbed cache step scale out return_lse w_uv",
    "sparse_attention, in two caches": "q=absorbed cache indices scale out workspace w_uv sinks extra batch_invariant",
    "write_index_keys": "index_cache slots keys=index_keys skip_slot",
    "quantise_index_query": "q weights scale",
    "select_keys": "q=index_q weights index_cache page_table kv_lens query_starts max_query_len top_k",
    "score_keys": "q=index_q weights index_cache page_table kv_lens query_starts max_query_len out=scores",
    "workspace_bytes": "spec heads max_requests max_tokens device batch_invariant share_prefixes",
    "merge": "outs lses out",
    "prefill": "q k v query_starts key_starts scale max_query_len causal out return_lse split_keys",
    "ExtendPlan": "spec page_table query_lens prefix_lens heads chunk_tokens",
    "extend": "q latent k_rope cache plan up_project scale out return_lse",
    "decode_is_cheaper": "spec query_len=max_query_len prefix_len=chunk_tokens heads nope_dim value_dim",
    "extend_bytes": "spec heads max_tokens device nope_dim value_dim chunk_tokens",
    "count_absorbed": "spec query_lens prefix_lens heads nope_dim value_dim",
    "find_shared_prefixes": "spec page_table prefix_lens heads",
    "sharing_pays": "spec heads max_query_len query_dtype=dtype",
    "max_projected_tokens": "spec heads device",
    "choose_prefill": "spec head_dims device",
    "MLAAttention": "config tensors prefix tp_rank tp_size dtype device",
    "MLAAttention.plan": "self=layer builder page_table query_lens prefix_lens",
    "MLAAttention.forward": "self=layer hidden cache step positions slots",
    "choose_decode": "spec heads max_query_len device query_dtype=dtype batch_invariant sparse share_prefixes",
    "warm_up": "cache builder dtype decode_len=max_query_len rotary head_dims length_dtype return_lse",
}


def base_name(name):
    return name.partition(",")[0]


def public(name):
    return functools.reduce(getattr, base_name(name).split("."), mla)


def public_names():
    """Each function, class and method that a user calls."""
    names = []
    for name in sorted(set(mla.__all__) - {"Choice", "Step", "__version__", "settings"}):
        members = vars(public(name)) if inspect.isclass(public(name)) else {}
        methods = [key for key in members if not key.startswith("_") and inspect.isroutine(getattr(public(name), key))]
        names += [
            name,
            *(f"{name}.{key}" for key in methods if not isinstance(members[key], functools.cached_property)),
        ]
    return names


def arguments_of(name, scene):
    pairs = (word.partition("=") for word in CALLS[name].split())
    return {key: getattr(scene, source or key) for key, _, source in pairs}


def make_scene(device, shorter=0):
    """Two requests: 70 cached tokens and 2 new ones, and 10 and `3 - shorter`. The same on each call."""
    generator, tokens = torch.Generator().manual_seed(0), TOKENS - shorter

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    s = SimpleNamespace(spec=SPEC, **{name: getattr(SPEC, name) for name in SPEC.__match_args__})
    s.device, s.heads, s.pages, s.max_requests, s.max_tokens, s.max_query_len = device, HEADS, PAGES, 2, TOKENS, 3
    s.scale, s.causal, s.return_lse, s.skip_slot, s.style, s.length_dtype = 0.1, True, True, 0, "gptj", torch.int32
    s.storage, s.cache_scale = normal(PAGES, 64, 576), torch.ones(1, device=device)
    s.cache = mla.KVCache(SPEC, s.storage, s.cache_scale)
    s.query_lens, s.prefix_lens, s.chunk_tokens = [2, 3 - shorter], [70, 10], 64
    s.page_table, s.kv_lens = integers([4, 1], [2, -1]), integers(72, 13 - shorter)
    s.query_starts, s.key_starts = integers(0, 2, tokens), integers(0, 4, 9)
    s.slots, s.positions = integers(70, 71, 138, 139, 140)[:tokens], integers(70, 71, 10, 11, 12)[:tokens]
    s.target_slots, s.rows, s.slot_table = s.slots + 1, integers(1, 0), integers(range(128, 256), range(128))
    s.mask = normal(tokens, 3) > 0
    s.rank, s.world, s.interleave, s.batch_invariant, s.sparse = 0, 2, 4, False, False
    s.shard, s.tree_mask = mla.Shard(s.rank, s.world, s.interleave), integers(1, 2, 1, 3, 5).long()
    s.indices, s.lengths = integers(*[[7, -1, 300, 64]] * tokens), integers(4, 0, 3, 1, 4)[:tokens]
    s.builder = mla.MetadataBuilder(SPEC, HEADS, s.max_requests, s.max_tokens, device)
    s.share_prefixes = s.split_keys = True
    s.sharing_builder = mla.MetadataBuilder(SPEC, HEADS, s.max_requests, s.max_tokens, device, share_prefixes=True)
    s.step = s.builder.build(s.page_table, s.kv_lens, s.query_starts, s.max_query_len)
    s.workspace = torch.zeros(mla.workspace_bytes(SPEC, HEADS, 2, TOKENS, device), dtype=torch.uint8, device=device)
    s.plan = mla.ExtendPlan(SPEC, s.page_table, s.query_lens, s.prefix_lens, heads=HEADS, chunk_tokens=s.chunk_tokens)

    s.cos_sin, s.q_factor = normal(128, 64), normal(tokens)
    s.rotary = mla.Rotary(s.cos_sin, s.style)
    s.latent, s.k_rope = normal(tokens, 512), normal(tokens, 64)
    s.q_latent, s.q_rope, s.absorbed, s.means, s.q, s.out = (
        normal(tokens, HEADS, n) for n in (512, 64, 576, 512, 128, 64)
    )
    s.k, s.v = (normal(9, HEADS, 64), normal(9, 64)), normal(9, HEADS, 64)
    s.outs = [normal(tokens, HEADS, 64) for _ in range(2)]
    s.lses = [normal(tokens, HEADS, dtype=torch.float32) for _ in range(2)]

    s.nope_dim, s.value_dim = s.head_dims = (64, 64)
    s.config, s.prefix, s.tp_rank, s.tp_size, s.hidden = CONFIG, "", 0, 1, normal(tokens, 32)
    s.tensors = {f"{name}.weight": normal(*shape) / shape[-1] ** 0.5 for name, shape in WEIGHTS.items()}
    s.layer = mla.MLAAttention(CONFIG, s.tensors, device=device)
    weight = s.tensors["kv_b_proj.weight"]
    s.up_project = lambda latent: (latent @ weight.T).unflatten(1, (HEADS, 128)).split(64, -1)
    s.q_nope, s.w_uk, s.w_uv = normal(tokens, HEADS, 64), normal(HEADS, 64, 512) / 8, normal(HEADS, 512, 64) / 8
    s.sinks = normal(HEADS, dtype=torch.float32)
    s.extra = mla.KVCache(mla.CacheSpec(2), normal(4, 2, 576)), integers(*[[5, 0]] * tokens), s.lengths.clamp(max=2)

    s.index_keys, s.index_q, s.top_k = normal(tokens, 128), s.q.to(FP8), 16
    s.weights, s.scores = (normal(tokens, width, dtype=torch.float32) for width in (HEADS, 100))
    values, scales = normal(PAGES, 64 * 128, dtype=FP8), normal(PAGES, 64, dtype=torch.float32)
    s.index_cache = torch.cat([values.view(torch.uint8), scales.view(torch.uint8)], 1).view(PAGES, 64, 132)
    return s


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def bytes_of(scene, workspace=False):
    """A copy of all that a call could have changed."""
    held = [value for name, value in vars(scene).items() if workspace or name != "workspace"]
    return torch.cat(
        [all_bytes(tensor) for tensor in tensors_in([*held, scene.builder.plan, scene.sharing_builder.plan])]
    )
