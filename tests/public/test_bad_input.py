"""Every public function refuses a bad argument at once, with a message that names it, and writes nothing."""

import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

import mla_core as mla
from mla_core.runtime import binding
from mla_core.testing.pools import all_bytes
from tests.public.calls import (
    CALLS,
    HEADS,
    PAGES,
    SPEC,
    TOKENS,
    arguments_of,
    base_name,
    bytes_of,
    make_scene,
    public,
    public_names,
)

# Where a spoiled argument is as good as the original. A number is a dimension that is one longer.
LEGAL = {
    "*": {"skip_slot: negative", "page_table: 1", "cos_sin: 0", "storage: 0", "slot_table: 0", "slot_table: 1",
          "scale: dimensions", "scale: strides", "workspace: dtype", "workspace: dimensions", "workspace: 0",
          "lses[0]: strides", "lses[1]: strides", "prefix: text", "prefix: another kind",
          "return_lse: type", "return_lse: text", "w_uk: strides", "w_uv: strides"},
    "MetadataBuilder.build": {"tree_mask: 0"},
    "sparse_attention": {"indices: 1", "extra[1]: 1"},
    "write_index_keys": {"index_cache: 0", "index_cache: 1", "keys: 0"},
    "select_keys": {"index_cache: 0", "index_cache: 1"},
    "score_keys": {"index_cache: 0", "index_cache: 1", "out: 1"},
    "Rotary": {"cos_sin: device", "cos_sin: host"},
    "ExtendPlan": {"page_table: host"},
    "find_shared_prefixes": {"page_table: host"},
    "update_cache_": {"q_rope: 1"},
    "pack_tree_mask": {"mask: 0", "mask: 1", "mask: host"},
    "KVCache.read": {"slots: 0"},
}  # fmt: skip
WRITTEN = {"*": {"out"}, "update_cache_": {"k_rope", "q_rope"}}


def for_call(table, name):
    return table["*"] | table.get(base_name(name), set())


def spoiled(value, written):
    """Each way to get an argument wrong, by name."""
    yield "type", object()
    if isinstance(value, torch.Tensor):
        yield "dtype", value.to(torch.int16)
        yield "device", value.to("meta")
        if not value.is_cpu:
            yield "host", value.cpu()
        yield "dimensions", value[None]
        yield "strides", torch.stack([value, value], -1)[..., 0]
        for dimension in range(value.ndim):
            yield str(dimension), torch.cat([value, value.narrow(dimension, 0, 1)], dimension)
        if written:
            yield "overlap", value[:1].expand_as(value)
    elif isinstance(value, bool):
        yield "text", "no"
    elif isinstance(value, int):
        yield from {"negative": -1, "fraction": 1.5, "truth": True}.items()
    elif isinstance(value, float):
        yield from {"zero": 0.0, "negative": -1.0, "nan": torch.nan, "infinite": torch.inf}.items()
        yield from {"zero in float32": 1e-50, "infinite in float32": 1e50}.items()
    elif isinstance(value, str | torch.device):
        yield from {"text": "gpu", "another kind": "mps"}.items()
    elif isinstance(value, torch.dtype):
        yield "dtype", torch.int16


def spoiled_calls(name, arguments):
    """The argument's name, the label of the fault, and all the arguments."""
    for key, value in arguments.items():
        if key != "self":
            for fault, bad in spoiled(value, key in for_call(WRITTEN, name)):
                yield key, f"{key}: {fault}", arguments | {key: bad}
        for index, item in enumerate(value if type(value) in (tuple, list) else ()):
            for fault, bad in spoiled(item, False):
                yield key, f"{key}[{index}]: {fault}", arguments | {key: (*value[:index], bad, *value[index + 1 :])}


def test_every_public_name_has_a_call():
    assert set(map(base_name, CALLS)) == set(public_names())


