"""A repeated call is replayed, and nothing but its speed shows that. The interpreter replays as a GPU does."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

import mla_core as mla
from mla_core.absorbed.bind import scratch_bytes
from mla_core.runtime import binding, checks, direct
from mla_core.runtime.binding import bound
from mla_core.runtime.checks import FP8
from mla_core.runtime.launch import UNSCALED, allocate, launch, warn
from mla_core.testing.measures import same_bits
from tests.public.calls import arguments_of, bytes_of, make_scene, public, tensors_in

BOUND = [
    "KVCache.write", "KVCache.read", "KVCache.copy", "update_cache", "update_cache_", "MetadataBuilder.build",
    "page_table_from_slots", "pack_tree_mask", "decode", "sparse_attention", "merge", "prefill",
    "update_cache, absorbing", "MetadataBuilder.build, sharing", "sparse_attention, in two caches",
]  # fmt: skip
OPTIONAL = {"out", "workspace"}


@pytest.fixture(autouse=True)
def afresh():
    binding.forget()


@pytest.fixture
def recordings():
    """Counts the calls that were not replayed."""
    with mock.patch.object(binding, "Recording", wraps=binding.Recording) as counter:
        yield counter


def without_the_interpreter():
    """For a call whose results nobody reads. It is bound all the same."""
    return mock.patch.object(InterpretedFunction, "run", lambda *_, **__: None)


def outcome(name, scene, without=()):
    arguments = {key: value for key, value in arguments_of(name, scene).items() if key not in without}
    results = tensors_in(public(name)(**arguments))
    return [result[:, 0] if name == "page_table_from_slots" else result for result in results] + [bytes_of(scene)]


@pytest.mark.parametrize(
    ("name", "without"),
    [(name, ()) for name in (*BOUND, "extend")] + [(name, OPTIONAL) for name in ("decode", "merge")],
)
def test_a_replay_on_other_tensors_gives_the_bits_of_a_plain_call(name, without, device, recordings, monkeypatch):
    with without_the_interpreter():
        outcome(name, first := make_scene(device), without)
    second, third = make_scene(device), make_scene(device)
    for tensor in tensors_in(list(vars(first).values())):
        tensor.zero_()
    untouched, recordings.call_count = bytes_of(first, workspace=True), 0
    got = outcome(name, second, without)
    assert recordings.call_count == 0
    assert torch.equal(bytes_of(first, workspace=True), untouched)
    monkeypatch.setenv("MLA_CHECK", "1")
    assert all(map(same_bits, got, outcome(name, third, without)))


@pytest.mark.parametrize("name", BOUND)
def test_an_op_does_nothing_that_a_replay_would_leave_out(name, device):
    class OnlyViewsAndNewTensors(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.is_view or str(op).split(".")[1] == "empty", op
            return op(*args, **kwargs or {})

    arguments = {key: value for key, value in arguments_of(name, make_scene(device)).items() if key not in OPTIONAL}
    binding.forget()
    with mock.patch.object(binding.Binding, "replay") as replay, OnlyViewsAndNewTensors():
        public(name)(**arguments)
    assert replay.call_count == 1


def test_a_sparse_call_plans_in_its_workspace_if_there_is_room(device):
    scene = make_scene(device)
    whole, results = scene.workspace, []
    only_partials = scratch_bytes(scene.builder.partial_rows, 512, torch.bfloat16)
    for size, allocations in ((len(whole), 0), (only_partials, 1)):
        scene.workspace = whole[:size]
        arguments = arguments_of("sparse_attention", scene) | {"return_lse": False}
        with mock.patch.object(binding, "Binding", wraps=binding.Binding) as made:
            results.append(mla.sparse_attention(**arguments).clone())
        assert len(made.call_args.args[0].allocations) == allocations
    assert same_bits(*results)


def test_layers_with_scales_of_their_own_share_a_binding(device, recordings, monkeypatch):
    scene, spec = make_scene(device), mla.CacheSpec(dtype=FP8)
    builder = mla.MetadataBuilder(spec, scene.heads, 2, 5, device)
    step, q = builder.build(scene.page_table, scene.kv_lens, scene.query_starts, 3), scene.absorbed.to(FP8)
    caches = [mla.KVCache(mla.CacheSpec(dtype=FP8), scene.storage.to(FP8), scale) for scale in (1.0, 0.5)]

    def layers():
        first = mla.decode(q, caches[0], step, scale=0.1, q_scale=2.0)
        caches[0].scale = 3.0
        later = [mla.decode(q, cache, step, scale=0.05, q_scale=cache.scale / 2) for cache in caches]
        caches[0].scale = 1.0
        return [first, *later]

    recordings.call_count = 0
    got = layers()
    assert recordings.call_count == 1
    monkeypatch.setenv("MLA_CHECK", "1")
    assert all(map(same_bits, got, layers()))


def test_a_tensor_that_an_argument_holds_is_looked_at_again(device):
    scene = make_scene(device)
    outcome("update_cache_", scene)
    scene.cos_sin.data = scene.cos_sin[:, :32]
    with pytest.raises(ValueError, match="cos_sin has shape"):
        outcome("update_cache_", scene)


def test_a_cache_whose_storage_has_moved_is_followed(device):
    scene = make_scene(device)
    before, old = scene.cache.read(scene.slots)[0], scene.storage.data
    scene.storage.data = torch.stack([old, -old], 1)[:, 1]
    assert torch.equal(scene.cache.read(scene.slots)[0], -before)


@pytest.mark.parametrize("name", ["update_cache_", "decode", "prefill"])
def test_a_binding_keeps_nothing_alive(name, device):
    scene = make_scene(device)
    with without_the_interpreter():
        results = outcome(name, scene, OPTIONAL)
    held = [scene.cache, scene.step, scene.builder, *tensors_in([*vars(scene).values(), scene.builder.plan, results])]
    references = [weakref.ref(item) for item in held]
    del scene, results, held
    gc.collect()
    assert not [reference() for reference in references if reference() is not None]


@triton.jit
def add_scaled(x, y, out, scale):
    index = tl.arange(0, 4)
    tl.store(out + index, tl.load(x + index) + scale * tl.load(y + index))


def toy_op(operands=lambda x, y, scale: (x, y, scale)):
    """An op that passes `operands` of its arguments to `add_scaled`."""

    @bound
    def op(x, y, scale=UNSCALED):
        x, y, scale = operands(x, y, checks.positive("scale", scale))
        launch(add_scaled, (1,), x.device, x, y, out := allocate((4,), x.dtype, x.device), scale)
        return out

    return op


@pytest.fixture
def x(device):
    return torch.arange(32.0, device=device)


def test_one_tensor_for_two_arguments_and_then_two(x):
    op, y = toy_op(), x * 10
    assert [op(x, x)[1], op(x, y)[1], op(y, x, 2.0)[1], op(x, x)[1]] == [2, 11, 12, 2]


@pytest.mark.parametrize("order", [1, -1])
def test_a_view_that_lay_inside_two_arguments(order, x):
    op = toy_op(lambda x, y, scale: (x[4:], y[:4], scale))
    calls = [(x[:16], x[4:20], 8), (x[:16], x[8:24], 12), (x[8:24], x[:16], 12), (x[:16], x[16:] * 2, 36)][::order]
    assert [op(first, second)[0] for first, second, _ in calls] == [want for _, _, want in calls]


def test_a_scale_that_the_op_computes_is_computed_again(x):
    op = toy_op(lambda x, y, scale: (x, y, scale * 2))
    assert [op(x, x, scale)[1] for scale in (0.5, 0.5, 1.0, 3, 2.0)] == [2, 2, 3, 7, 5]


def test_a_tensor_from_nowhere_is_an_error(x):
    with pytest.raises(RuntimeError, match="neither the op's argument nor from `allocate`"):
        toy_op(lambda x, y, scale: (x.clone(), y, scale))(x, x)


def test_a_replay_warns_again_at_its_caller(x):
    op = toy_op(lambda *operands: warn("slow") or operands)
    for _ in range(2):
        with pytest.warns(UserWarning, match="slow") as caught:
            op(x, x)
        assert [warning.filename for warning in caught] == [__file__]


def test_bindings_are_bounded(x, monkeypatch):
    monkeypatch.setattr(binding, "MAX_BINDINGS", 3)
    op = toy_op()
    assert [op(x[:size], x)[1] for size in range(4, 12)] == [2] * 8
    assert 0 < len(binding._tables[-1]) <= 3


def test_settings_that_change_at_run_time_are_followed(device, monkeypatch):
    scene = make_scene(device)
    with mock.patch.object(binding.Binding, "replay", autospec=True, side_effect=binding.Binding.replay) as replay:
        for name, value, replays in (("MLA_KERNELS", "auto", 1), ("MLA_KERNELS", "torch", 0), ("MLA_CHECK", "1", 0)):
            with monkeypatch.context() as patch:
                patch.setenv(name, value)
                replay.reset_mock()
                outcome("KVCache.read", scene)
            assert replay.call_count == replays


@pytest.mark.gpu
def test_a_launch_hook_sees_a_call_that_was_bound_before(device, monkeypatch):
    scene, seen = make_scene(device), []
    outcome("decode", scene)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda hook: seen.append(hook.get()["name"])])
    outcome("decode", scene)
    assert [name.partition("_")[2] for name in seen] == ["decode", "combine"]


@pytest.mark.gpu
def test_a_replay_makes_its_tensors_device_current(x):
    op = toy_op()
    op(x, x)
    with (
        mock.patch.object(direct, "current_device", side_effect=[x.device.index + 1, x.device.index]),
        mock.patch.object(torch.cuda, "device") as guard,
    ):
        out = op(x, x)
    guard.assert_called_once_with(x.device.index)
    assert out[1] == 2
