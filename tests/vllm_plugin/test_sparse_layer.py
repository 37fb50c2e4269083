"""vLLM's own sparse layer, metadata and index conversion, with given positions and a hostile cache."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.engine import ON_GPU
from ci.models import checkpoints, sparse_weights

pytestmark = pytest.mark.slow

DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
HEADS, PAGE, PAGES, SCALE = 5, 64, 12, 0.1
KV_LENS, QUERY_LENS = [300, 70, 0], [1, 2, 0]  # The last request, and one more token, pad a graph.
# The cache's name, the rows between two pages, and MLA_FP8_QUERY.
CASES = {
    "unpadded": ("auto", 0, "auto"),
    "padded": ("auto", 37, "auto"),
    "padded FP8": ("fp8_e4m3", 37, "auto"),
    "padded FP8 with an FP8 query": ("fp8_e4m3", 37, "on"),
    "padded fp8_ds_mla": ("fp8_ds_mla", 37, "on"),
    "fp8 as fp8_ds_mla": ("fp8", 0, "auto"),
}


@pytest.fixture(scope="module")
def results(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse-layer-")
    return vllm_engine.run(run_cases, checkpoints.sparse(folder / "model"), folder, log=folder / "log")


@pytest.mark.parametrize("case", CASES)
def test_positions_find_their_keys(case, results):
    error, padding_is_zero, query_dtype, cache_dtype, freed = results[case]
    assert (cache_dtype == "fp8_ds_mla") == ("fp8_ds_mla" in case)
    assert freed, "vLLM could not drop the trial cache of its profiling run"
    print(f"{case}: error {error:.2g}")
    assert (query_dtype == torch.float8_e4m3fn) == ("FP8 query" in case)
    assert error < (0.01 if ON_GPU else 2e-4)
    assert padding_is_zero


def test_the_core_projects_only_what_no_other_rank_must_see_first(results):
    error, share = results["projections"]
    assert error < 0.01
    assert share == "Tensor", "under ShardQ, vLLM exchanges a rank's share of the tokens before W_UV"


def run_cases(model, folder):
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    options = vllm_engine.OPTIONS | {"attention_backend": "MLA_CORE_SPARSE"}
    config = EngineArgs(str(model), **options).create_engine_config()
    with set_current_vllm_config(config), pytest.MonkeyPatch.context() as patch:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "nccl" if ON_GPU else "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(torch.device(DEVICE))
        results = {}
        for number, (case, (cache_dtype, padding, fp8_query)) in enumerate(CASES.items()):
            patch.setenv("MLA_FP8_QUERY", fp8_query)
            config.cache_config.cache_dtype = cache_dtype
            results[case] = attend(config, make_layer(config, f"model.layers.{number}.attn", padding))
        config.cache_config.cache_dtype = "auto"
        return results | {"projections": project(config, make_layer(config, "model.layers.99.attn", 0), patch)}


def project(config, layer, patch):
    """The error of DeepSeek-V3.2's product after attention, and what a query with the heads of two ranks gets."""
    tokens, table = sum(QUERY_LENS) + 1, torch.arange(10, dtype=torch.int32).view(2, 5)
    layer.kv_cache.normal_()
    layer.impl.topk_indices_buffer[:-1, :9] = torch.arange(9)
    q, w_uv = (
        torch.randn(shape, dtype=DTYPE, device=DEVICE) for shape in ((tokens, 2 * HEADS, 576), (HEADS, 512, 128))
    )
    step = metadata(config, layer, table, tokens)
    patch.setattr("mla_vllm.backend.deferred.projected_tokens", lambda _: 128)  # Hopper's, at 16 heads.
    share, own = (layer.impl.forward_mqa(part, layer.kv_cache, step, layer)[0] for part in (q, q[:, :HEADS]))
    if not isinstance(share, torch.Tensor):
        return 0.0, type(share).__name__
    assert not isinstance(own, torch.Tensor), "the backend left W_UV to vLLM"
    out = q.new_empty(tokens, HEADS, 128).transpose(0, 1)
    torch.bmm(own.view(-1, HEADS, 512).transpose(0, 1), w_uv, out=out)
    want = share[:, :HEADS].transpose(0, 1).float() @ w_uv.float()
    return float((out - want).norm() / want.norm()), "Tensor"