@pytest.fixture(params=[False, True], ids=["at first", "after a good call"])
def scene(request, name, device):
    """A good call leaves a binding, whose replay would check nothing. The slow interpreter need not run that call."""
    binding.forget()
    with mock.patch.object(InterpretedFunction, "run"):
        scene = make_scene(device)
        if request.param:
            public(name)(**arguments_of(name, scene))
            scene.step = scene.builder.build(scene.page_table, scene.kv_lens, scene.query_starts, scene.max_query_len)
    return scene


@pytest.mark.parametrize("name", CALLS)
def test_each_fault_in_each_argument(name, scene, device, monkeypatch):
    missed = {}
    arguments, before = arguments_of(name, scene), bytes_of(scene, workspace=True)
    for key, label, bad in spoiled_calls(name, arguments):
        if label in for_call(LEGAL, name):
            continue
        # Where two arguments disagree, either may get the blame.
        blamed = [*arguments, "builder", "device"] if re.search(r": (\d|device|host)$", label) else [key]
        try:
            public(name)(**bad)
            missed[label] = "accepted"
        except Exception as error:
            if not isinstance(error, ValueError | TypeError) or not re.search(rf"\b({'|'.join(blamed)})\b", str(error)):
                missed[label] = repr(error)
        if not torch.equal(after := bytes_of(scene, workspace=True), before):
            missed[label], before = f"{missed.get(label, 'refused')}, and wrote", after
    assert not missed, "\n".join(f"{label}: {outcome}" for label, outcome in missed.items())
    monkeypatch.setenv("MLA_KERNELS", "torch")
    monkeypatch.setenv("MLA_CHECK", "1")
    public(name)(**arguments_of(name, make_scene(device)))  # So it was the faults that were refused.


def other_cache(s):
    return {"cache": mla.KVCache(mla.CacheSpec(layout="segmented"), s.storage)}


def one_more(tensor):
    return torch.cat([tensor, tensor[-1:]])


def three_requests(s):
    return {name: one_more(getattr(s, name)) for name in ("page_table", "kv_lens", "query_starts")}


def stale_step(s):
    step = s.builder.build(s.page_table, s.kv_lens.clone(), s.query_starts, 3)
    s.builder.build(s.page_table, s.kv_lens, s.query_starts, 3)
    return {"step": step}


def sharded_step(s):
    return {"step": s.builder.build(s.page_table, s.kv_lens, s.query_starts, 3, shard=s.shard)}


def put(name, index, value):
    """Changes a value on the device, after the step was built."""
    return lambda s: getattr(s, name).__setitem__(index, value) or {}


def wide(s, width):
    return s.v.new_zeros(len(s.v), HEADS, width)


def repeated(tensor, count):
    return tensor[:1].expand(count, *tensor.shape[1:])


def many_heads(s, count):
    return s.absorbed[:, :1].expand(-1, count, -1)


