import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mla_core as mla
from mla_core.formats.layouts import LAYOUTS
from mla_core.runtime.checks import FP8
from mla_core.testing.measures import relative_error
from tests.layer.models import (
    KIMI_K3,
    LENGTH,
    MODELS,
    SMALL,
    YARN,
    checkpoint,
    hidden_states,
    kimi_k3_formula,
    run_transformers,
)
from tests.layer.server import Server


@pytest.fixture
def exact(monkeypatch):
    """Builds layers that run the references in float32."""
    monkeypatch.setenv("MLA_KERNELS", "torch")
    return functools.partial(mla.MLAAttention, dtype=torch.float32, device="cpu")


def assert_equals_transformers(name, build, bound, **spec):
    """A prefill, an expanded extend, an absorbed extend and two decodes."""
    model, prefix, hidden, want = run_transformers(name)
    layer = build(json.loads(model.config.to_json_string(use_diff=False)), model.state_dict(), prefix=prefix)
    cuts = [70, LENGTH - 7, LENGTH - 2, LENGTH - 1, LENGTH]
    got = Server(layer, **spec).serve(hidden, cuts)
    for part, wanted in zip(got.tensor_split(cuts[:-1]), want.tensor_split(cuts[:-1]), strict=True):
        assert relative_error(part, wanted) < bound


@pytest.mark.parametrize("name", MODELS)
def test_equals_transformers_in_float32(exact, name):
    assert_equals_transformers(name, exact, 2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["deepseek-v2-lite", "deepseek-v3"])
def test_equals_transformers_on_each_layout(exact, name, layout):
    assert_equals_transformers(name, exact, 2e-5, layout=layout, page_size=16)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["deepseek-v2-lite", "deepseek-v3"])
def test_kernels_equal_transformers_on_each_layout(device, kernels, name, layout):
    if device.type == "cpu" and (name, layout) != ("deepseek-v3", "shuffled"):
        pytest.skip("the interpreter runs one case of this grid")
    dtype, bound = (torch.bfloat16, 0.02) if device.type == "cuda" else (torch.float32, 2e-5)
    assert_equals_transformers(
        name, functools.partial(mla.MLAAttention, dtype=dtype, device=device), bound, layout=layout
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kimi-linear", "glm-4.7-flash", "minicpm3", "longcat-flash", "mistral-small-4"])
def test_kernels_equal_transformers_for_other_geometries(device, kernels, name):
    assert_equals_transformers(name, functools.partial(mla.MLAAttention, device=device), 0.02)


def test_fp8_cache(exact):
    assert_equals_transformers("deepseek-v2-lite", exact, 0.08, dtype=FP8)


@pytest.mark.parametrize(
    ("name", "scale"), [("deepseek-v2-lite", 0.11472), ("deepseek-v3", 0.13523), ("kimi-k2", 0.13086)]
)
def test_configs_in_the_older_spelling(exact, name, scale):
    model, prefix, hidden, want = run_transformers(name)
    config = model.config.to_dict()
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": {"type": scaling.pop("rope_type"), **scaling}}
    layer = exact({"text_config": config}, model.state_dict(), prefix=prefix + ".")
    assert layer.scale == pytest.approx(scale, abs=1e-5)
    assert relative_error(Server(layer).serve(hidden, [100]), want[:100]) < 2e-5


@pytest.mark.parametrize("ranks", [1, 2, 4, 8, 16])
def test_kimi_k3_ranks_sum_to_the_formula(exact, ranks):
    tensors, hidden = kimi_k3()[:2]
    layers = [exact(KIMI_K3, tensors, tp_rank=rank, tp_size=ranks) for rank in range(ranks)]
    assert {layer.heads for layer in layers} == {96 // ranks}
    assert relative_error(sum(Server(layer).serve(hidden, [78, 79, 80]) for layer in layers), kimi_k3()[2]) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4, 8, 16])