def make_layer(config, name, padding):
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.utils.torch_utils import set_default_torch_dtype

    with torch.device(DEVICE), set_default_torch_dtype(DTYPE):
        positions = torch.full((sum(QUERY_LENS) + 1, sparse_weights.TOP_K), -1, dtype=torch.int32)
        sizes = HEADS, SCALE, 128, 64, 128, 128, 512, ColumnParallelLinear(512, HEADS * 256, bias=False)
        layer = MLAAttention(
            *sizes, cache_config=config.cache_config, prefix=name, use_sparse=True, topk_indices_buffer=positions
        )
    layer._k_scale.fill_(0.03)
    layer._q_scale.fill_(0.02)
    width = 656 if layer.kv_cache_dtype == "fp8_ds_mla" else 576
    memory = torch.empty(PAGES, PAGE + padding, width, dtype=DTYPE if layer.kv_cache_dtype == "auto" else torch.uint8)
    memory.view(torch.uint8).fill_(0xFF)  # NaN in every format.
    layer.kv_cache = memory.to(DEVICE)[:, :PAGE]
    return layer


def attend(config, layer):
    """The layer's relative error, given the keys as the cache rounded them."""
    torch.manual_seed(0)
    impl, tokens = layer.impl, sum(QUERY_LENS) + 1
    table = torch.randperm(PAGES, dtype=torch.int32)[:10].view(2, 5)
    slots = [
        (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[:n] for pages, n in zip(table, KV_LENS[:2], strict=True)
    ]
    written = torch.cat(slots).to(DEVICE)
    latent, k_rope = torch.randn(len(written), 576, dtype=DTYPE, device=DEVICE).split([512, 64], 1)
    impl.do_kv_cache_update(latent, k_rope[:, None], layer.kv_cache, written, layer.kv_cache_dtype, layer._k_scale)

    q = torch.randn(tokens, HEADS, 576, dtype=DTYPE, device=DEVICE)
    query = q.split([512, 64], -1)
    if impl.supports_quant_query_input:
        query = (q / layer._q_scale).to(impl.query_dtype)
        q = query.float() * layer._q_scale

    cache, expected = impl.cache(layer.kv_cache, layer._k_scale), []
    for token, request in enumerate(torch.repeat_interleave(torch.tensor(QUERY_LENS))):
        chosen = torch.randperm(KV_LENS[request])[: sparse_weights.TOP_K]
        impl.topk_indices_buffer[token, torch.randperm(sparse_weights.TOP_K)[: len(chosen)]] = chosen.int().to(DEVICE)
        keys = torch.cat(cache.read(slots[request][chosen].to(DEVICE), torch.float32), 1)
        expected.append((q[token].float() @ keys.T * SCALE).softmax(-1) @ keys[:, :512])

    # The layer is passed other memory than its own, as under a gathered context.
    passed, layer.kv_cache = layer.kv_cache, torch.zeros_like(layer.kv_cache)
    out, _ = impl.forward_mqa(query, passed, metadata(config, layer, table, tokens), layer)
    exact, memory = torch.stack(expected), StorageWeakRef(passed.untyped_storage())
    del passed, cache
    layer.kv_cache = torch.tensor([])
    gc.collect()
    error = float((out[:-1] - exact).norm() / exact.norm())
    return error, not out[-1].any(), impl.query_dtype, layer.kv_cache_dtype, memory.expired()


def metadata(config, layer, table, tokens):
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    starts = torch.tensor([0, *QUERY_LENS]).cumsum(0).int()
    batch = CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(KV_LENS, dtype=torch.int32, device=DEVICE),
        num_reqs=len(KV_LENS),
        num_actual_tokens=tokens,
        max_query_len=max(QUERY_LENS),
        max_seq_len=max(KV_LENS),
        block_table_tensor=torch.cat([table, torch.full_like(table[:1], 1 << 20)]).to(DEVICE),
        slot_mapping=torch.full((tokens,), -1, device=DEVICE),
    )
    spec = MLAAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=576, dtype=layer.kv_cache.dtype)
    builder = layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, torch.device(DEVICE))
    return builder.build(0, batch)