MISMATCHES = [
    ("decode", other_cache, "step was built for"),
    ("extend", other_cache, "plan is for"),
    ("MLAAttention.forward", other_cache, "step is for|step was built for"),
    ("warm_up", other_cache, "builder is for"),
    ("warm_up", lambda s: {"shard": (0, 2)}, "shard must be a Shard"),
    ("warm_up", lambda s: {"casual": False}, "unexpected keyword argument 'casual'"),
    ("decode", stale_step, "step is out of date"),
    ("MLAAttention.forward", sharded_step, "step has Shard"),
    ("MLAAttention.forward", stale_step, "step is out of date"),
    (
        "MLAAttention.plan",
        lambda s: {"builder": mla.MetadataBuilder(SPEC, 4, 2, TOKENS, s.device)},
        "builder has heads",
    ),
    ("MetadataBuilder.build", lambda s: {"causal": False}, "tree_mask is given with causal=False"),
    ("extend", lambda s: {"up_project": lambda latent: latent}, "up_project"),
    ("extend", lambda s: {"up_project": lambda x: s.up_project(x[1:])}, "up_project's k_nope has shape"),
    ("extend", lambda s: {"up_project": lambda x: [t[:, 1:] for t in s.up_project(x)]}, "up_project's k_nope has"),
    ("extend", lambda s: {"up_project": lambda x: (s.up_project(x)[0], x)}, "up_project's v has shape"),
    ("extend", lambda s: {"out": s.q[..., :64]}, "out is a view of q, from column 0"),
    ("extend", lambda s: {"out": s.q[..., 64:]}, "out is a view of q, from column 64"),
]
LIMITS = [
    ("CacheSpec", lambda s: {"page_size": 2**20 + 1}, "page_size is 1048577"),
    ("CacheSpec", lambda s: {"latent_dim": 1024}, "latent_dim is 1024"),
    ("CacheSpec", lambda s: {"rope_dim": 256}, "rope_dim is 256"),
    ("MetadataBuilder", lambda s: {"max_tokens": 2**30 // HEADS + 1}, "max_tokens is"),
    ("workspace_bytes", lambda s: {"max_tokens": 2**30 // HEADS + 1}, "max_tokens is"),
    ("MetadataBuilder", lambda s: {"heads": 4097, "batch_invariant": True}, "heads is 4097"),
    ("choose_decode", lambda s: {"heads": 4097, "batch_invariant": True}, "heads is 4097"),
    ("Shard", lambda s: {"rank": 2}, "rank is 2"),
    ("Shard", lambda s: {"world": 1025}, "world is 1025"),
    ("Shard", lambda s: {"interleave": 2**20 + 1}, "interleave is 1048577"),
    ("MetadataBuilder.build", lambda s: {"max_query_len": 65}, "tree_mask, is 65"),
    ("MetadataBuilder.build", three_requests, "max_requests is 2"),
    ("decode", lambda s: {"q": one_more(s.absorbed), "out": None}, "max_tokens is 5"),
    ("decode", lambda s: {"workspace": s.workspace[:64]}, "workspace has 64 bytes"),
    ("decode", lambda s: {"workspace": s.workspace[1:]}, "workspace must be contiguous, aligned to 16 bytes"),
    ("sparse_attention", lambda s: {"q": repeated(s.absorbed, 2**24 + 1), "out": None}, "token count is 16777217"),
    ("sparse_attention", lambda s: {"q": many_heads(s, 2**28), "out": None}, "token count is 5"),
    ("select_keys", lambda s: {"top_k": 2**14 + 1}, "top_k is 16385"),
    ("select_keys", lambda s: {"q": repeated(s.index_q, 2**24 + 1)}, "token count is 16777217"),
    ("page_table_from_slots", lambda s: {"page_size": 2**20 + 1}, "page_size is 1048577"),
    ("pack_tree_mask", lambda s: {"mask": s.mask[:, :1].repeat(1, 65)}, "mask has 65 columns"),
    ("prefill", lambda s: {"q": wide(s, 400), "k": wide(s, 400), "out": None}, "q is 400"),
    ("prefill", lambda s: {"v": wide(s, 272), "out": None}, "v is 272"),
    ("ExtendPlan", lambda s: {"chunk_tokens": 2**24 + 1}, "chunk_tokens is"),
    ("ExtendPlan", lambda s: {"query_lens": [2**30, 2**30]}, "the sum of query_lens is"),
    ("ExtendPlan", lambda s: {"prefix_lens": [2**30 + 1, 0]}, r"prefix_lens\[0\] is 1073741825"),
    ("ExtendPlan", lambda s: {"prefix_lens": [129, 0]}, "page_table has 2 columns"),
    ("MLAAttention.plan", lambda s: {"query_lens": [3, 3]}, "max_tokens is 5"),
    ("MLAAttention.plan", lambda s: {"prefix_lens": [127, 0]}, "max_positions is 128"),
]
VALUES = [
    *(
        (name, put("slots", 4, PAGES * 64), "slots holds 384")
        for name in CALLS
        if re.search(r"[ =]slots\b", CALLS[name])
    ),
    ("KVCache.copy", put("target_slots", 4, PAGES * 64), "target_slots holds 384"),
    ("KVCache.copy", put("target_slots", 4, 71), "target_slots holds 71 more than once"),
    *(
        (name, put("slots", 4, 70), "slots holds 70 more than once")
        for name in ("KVCache.write", "update_cache", "update_cache_", "MLAAttention.forward", "write_index_keys")
    ),
    *(
        (name, put("positions", 4, position), f"positions holds {position}")
        for name in ("update_cache", "update_cache_", "MLAAttention.forward")
        for position in (-1, 128)
    ),
    *(
        (name, put("page_table", (0, 1), page), f"page_table holds {page}")
        for name in ("decode", "extend", "MLAAttention.forward")
        for page in (-1, PAGES)
    ),
    *(("MetadataBuilder.build", put("kv_lens", 1, length), "kv_lens holds") for length in (-1, 257)),
    *(("sparse_attention", put("lengths", 1, length), f"lengths holds {length}") for length in (-1, 5)),
    *(
        (name, put("query_starts", index, start), "query_starts.* holds")
        for name in ("MetadataBuilder.build", "prefill")
        for index, start in ((0, -1), (2, 1), (2, 6), (1, 1))
    ),
    *(
        ("prefill", put("key_starts", index, start), "key_starts.* holds")
        for index, start in ((0, -1), (2, 3), (2, 10))
    ),
    ("page_table_from_slots", put("rows", 0, 2), "rows holds 2"),
    ("page_table_from_slots", put("slot_table", (1, 64), -1), "slot_table holds -1"),
    ("page_table_from_slots", lambda s: {"slot_table": s.slot_table.long() + 2**37}, "slot_table holds 137"),
    ("page_table_from_slots", put("slot_table", (1, 70), 200), r"slot_table\[1, 70\] is in another page"),
    ("page_table_from_slots", put("slot_table", (1, 71), 100), "holds 100, which is past the 8 tokens of its last"),
    *(("page_table_from_slots", put("kv_lens", 1, length), f"kv_lens holds {length}") for length in (-1, 129)),
    *(("MLAAttention.plan", put("page_table", (1, 0), page), f"page_table holds {page}") for page in (-1, -2)),
]


@pytest.mark.parametrize(
    ("name", "change", "message", "check"),
    [
        pytest.param(*row, check, id=f"{row[0]}: {row[2]}")
        for rows, check in ((MISMATCHES, "0"), (LIMITS, "0"), (VALUES, "1"))
        for row in rows
    ],
)
def test_mismatches_limits_and_values_on_the_device(name, change, message, check, scene, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", check)
    arguments = arguments_of(name, scene) | change(scene)
    before = bytes_of(scene, workspace=True)
    with pytest.raises((ValueError, TypeError), match=message):
        public(name)(**arguments)
    assert torch.equal(bytes_of(scene, workspace=True), before)


class NoAllocation(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not re.search("empty|zeros", str(op)), f"{op} ran before the refusal"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "change", "message"), LIMITS, ids=[f"{row[0]}: {row[2]}" for row in LIMITS])
def test_a_call_past_a_limit_is_refused_before_it_allocates(name, change, message, device):
    scene = make_scene(device)
    arguments = {key: value for key, value in (arguments_of(name, scene) | change(scene)).items() if key != "out"}
    with NoAllocation(), pytest.raises((ValueError, TypeError), match=message):
        public(name)(**arguments)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("KVCache.write", {"slots": [0, 0, -1, -1, 5]}),
        ("KVCache.read", {"slots": [5, 5]}),
        ("KVCache.copy", {"source_slots": [5, 5, -1, 0], "target_slots": [6, 7, 7, 7]}),
        ("MetadataBuilder.build", {"max_query_len": 2**31, "tree_mask": None}),
    ],
)
def test_values_that_only_look_wrong_pass_the_checks(name, changes, device, monkeypatch):
    def outcome(check):
        monkeypatch.setenv("MLA_CHECK", check)
        scene = make_scene(device)
        given = {key: scene.slots.new_tensor(new) if isinstance(new, list) else new for key, new in changes.items()}
        public(name)(**arguments_of(name, scene) | given)
        return all_bytes(scene.storage)

    assert torch.equal(outcome("1"), outcome("0"))
