"""`mla-core bench --model`: what is raced against what. The contestants have tests of their own."""

import json

import pytest
import torch

import mla_core as mla
from mla_core import cli
from mla_core.bench import decoders, deepseek_v4, model, report, results, runner, sparse, timer
from mla_core.bench.batch import Batch
from mla_core.bench.cells import Options
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import Case, Shape, even_traffic, parse_count
from mla_core.cli import bench_model
from mla_core.testing.offline import GPUS
from tests.bench.test_advice import GLM_FLASH, K25, LLAMA, V3, V4, V32, V41

BF16, FP8, CPU = torch.bfloat16, torch.float8_e4m3fn, torch.device("cpu")
SMALL = "--batch 2 --context 200 --shared 130"


@pytest.fixture
def arguments(tmp_path):
    def arguments(config, text):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return ["bench", "--model", str(tmp_path), *text.split()]

    return arguments


@pytest.fixture
def race(arguments, monkeypatch):
    """Runs on the references, with the peers that an H100 would get."""
    monkeypatch.setenv("MLA_KERNELS", "torch")
    monkeypatch.setattr(timer, "ROUNDS", 1)

    def race(config, text):
        options = Options(CPU, Peers(CPU), pool_tokens=256)
        cells = bench_model.cells(cli._parser().parse_args(arguments(config, f"{SMALL} {text}")), options)
        return runner.run(list(cells), options)

    return race


@pytest.fixture
def stand_ins(monkeypatch):
    """Our own op takes the place of each peer's kernel. Gives the case that each peer got."""
    cases, ours = {}, decoders.ours

    def peer(name, batch, run=ours):
        cases[name] = batch.case
        return run(batch)._replace(name=name, role="peer")

    monkeypatch.setattr(Peers, "ops", lambda self, name: name)
    monkeypatch.setattr(decoders, "fa3", lambda batch, ops, name, splits: peer(name, batch))
    monkeypatch.setattr(decoders, "flashmla_fp8", lambda batch, ops: peer("flashmla", batch))
    monkeypatch.setattr(sparse, "fa3", lambda ops, indices: None)
    monkeypatch.setattr(sparse, "_peer", lambda name, batch, attend, q: peer(name, batch, sparse.ours))
    return cases


@pytest.mark.parametrize(
    ("config", "options", "shape", "table", "peers"),
    [
        (V3, "--tp 8", "16x1", "bf16 cache, sharing on", ["fa3 (vLLM)", "fa3-auto (SGLang)"]),
        (V3, "--tp 2 --engine SGLANG", "64x1", "bf16 cache, sharing off", ["fa3-auto (SGLang)"]),
        (K25, "--tp 8 --dtype FP8 --drafts 1", "8x2", "query, sharing on", ["flashmla (vLLM)", "fa3-auto (SGLang)"]),
        (V3, "--tp 8 --dtype fp8 --drafts 1 --engine vllm", "16x2", "bf16 query, sharing off", ["flashmla (vLLM)"]),
        (V3 | {"kv_lora_rank": 256}, "--tp 8 --engine vllm", "16x1", "bf16 cache, sharing on", ["fa3 (vLLM)"]),
        (V32 | {"index_topk": 128}, "--tp 8", "16x1", "bf16 cache, top 128", ["fa3 (vLLM)", "fa3 (SGLang)"]),
        (V32, "--tp 8 --dtype fp8", "16x1", "bf16 query, top 2048", ["flashmla-mixed (vLLM)", "flashmla (SGLang)"]),
        (V32 | {"index_topk": 128}, "--tp 4 --dtype fp8 --engine vllm", "32x1", "top 128", ["flashmla (vLLM)"]),
    ],
)
def test_a_model_meets_its_engines_defaults(config, options, shape, table, peers, race, stand_ins):
    measured = race(config, options)
    [row] = measured.rows
    assert row.table.endswith(table) and row.labels == {"shape": shape, "traffic": "2x200-even, 130 shared"}
    assert [timing.name for timing in row.timings] == [*peers, "mla-core"]
    assert all(any(f"{peer} is the kernel of" in note for note in measured.notes) for peer in peers)
    assert {case.spec.latent_dim for case in stand_ins.values()} == {config.get("kv_lora_rank", 512)}


def test_our_side_follows_the_settings_and_the_peers_do_not(race, stand_ins, monkeypatch):
    seen, ours = [], decoders.ours
    monkeypatch.setattr(decoders, "ours", lambda batch, **modes: seen.append((batch.case, modes)) or ours(batch))
    race(V3, "--tp 8 --dtype fp8")
    for name, value in {
        "SHARE_PREFIXES": "0",
        "FP8_QUERY": "1",
        "CACHE_LAYOUT": "segmented",
        "PAGE_SIZE": "16",
    }.items():
        monkeypatch.setenv(f"MLA_{name}", value)
    assert "segmented/16, fp8 query, sharing off" in race(V3, "--tp 8 --dtype fp8").rows[0].table
    assert [(case.spec, case.query_dtype, modes) for case, modes in seen] == [
        (mla.CacheSpec(dtype=FP8), BF16, {"share_prefixes": True}),
        (mla.CacheSpec(16, dtype=FP8, layout="segmented"), FP8, {"share_prefixes": False}),
    ]
    assert (stand_ins["flashmla"].spec, stand_ins["flashmla"].query_dtype) == (mla.CacheSpec(dtype=FP8), FP8)
    assert stand_ins["fa3-auto"].spec == mla.CacheSpec()


