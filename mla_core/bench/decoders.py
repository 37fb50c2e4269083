"""Each decode implementation as a contestant.

Planning is done here and not timed, since an engine plans once for all its layers. `launch(layer, replan=True)`
plans again first.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
import triton

import mla_core as mla
from mla_core.absorbed.plan import Step
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Contestant
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import SCALE
from mla_core.runtime import devices

PEER_BOUND = 0.01
FP8_PEER_BOUND = 0.05  # For a kernel that rounds probabilities to FP8.
FA3_GRAPH_SPLITS = 32  # What vLLM passes under CUDA graphs; 0 leaves the choice to the kernel.


def planner(batch: Batch, **modes: bool) -> Callable[[], Step]:
    spec, (heads, query_len), sizes = batch.case.spec, batch.case.shape, (len(batch.kv_lens), len(batch.q))
    builder = mla.MetadataBuilder(spec, heads, *sizes, batch.device, **modes)
    tables = (batch.page_table, batch.kv_lens, batch.query_starts)
    return lambda: builder.build(*tables, max_query_len=query_len, tree_mask=batch.tree_mask)


def ours(batch: Batch, name: str = "mla-core", **modes: bool) -> Contestant:
    """`modes` are the builder's."""
    shape = batch.case.shape
    choice = mla.choose_decode(batch.case.spec, *shape, batch.device, batch.q.dtype, **modes)
    plan = planner(batch, **modes)
    step = plan()

    def launch(layer: int, replan: bool = False) -> torch.Tensor:
        nonlocal step
        step = plan() if replan else step
        return mla.decode(batch.q, batch.cache(layer), step, scale=SCALE)

    return Contestant(name, "ours", launch, len(batch.caches), batch.error, detail=choice.summary)


def ours_under(setting: Callable[[], AbstractContextManager[Any]], batch: Batch, name: str) -> Contestant:
    """Planned and launched inside `setting()`, which changes the kernels that are chosen."""
    with setting():
        contestant = ours(batch, name)

    def launch(layer: int, replan: bool = False) -> torch.Tensor:
        with setting():
            return contestant.launch(layer, replan)

    return contestant._replace(launch=launch)


@contextmanager
def portable_kernels(shared_bytes: int | None = None) -> Iterator[None]:
    """The portable kernels, with the tiles that they would have in `shared_bytes` of shared memory."""
    describe = devices.describe

    def smaller(device: torch.device) -> devices.Device:
        real = describe(device)
        return real._replace(shared_bytes=min(real.shared_bytes, shared_bytes or real.shared_bytes))

    with mock.patch.dict("os.environ", MLA_KERNELS="portable"), mock.patch.object(devices, "describe", smaller):
        yield


def hopper_peers(batch: Batch, peers: Peers) -> list[Contestant]:
    """FlashMLA and FlashAttention-3, which has no FP8 MLA kernel. `batch` must be of a standard case."""
    if batch.case.spec.is_fp8:
        return [flashmla_fp8(batch, ops)] if (ops := peers.ops("flashmla-fp8")) else []
    contestants = [flashmla(batch, ops)] if (ops := peers.ops("flashmla")) else []
    return contestants + fa3_peers(batch, peers)


def fa3_peers(batch: Batch, peers: Peers) -> list[Contestant]:
    ops = peers.ops("fa3")
    return [fa3(batch, ops, "fa3", FA3_GRAPH_SPLITS), fa3(batch, ops, "fa3-auto", 0)] if ops else []


def flashmla(batch: Batch, ops: Any) -> Contestant:
    q, latent = batch.q.unflatten(0, (-1, batch.case.shape.query_len)), batch.case.spec.latent_dim
    plan = [None, None]  # The op plans when it is given no plan, and returns the one it used.

    def launch(layer: int, replan: bool = False) -> torch.Tensor:
        given = [None, None] if replan else plan
        out, _, *plan[:] = ops.dense_decode_fwd(
            q, _one_head(batch, layer), latent, batch.kv_lens, batch.page_table, SCALE, True, *given, None
        )
        return out

    launch(0)
    return _peer("flashmla", batch, launch)


def flashmla_fp8(batch: Batch, ops: Any) -> Contestant:
    heads, query_len = batch.case.shape
    q, latent = batch.q.unflatten(0, (-1, query_len)), batch.case.spec.latent_dim
    one = torch.ones(1, device=batch.device)
    plan: list[torch.Tensor] = []

    def launch(layer: int, replan: bool = False) -> torch.Tensor:
        if replan or not plan:
            plan[:] = ops.get_mla_decoding_metadata_dense_fp8(batch.kv_lens, query_len * heads, 1)
        return ops.fwd_kvcache_mla_fp8(
            q, _one_head(batch, layer), latent, batch.kv_lens, batch.page_table, SCALE, True, *plan, one, one
        )[0]

    launch(0)
    return _peer("flashmla", batch, launch)._replace(bound=FP8_PEER_BOUND)


