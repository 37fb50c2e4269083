"""FlashInfer's MLA kernels as contestants. It compiles them with nvcc on first use, which takes minutes."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mla_core.bench.batch import Batch
from mla_core.bench.cells import Contestant
from mla_core.bench.decoders import FP8_PEER_BOUND, PEER_BOUND
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import SCALE

WORKSPACE_BYTES = 128 << 20  # As its manual suggests.
SPECIAL_HEADS = 8  # Its all-FP8 kernel and its sparse kernel take no other count.
SPARSE_TOKENS, SPARSE_TOP_K = 64, 2048  # The most, and the only.

Launch = Callable[[int], torch.Tensor]


def dense(batch: Batch, peers: Peers) -> list[Contestant]:
    """`BatchMLAPagedAttentionWrapper`, on the backend that it chooses. It plans on the host, which is not timed."""
    all_fp8 = batch.case.spec.is_fp8 and batch.case.shape.heads == SPECIAL_HEADS
    # Its other kernels take a 16-bit query, and would widen an FP8 one in every call.
    q = batch.q.bfloat16() if batch.case.spec.is_fp8 and not all_fp8 else batch.q
    bound = FP8_PEER_BOUND if all_fp8 else PEER_BOUND
    return _peer(partial(_wrapper, batch, q), batch, len(batch.caches), bound, peers)


def sparse(batch: Batch, indices: torch.Tensor, layers: int, peers: Peers) -> list[Contestant]:
    """`sparse_mla_decode_sm90`, in the few cells that it takes."""
    case, (tokens, top_k) = batch.case, indices.shape
    if (case.spec.format, case.shape.heads, top_k) != ("fp8_ds_mla", SPECIAL_HEADS, SPARSE_TOP_K):
        return []
    return _peer(partial(_sparse, batch, indices), batch, layers, PEER_BOUND, peers) if tokens <= SPARSE_TOKENS else []


def _peer(plan: Callable[[Any], Launch], batch: Batch, layers: int, bound: float, peers: Peers) -> list[Contestant]:
    if batch.device.type != "cuda" or torch.version.hip:
        peers.leave_out("FlashInfer", "it needs an NVIDIA GPU")
        return []
    try:
        flashinfer = importlib.import_module("flashinfer")
        launch = plan(flashinfer.mla)
        launch(0)
    except ImportError as error:
        peers.leave_out("FlashInfer", f"it needs flashinfer-python installed ({error})")
    except (AttributeError, RuntimeError, ValueError) as error:
        peers.leave_out("FlashInfer in some cells", f"it raised {error!r:.200}")
    else:
        peers.versions["flashinfer"] = flashinfer.__version__
        return [Contestant("flashinfer", "peer", launch, layers, batch.error, bound)]
    return []


def _wrapper(batch: Batch, q: torch.Tensor, mla: Any) -> Launch:
    spec = batch.case.spec
    wrapper = mla.BatchMLAPagedAttentionWrapper(torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=batch.device))
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.dense(batch.query_starts, batch.page_table, batch.kv_lens),
        num_heads=batch.case.shape.heads, head_dim_ckv=spec.latent_dim, head_dim_kpe=spec.rope_dim,
        page_size=spec.page_size, causal=True, sm_scale=SCALE, q_data_type=q.dtype, kv_data_type=spec.dtype,
        scale_mode="kv-per-tensor" if spec.is_fp8 else "default",
    )  # fmt: skip
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if spec.is_fp8 else {}
    return lambda layer: wrapper.run(query=q, kv_cache=batch.cache(layer).storage, **scales)


def _sparse(batch: Batch, indices: torch.Tensor, mla: Any) -> Launch:
    steps = len(batch.kv_lens), batch.case.shape.query_len
    q, lists, lengths = batch.q.unflatten(0, steps), indices.unflatten(0, steps), batch.kv_lens.clamp(max=SPARSE_TOP_K)
    workspace = torch.empty(mla.get_sparse_mla_sm90_workspace_size_bytes(*steps), dtype=torch.uint8, device=q.device)

    def launch(layer: int) -> torch.Tensor:
        pages = batch.cache(layer).storage.view(torch.uint8)
        return mla.sparse_mla_decode_sm90(q, pages, lists, lengths, workspace, sm_scale=SCALE, backend="specialized")

    return launch