def test_kimi_k3_ranks_on_the_gpu(device, ranks):
    tensors, hidden, want = kimi_k3()
    layers = (mla.MLAAttention(KIMI_K3, tensors, tp_rank=rank, tp_size=ranks, device=device) for rank in range(ranks))
    got = sum(Server(layer).serve(hidden, [78, 79, 80]) for layer in layers)
    assert max(relative_error(got[:78], want[:78]), relative_error(got[78:], want[78:])) < 0.02


@functools.cache
def kimi_k3():
    tensors, hidden = checkpoint(KIMI_K3), hidden_states(80)
    return tensors, hidden, kimi_k3_formula(tensors, hidden)


RANK_PROGRAM = """
import sys, torch, torch.distributed as dist, mla_core as mla
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
config, tensors, hidden = torch.load(f"{folder}/inputs.pt")
layer = mla.MLAAttention(config, tensors, tp_rank=rank, tp_size=2, dtype=torch.float32, device="cpu")
spec = mla.CacheSpec(dtype=torch.float32)
cache, builder = mla.KVCache.allocate(spec, 2, "cpu"), mla.MetadataBuilder(spec, layer.heads, 1, 80, "cpu")
table, steps = torch.tensor([[1, 0]]), ((0, 79), (79, 80))
out = torch.cat([layer(hidden[a:b], cache, layer.plan(builder, table, [b - a], [a])) for a, b in steps])
dist.all_reduce(out)
torch.save(out, f"{folder}/{rank}.pt")
dist.destroy_process_group()
"""


def test_two_processes_reduce_to_the_formula(tmp_path):
    tensors, hidden, want = kimi_k3()
    torch.save((KIMI_K3, tensors, hidden), tmp_path / "inputs.pt")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MLA_KERNELS": "torch"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK_PROGRAM, tmp_path, str(rank)], env=env) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(relative_error(torch.load(tmp_path / f"{rank}.pt"), want) < 2e-5 for rank in range(2))


def test_a_mixed_batch_gives_each_request_what_it_gets_alone(exact):
    assert_mixed_equals_alone(exact(SMALL, checkpoint(SMALL)), 2e-5)


@pytest.mark.gpu
def test_a_mixed_batch_on_the_gpu(device, kernels):
    assert_mixed_equals_alone(mla.MLAAttention(SMALL, checkpoint(SMALL), device=device), 0.01)


def assert_mixed_equals_alone(layer, bound):
    lengths = [(1, 70), (130, 0), (4, 64), (0, 9), (600, 20), (1, 0), (1, 5)]  # (new, cached)
    prompts = [hidden_states(new + cached, seed) for seed, (new, cached) in enumerate(lengths)]
    prefix_lens = [cached for _, cached in lengths]
    server = Server(layer, layout="segmented", page_size=16)
    server.step([prompt[:cached] for prompt, cached in zip(prompts, prefix_lens, strict=True)], [0] * len(lengths))
    together = server.step([prompt[cached:] for prompt, cached in zip(prompts, prefix_lens, strict=True)], prefix_lens)
    assert [type(path) for _, path in server.last.paths] == [mla.Step, mla.ExtendPlan]
    for got, prompt, cached in zip(together, prompts, prefix_lens, strict=True):
        assert relative_error(got, Server(layer).serve(prompt, [cached, len(prompt)])[cached:]) < bound


@pytest.mark.parametrize("requests", [0, 2])
def test_a_step_with_no_tokens(device, requests):
    server = Server(mla.MLAAttention(SMALL, checkpoint(SMALL), device=device))
    step = server.layer.plan(server.builder, server.table[:requests], [0] * requests, [5] * requests)
    assert server.layer(hidden_states(0).to(device, torch.bfloat16), server.cache, step).shape == (0, 64)


@pytest.mark.parametrize("page", [-1, -(2**63), 2**62])
def test_a_page_out_of_range_makes_only_its_request_nan(exact, page):
    server, hidden = Server(exact(SMALL, checkpoint(SMALL))), hidden_states(4)
    table = torch.tensor([[0], [1]])
    want = server.layer(hidden, server.cache, server.layer.plan(server.builder, table, [2, 2], [0, 0]))
    table[1, 0] = page
    got = server.layer(hidden, server.cache, server.layer.plan(server.builder, table, [2, 2], [0, 0]))
    assert torch.equal(got[:2], want[:2])
    assert got[2:].isnan().all()


