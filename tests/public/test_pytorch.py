"""PyTorch's conventions: `torch.compile`, its global defaults, the current stream, and the tensors' own device."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
from torch._dynamo.testing import CompileCounterWithBackend

import mla_core as mla
from mla_core.runtime import compile as tracing
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import DecodeCase
from mla_core.testing.measures import relative_error, same_bits
from tests.public.calls import CALLS, arguments_of, bytes_of, make_scene, public, tensors_in

# These run once at start-up, or plan from lengths on the host.
SET_UP = {
    "CacheSpec", "KVCache", "KVCache.allocate", "Rotary", "Shard", "MetadataBuilder", "workspace_bytes", "ExtendPlan",
    "decode_is_cheaper", "MLAAttention", "MLAAttention.plan", "choose_decode", "warm_up",
    "count_absorbed", "find_shared_prefixes", "choose_prefill", "extend_bytes", "sharing_pays",
    "max_projected_tokens",
}  # fmt: skip
OPS = [name for name in CALLS if name not in SET_UP]


@pytest.fixture(autouse=True)
def afresh(device, monkeypatch):
    """An op is opaque to torch, so on a CPU the references show as much as the interpreter would, and far sooner."""
    torch.compiler.reset()
    if device.type == "cpu":
        monkeypatch.setenv("MLA_KERNELS", "torch")


def run(function, name, scene, without=()):
    arguments = {key: value for key, value in arguments_of(name, scene).items() if key not in without}
    results = tensors_in(function(**arguments))
    if name == "page_table_from_slots":  # Its other entries hold anything.
        results = [results[0][:, 0]]
    return [*results, bytes_of(scene)]


def assert_same(got, want):
    assert [(tensor.shape, tensor.dtype) for tensor in got] == [(tensor.shape, tensor.dtype) for tensor in want]
    assert all(map(same_bits, got, want))


@pytest.mark.parametrize("name", OPS)
def test_a_compiled_op_gives_and_writes_the_same_bits(name, device):
    compiled = torch.compile(public(name), fullgraph=True, backend="aot_eager")
    optional = {"out", "workspace", "return_lse", "dtype"}
    for without in [()] + [optional] * bool(optional & arguments_of(name, make_scene(device)).keys()):
        assert_same(
            run(compiled, name, make_scene(device), without), run(public(name), name, make_scene(device), without)
        )


def two_layers(s, cache):
    """As an engine's: the query is FP8, and the keys are slices of one projection."""
    step = s.builder.build(s.page_table, s.kv_lens, s.query_starts, s.max_query_len)
    keys, q_latent = torch.cat([s.latent, s.k_rope], 1) * 2, s.q_latent
    for _ in range(2):
        rotation = {"rotary": s.rotary, "positions": s.positions}
        q = mla.update_cache(cache, s.slots, *keys.split([512, 64], 1), q_latent, s.q_rope, q_scale=0.5, **rotation)
        q_latent = mla.decode(q, cache, step, scale=s.scale, q_scale=0.5) * 2
        keys = keys * 0.5
    return q_latent, step


def fp8_scene(device, shorter=0):
    scene = make_scene(device, shorter)
    spec, scene.max_query_len = mla.CacheSpec(dtype=FP8), 3 - shorter + shorter // 2
    scene.storage = torch.stack([scene.storage] * 2, 1).to(FP8)[:, 1]
    scene.builder = mla.MetadataBuilder(spec, scene.heads, scene.max_requests, scene.max_tokens, device)
    return scene, mla.KVCache(spec, scene.storage, scene.cache_scale)


def test_other_batches_share_one_graph(device):
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(two_layers, fullgraph=True, dynamic=True, backend=counter)
    for shorter in (1, 0, 2):
        (scene, cache), (other, other_cache) = fp8_scene(device, shorter), fp8_scene(device, shorter)
        assert_same([compiled(scene, cache)[0], bytes_of(scene)], [two_layers(other, other_cache)[0], bytes_of(other)])
    assert counter.frame_count == 1


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_kernels_get_the_plan_that_a_compiled_build_wrote(batch_invariant, device, monkeypatch):
    """The references read no plan."""
    monkeypatch.setenv("MLA_KERNELS", "auto")
    heads = 64 if device.type == "cuda" else 1
    case = DecodeCase(mla.CacheSpec(), heads, [300, 5], 1, device, batch_invariant=batch_invariant)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(builder):
        step = builder.build(case.page_table, case.kv_lens, case.query_starts, 1)
        return mla.decode(case.q, case.cache, step, scale=case.scale, workspace=case.workspace, return_lse=True)

    case.verify(*attend(case.builder))


@pytest.mark.slow
def test_inductor_writes_the_cache_where_it_is(device):
    """A copy of the pool for each write would give the right answer too."""
    (scene, cache), (other, other_cache), pools = fp8_scene(device), fp8_scene(device), set()
    put_together = tracing._put_together

    def note_pools(*arguments):
        if "cache" in (whole := put_together(*arguments)):
            pools.add(whole["cache"].storage.data_ptr())
        return whole

    with mock.patch.object(tracing, "_put_together", note_pools):
        out, step = torch.compile(two_layers, fullgraph=True)(scene, cache)
    assert_same([out, bytes_of(scene)], [two_layers(other, other_cache)[0], bytes_of(other)])
    assert pools == {cache.storage.data_ptr()}
    assert mla.decode(scene.absorbed.to(FP8), cache, step, scale=1.0).isfinite().all()  # The step outlives the graph.