def fa3(batch: Batch, ops: Any, name: str, splits: int) -> Contestant:
    spec, (heads, query_len), lengths = batch.case.spec, batch.case.shape, batch.case.traffic.lengths
    widths = (spec.latent_dim, spec.rope_dim)
    q_latent, q_rope = batch.q.split(widths, -1)
    common = {
        "cu_seqlens_q": batch.query_starts, "seqused_k": batch.kv_lens, "max_seqlen_q": query_len,
        "max_seqlen_k": max(lengths), "is_causal": True, "window_size_left": -1, "window_size_right": -1,
        "num_splits": splits, "sm_margin": 0,
    }  # fmt: skip
    make_plan = bind(
        ops.get_scheduler_metadata, **common, batch_size=len(lengths), num_heads=heads, num_heads_k=1,
        headdim=spec.rope_dim, headdim_v=spec.latent_dim, qkv_dtype=spec.dtype, page_size=spec.page_size,
        max_seqlen_k_new=0, has_softcap=False,
    )  # fmt: skip
    attend = bind(
        ops.fwd, **common, q=q_rope, q_v=q_latent, page_table=batch.page_table, softmax_scale=SCALE, softcap=0.0,
        is_rotary_interleaved=True, cp_world_size=1, cp_rank=0,
    )  # fmt: skip
    plan = make_plan()

    def launch(layer: int, replan: bool = False) -> torch.Tensor:
        nonlocal plan
        plan = make_plan() if replan else plan
        latents, ropes = _one_head(batch, layer).split(widths, -1)
        return attend(k=ropes, v=latents, scheduler_metadata=plan)[0]

    return _peer(name, batch, launch)


def bind(op: Any, **fixed: Any) -> Callable[..., Any]:
    """Calls `op` by argument name, with None for each that is not given. FlashAttention-3's take up to 37."""
    arguments = dict.fromkeys(argument.name for argument in op.default._schema.arguments) | fixed
    return lambda **more: op(*(arguments | more).values())


def triton_mla(batch: Batch, peers: Peers) -> list[Contestant]:
    """The two kernels of vLLM's `TRITON_MLA` backend, without the fills and copies that it makes around them."""
    spec, (heads, query_len), device = batch.case.spec, batch.case.shape, batch.device
    # The backend's rule for the split count.
    splits = triton.next_power_of_2(max(1, max(batch.case.traffic.lengths) // 512))
    splits = min(splits, 2 * devices.describe(device).processors)
    if len(batch.q) * heads * splits * (spec.latent_dim + 1) >= 1 << 31:
        peers.leave_out("TRITON_MLA in some cells", "its scratch would pass 2^31 elements")
        return []
    try:  # Written in Python, so this peer alone needs vLLM itself.
        kernels = importlib.import_module("vllm.v1.attention.ops.triton_decode_attention")
    except ImportError as error:
        peers.leave_out("TRITON_MLA", f"it needs vLLM installed ({error})")
        return []

    # It has no causal mask: each query token is a request with its own length.
    table = batch.page_table.repeat_interleave(query_len, 0)
    lengths = (batch.kv_lens[:, None] + torch.arange(1 - query_len, 1, dtype=torch.int32, device=device)).flatten()
    q = batch.q.bfloat16() if spec.is_fp8 else batch.q
    out, lse = q.new_empty(len(q), heads, spec.latent_dim), torch.empty(len(q), heads, device=device)
    scratch, one = torch.empty(len(q), heads, splits, spec.latent_dim + 1, device=device), torch.ones((), device=device)

    def launch(layer: int) -> torch.Tensor:
        keys = _one_head(batch, layer)
        kernels.decode_attention_fwd(
            q, keys, keys[..., : spec.latent_dim], out, lse, table, lengths, scratch, splits, SCALE, spec.page_size,
            k_scale=one, v_scale=one, is_mla=True,
        )  # fmt: skip
        return out

    return [_peer("triton-mla", batch, launch)]


def _one_head(batch: Batch, layer: int) -> torch.Tensor:
    return batch.cache(layer).storage.unsqueeze(2)


def _peer(name: str, batch: Batch, launch: Callable[..., torch.Tensor]) -> Contestant:
    return Contestant(name, "peer", launch, len(batch.caches), batch.error, PEER_BOUND)