def decode_inputs(server, lengths):
    """What a device-side step needs for one new token of each request; a length of 0 is padding."""
    kv_lens = torch.tensor(lengths, device=server.device)
    positions, size = (kv_lens - 1).clamp(min=0), server.cache.spec.page_size
    pages = server.table[torch.arange(len(lengths)), positions // size]
    return kv_lens, positions, (pages * size + positions % size).where(kv_lens > 0, -1)


def test_an_invariant_builder_takes_a_long_prompt_through_decode(exact):
    server, hidden = Server(exact(SMALL, checkpoint(SMALL))), hidden_states(600)
    want = server.serve(hidden, [600])
    assert [type(path) for _, path in server.last.paths] == [mla.ExtendPlan]
    server.builder = mla.MetadataBuilder(server.cache.spec, 2, 8, 2048, "cpu", batch_invariant=True)
    assert relative_error(server.serve(hidden, [600]), want) < 2e-5
    assert [type(path) for _, path in server.last.paths] == [mla.Step]


def test_a_step_from_the_builder(exact):
    server, hidden = Server(exact(SMALL, checkpoint(SMALL))), hidden_states(41)
    want = server.serve(hidden, [40, 41])[40]
    kv_lens, positions, slots = decode_inputs(server, [41, 0])
    step = server.builder.build(server.table[:2], kv_lens, torch.arange(3), max_query_len=1)
    got = server.layer(hidden[[40, 0]], server.cache, step, positions=positions, slots=slots)
    assert relative_error(got[0], want) < 2e-5
    assert not got[1].any()


@pytest.mark.gpu
def test_captured_decode_steps_equal_eager_ones(device, kernels):
    server = Server(mla.MLAAttention(SMALL, checkpoint(SMALL), device=device))
    server.step([hidden_states(500), hidden_states(62)], [0, 0])
    hidden, starts = hidden_states(3).to(device, torch.bfloat16), torch.arange(4, device=device)
    kv_lens, positions, slots = inputs = decode_inputs(server, [0, 0, 0])

    def run():
        step = server.builder.build(server.table[:3], kv_lens, starts, max_query_len=1)
        return server.layer(hidden, server.cache, step, positions=positions, slots=slots)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    for count in range(1, 5):
        news = hidden_states(3, seed=10 + count)
        for buffer, values in zip(
            (hidden, *inputs), (news, *decode_inputs(server, [500 + count, 62 + count, 0])), strict=True
        ):
            buffer.copy_(values)
        graph.replay()
        assert torch.equal(out, run())
        planned = torch.cat(server.step([news[:1], news[1:2]], [499 + count, 61 + count]))
        assert relative_error(out[:2].cpu(), planned) < 0.01


def test_fp8_checkpoint(exact):
    tensors, generator = checkpoint(SMALL), torch.Generator().manual_seed(2)
    quantised = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2:
            rows, columns = (torch.arange(size) // 128 for size in weight.shape)
            scales = (1 + torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1, generator=generator)) / 100
            quantised[name], quantised[f"{name}_scale_inv"] = (weight / scales[rows][:, columns]).to(FP8), scales
            tensors[name] = quantised[name].float() * scales[rows][:, columns]
    got, want = (exact(SMALL, source, tp_rank=1, tp_size=2).state_dict() for source in (quantised, tensors))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("config", "tensors", "options", "error", "message"),
    [
        ({}, {"kv_b_proj.weight": torch.zeros(512, 24576)}, {}, ValueError,
         r"kv_b_proj.weight has shape \[512, 24576\]; it must be \[24576, 512\]: 96 heads, each with 128 rows"),
        ({}, {}, {"tp_size": 64}, ValueError,
         r"tp_size is 64, .* kv_b_proj.weight, \[24576, 512\].* one of 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 96"),
        ({}, {}, {"tp_rank": 2, "tp_size": 2}, ValueError, "tp_rank is 2; it must be from 0 to 1"),
        ({}, {}, {"prefix": "layers.7"}, ValueError, "tensors has no layers.7.kv_b_proj.weight"),
        ({}, {}, {"dtype": FP8}, TypeError, "dtype is torch.float8_e4m3fn"),
        ({}, {"o_proj.bias": torch.zeros(64)}, {}, ValueError, "o_proj.bias, which this layer would ignore"),
        ({}, {"q_a_proj.weight": torch.zeros(32, 64).to(FP8)}, {}, ValueError, "no q_a_proj.weight_scale_inv"),
        ({}, {"q_a_proj.weight": torch.zeros(32, 64).char()}, {}, TypeError, "q_a_proj.weight has dtype torch.int8"),
        ({"mla_use_output_gate": False}, {}, {}, ValueError, "g_proj.weight, which this layer would ignore"),
        ({"kv_lora_rank": None}, {}, {}, TypeError, r"config\['kv_lora_rank'\] must be an integer"),
        ({"v_head_dim": 100}, {}, {}, ValueError, r"config\['v_head_dim'\] is 100"),
        ({"mla_use_nope": False, "rope_scaling": {"type": "dynamic"}}, {}, {}, ValueError, "rope_type is 'dynamic'"),
        ({"index_topk": -1}, {}, {}, ValueError, "index_topk is -1"),
        ({"mla_use_nope": False, "rope_scaling": YARN | {"mscale": "1"}}, {}, {}, TypeError, "mscale must be a number"),
        ({"rope_scaling": "yarn"}, {}, {}, TypeError, "rope_scaling or rope_parameters must be a Mapping"),
        ({"text_config": 3}, {}, {}, TypeError, r"config\['text_config'\] must be a Mapping"),
    ],
)  # fmt: skip
def test_bad_checkpoints(exact, config, tensors, options, error, message):
    with pytest.raises(error, match=message):
        exact(KIMI_K3 | config, kimi_k3()[0] | tensors, **options)