def test_a_sparse_model_gets_lists_of_its_own_top_k(race, monkeypatch):
    widths, ours = [], sparse.ours
    monkeypatch.setattr(sparse, "ours", lambda batch: widths.append(batch.indices.shape[1]) or ours(batch))
    assert "The vLLM plugin refuses the model" in race(V32 | {"index_topk": 100}, "--tp 8").notes[0]
    assert widths == [100]


def test_deepseek_v4_gets_a_row_for_each_kind_of_layer(race, monkeypatch):
    monkeypatch.setattr(Peers, "ops", lambda self, name: name)
    monkeypatch.setattr(deepseek_v4, "flashmla", lambda batch, ops: deepseek_v4.ours(batch)._replace(name=ops))
    rows = race(V4, "--tp 8 --shared 0 --drafts 1").rows
    assert [row.labels["compressed entries"] for row in rows] == ["top 512 at ratio 4", "all at ratio 128"]
    assert [timing.name for timing in rows[0].timings] == ["flashmla (vLLM)", "flashmla (SGLang)", "mla-core"]
    assert "without vLLM's default layer for DeepSeek-V4.1" in race(V41, "--tp 8 --shared 0").notes[0]


def test_the_stored_report_says_who_was_left_out(race, tmp_path):
    (path := tmp_path / "results.json").write_text(
        race(V3 | {"kv_lora_rank": 256}, "--tp 8 --dtype bf16,fp8").to_json()
    )
    text = report.render(results.load(path))
    assert json.loads(path.read_text())["format"] == 1 and text.count("model: DeepseekV3ForCausalLM, tp 8") == 2
    assert "FlashAttention-3: it needs a Hopper GPU" in text and "without vLLM's default FLASH_ATTN_MLA" in text
    assert "FLASHMLA: as a peer it takes keys of 512 + 64, and the model's are 256 + 64" in text


@pytest.mark.parametrize(
    ("arch", "dtype", "column"),
    [
        ("sm80", BF16, "triton-mla"),
        ("sm80", FP8, ""),
        ("sm89", FP8, "triton-mla"),
        ("sm120", BF16, "triton-mla"),
        ("sm100", BF16, ""),
        ("gfx942", BF16, ""),
    ],
)
def test_the_defaults_off_hopper(arch, dtype, column):
    race = model.Race("", [], Case(Shape(16, 1), even_traffic(1, 64, 0), mla.CacheSpec(dtype=dtype), BF16), False, None)
    assert [model.default(engine, race, GPUS[arch]).column for engine in ("vLLM", "SGLang")] == [column, ""]


@pytest.mark.parametrize(("shared", "pages"), [(0, 9), (63, 9), (130, 5), (192, 3)])
def test_the_whole_pages_of_the_prefix_are_shared(shared, pages):
    batch = Batch(Case(Shape(1, 1), even_traffic(3, 192, shared), mla.CacheSpec(), BF16), CPU, 1)
    assert batch.kv_lens.tolist() == [192] * 3 and len(batch.page_table.unique()) == pages


def test_counts_as_people_type_them():
    assert set(map(parse_count, ("32k", " 32 K ", "32768", "32,768", "32_768", "32 768"))) == {32768}
    assert list(map(parse_count, ("1M", "0.5m", "1.5k", "0"))) == [1 << 20, 1 << 19, 1536, 0]
    for text in ("", "k", "-1", "8k,32k", "1,8", "1 8", "32.768", "32kb"):
        with pytest.raises(ValueError, match="is not a count"):
            parse_count(text)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (V3, "--context 32k --shared 33K", "--shared is 33k, but --context is 32k"),
        (V3, "--shared 28k", "--context is 8k"),
        (V3, "--batch 0", "--batch"),
        (V3, "--context 9m", "--context"),
        (V3, "--context 2 --drafts 2", "the step's 3 new tokens"),
        (V3, "--tp 3", "must divide the model's 128 heads"),
        (V3, "--tp 0", "--tp"),
        (V3, "--engine trt", "vllm or sglang"),
        (V3, "--shapes 16x1", "--shapes does not go with --model"),
        (V3, "--query-dtype fp8", "set MLA_FP8_QUERY"),
        (V3, "--as-gpu sm80", "--as-gpu does not go with --model"),
        (V3, "sparse", "the suite sparse does not go with --model"),
        (V3, "--model missing", "missing"),
        (V3 | {"kv_lora_rank": 384}, "", "latent_dim is 384"),
        (GLM_FLASH, "--engine sglang", "of its own kind"),
        (V4, "--shared 1k", "--shared has no effect"),
        (V4, "--context 100", "--context, for DeepseekV4ForCausalLM"),
        (V4 | {"compress_ratios": [0, 3]}, "", "must be divisors of 256"),
        (LLAMA, "", "LlamaForCausalLM is no MLA model"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(config, options, message, arguments, tmp_path, capsys):
    assert cli.main([*arguments(config, options), "-o", str(tmp_path / "results.json")]) == 1
    out, err = capsys.readouterr()
    assert not out and message in err and not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("option", ["--tp", "--drafts", "--engine", "--batch", "--context", "--shared"])
def test_a_models_options_need_a_model(option, capsys):
    assert cli.main(["bench", option, "0"]) == 1 and f"{option} needs --model" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_good_input_needs_only_a_gpu(arguments, capsys):
    assert (
        cli.main(arguments(V32, "--tp 8 --context 1M --shared 28k")) == 1 and "needs a GPU" in capsys.readouterr().err
    )