@pytest.mark.gpu
def test_inductors_own_graphs_follow_their_inputs(device):
    compiled = torch.compile(lambda s: mla.decode(s.absorbed * 2, s.cache, s.step, scale=0.1), mode="reduce-overhead")
    scene = make_scene(device)
    torch._dynamo.mark_static_address(scene.storage)
    for _ in range(4):
        scene.kv_lens -= 1
        scene.step = scene.builder.build(scene.page_table, scene.kv_lens, scene.query_starts, 3)
        assert same_bits(compiled(scene), mla.decode(scene.absorbed * 2, scene.cache, scene.step, scale=0.1))


def test_a_compiled_layer_takes_a_mixed_step(device):
    scene = make_scene(device)
    step = scene.layer.plan(scene.builder, scene.page_table, scene.query_lens, scene.prefix_lens)
    got = torch.compile(scene.layer, fullgraph=True, backend="eager")(scene.hidden, scene.cache, step)
    assert relative_error(got, scene.layer(scene.hidden, scene.cache, step)) == 0


@pytest.mark.parametrize("name", OPS)
def test_no_op_records_a_gradient(name, device):
    scene = make_scene(device)
    for key, value in arguments_of(name, scene).items():
        for tensor in tensors_in(value):
            tensor.requires_grad_(key != "out" and tensor.is_floating_point())
    results = tensors_in(public(name)(**arguments_of(name, scene)))
    assert not [tensor for tensor in (*results, scene.cache.storage) if tensor.requires_grad]


@contextlib.contextmanager
def other_defaults(device):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast(device.type, torch.float16):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", OPS)
def test_torchs_defaults_and_autocast_change_no_result(name, device):
    want, scene = run(public(name), name, make_scene(device)), make_scene(device)
    scene.up_project = torch.autocast(device.type, enabled=False)(scene.up_project)  # The caller's own product.
    with other_defaults(device):
        assert_same(run(public(name), name, scene), want)


def test_nor_do_they_change_a_mixed_step_over_packed_pages(device):
    def attend(scene):
        spec = mla.CacheSpec(dtype=FP8, format="fp8_ds_mla")
        cache, builder = mla.KVCache.allocate(spec, 6, device), mla.MetadataBuilder(spec, scene.heads, 2, 5, device)
        step = scene.layer.plan(builder, scene.page_table, scene.query_lens, scene.prefix_lens)
        return [scene.layer(scene.hidden, cache, step), cache.storage]

    want, scene = attend(make_scene(device)), make_scene(device)
    with other_defaults(device):
        assert_same(attend(scene), want)


def test_a_compiled_op_still_checks_its_arguments(device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "1")
    scene, write = make_scene(device), torch.compile(mla.KVCache.write, fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match="slots holds 1070"):
        write(scene.cache, scene.slots + 1000, scene.latent, scene.k_rope)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_an_op_runs_on_the_current_stream(name, device, kernels):
    """The stream is kept busy before it restores the operands, so a kernel on any other would read zeros."""
    want, scene = run(public(name), name, make_scene(device)), make_scene(device)
    operands = tensors_in(list(vars(scene).values()))
    saved = [tensor.clone() for tensor in operands]
    torch._foreach_zero_(operands)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        torch._foreach_copy_(operands, saved)
        assert_same(run(public(name), name, scene), want)


def in_a_new_thread(function):
    def call(**arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, **arguments).result()

    return call


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("check", ["0", pytest.param("1", marks=pytest.mark.gpu)])
def test_an_op_runs_in_a_thread_that_has_made_no_cuda_call(name, check, device, monkeypatch):
    """Such a thread has no CUDA context. Both scenes stay alive, so that the second needs descriptors of its own."""
    monkeypatch.setenv("MLA_CHECK", check)
    first, second = make_scene(device), make_scene(device)
    want = run(public(name), name, first)
    assert_same(run(in_a_new_thread(public(name)), name, second), want)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPS if name != "MLAAttention.forward"])
def test_a_new_thread_can_add_an_op_to_a_capture(name, device):
    """cuBLAS cannot start in a new thread inside a capture, so nothing here multiplies in torch."""
    first, second = make_scene(device), make_scene(device)
    first.up_project = second.up_project = lambda latent: latent.unflatten(1, (4, 128))[:, :3].split(64, -1)
    want, graph, stream = run(public(name), name, first), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def on_the_stream(**arguments):
        torch.cuda.set_stream(stream)
        return public(name)(**arguments)

    with torch.cuda.graph(graph, stream=stream):
        got = run(in_a_new_thread(on_the_stream), name, second)
    graph.replay()
    assert_same(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_every_launch_is_made_with_its_tensors_device_current(name, device, kernels, monkeypatch):
    """With one GPU, this is as near as a test comes to the next one."""
    scene, entered, launches = make_scene(device), [], []

    class Guard(torch.cuda.device):
        def __enter__(self):
            entered.append(self.idx)
            return super().__enter__()

        def __exit__(self, *error):
            entered.pop()
            return super().__exit__(*error)

    monkeypatch.setattr(torch.cuda, "device", Guard)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: launches.append(entered[-1:])])
    run(public(name), name, scene)  # A hook rules out a replay, so `tests/runtime` holds that to the same.
    assert launches and all(current == [device.index] for current in launches)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", OPS)
def test_an_op_runs_on_a_device_that_is_not_current(name, kernels):
    first, second = (run(public(name), name, make_scene(torch.device("cuda", index))) for index in (0, 1))
    assert torch.cuda.current_device() == 0 and all(tensor.device.index == 1 for tensor in second)
    assert_same([tensor.cuda() for tensor in second], first)