def test_bad_steps_write_nothing(exact):
    server = Server(exact(SMALL | {"index_topk": 2000}, checkpoint(SMALL)))
    layer, cache, builder, table, hidden = server.layer, server.cache, server.builder, server.table, hidden_states(3)
    planned = layer.plan(builder, table[:1], [3], [0])
    built = builder.build(table[:1], torch.tensor([3]), torch.tensor([0, 3]), 3)
    other_cache = mla.KVCache.allocate(mla.CacheSpec(dtype=torch.float32, layout="shuffled"), 1, "cpu")
    for call, message in [
        (lambda: layer.plan(builder, table[:1], [1], [2000]), "2001 tokens .* max_positions is 2000"),
        (lambda: layer.plan(builder, table[:1], [1], [1024]), "a row of page_table is 1024"),
        (lambda: layer.plan(builder, table, [300] * 8, [0] * 8), "2400 new tokens; the builder's max_tokens is 2048"),
        (lambda: layer.plan(mla.MetadataBuilder(cache.spec, 3, 1, 1, "cpu"), table, [], []), "builder has heads 3"),
        (lambda: layer(hidden[:2], cache, planned), r"hidden has shape \[2, 64\]; it must be \[3, 64\]"),
        (lambda: layer(hidden.half(), cache, planned), "hidden has dtype torch.float16"),
        (lambda: layer(hidden, other_cache, planned), "cache is CacheSpec"),
        (lambda: layer(hidden, cache, planned, slots=planned.slots), "a step from plan has its own"),
        (lambda: layer(hidden, cache, built), "positions or slots is None"),
        (lambda: layer(hidden, cache, None), "step must come from plan"),
    ]:  # fmt: skip
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert cache.storage.isnan().all()
    assert not other_cache.storage.any()


def test_the_example_runs_a_saved_checkpoint(tmp_path):
    model, prefix, _, _ = run_transformers("deepseek-v2-lite")
    model.save_pretrained(tmp_path)
    example = Path(__file__).parents[2] / "examples" / "run_layer.py"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, example, tmp_path, "--prefix", prefix], env=env, text=True)
    assert printed.startswith("2 heads")
    assert 0 < float(printed.split()[-1]) < 0.02
