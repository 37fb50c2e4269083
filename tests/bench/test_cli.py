import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import mla_core as mla
from mla_core import cli
from mla_core.bench.results import Results, Row, Timing


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def stored(tmp_path):
    def row(traffic, first, second, own):
        timings = [Timing("floor", "floor", 5), Timing("a", "peer", first), Timing("b", "peer", second)]
        timings.append(Timing("mla-core", "ours", own, error=own / 1e4))
        return Row("decode", "bf16 cache", {"shape": "16x1", "traffic": traffic}, "us", timings, 10**7, 10**9)

    rows = [row("won", 40, 80, 10), row("tied", 30, 19.8, 20), row("lost", 10, 30, 20)]
    rows.append(Row("host", "bf16 cache", {"shape": "16x1"}, "us", [Timing("mla-core", "ours", 33)]))
    path = tmp_path / "results.json"
    path.write_text(Results({"name": "H100"}, {"torch": "2.11"}, "2026-12-25", rows, ["Ran without c."]).to_json())
    return path


def test_info_without_a_gpu_or_an_engine():
    command = [sys.executable, "-X", "importtime", "-m", "mla_core", "info", "--gpu", "H100", "--dtype", " FP8"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "MLA_KERNELS": "auto"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    facts = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert facts["torch"] == torch.__version__
    assert "sm90" in facts["device"] and "fp8" in facts["cache"] and "hopper" in facts["decode"].lower()
    assert facts["why"]
    assert not {"vllm", "matplotlib"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_version(run):
    assert run("--version") == (0, f"mla-core {mla.__version__}\n", "")
    assert re.search(rf"^mla-core +{mla.__version__}$", run("info")[1], re.MULTILINE)


def test_info_gives_a_format_its_own_rope_width(run):
    status, out, _ = run("info", "--gpu", "h100", "--format", "fp8_ds_mla_v4")
    assert status == 0 and "512 + 0 wide" in out and "portable kernels" in out


def test_info_follows_the_settings(run, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "Torch")
    status, out, _ = run("info", "--shape", "96", "--layout", "Segmented", "--page-size", 16)
    assert status == 0 and "MLA_KERNELS  torch" in out and "segmented pages of 16" in out and "96x1" in out


@pytest.mark.parametrize("options", [("--format", "FP8_ds_mla", "--sparse"), ("--batch-invariant",)], ids=" ".join)
def test_info_answers_for_each_mode(run, options):
    status, out, _ = run("info", "--gpu", "a100", *options)
    assert status == 0 and "portable kernels" in out and out != run("info", "--gpu", "a100")[1]


def test_sparse_attention_keeps_its_kernel_under_batch_invariance(run):
    sparse = "info", "--gpu", "h100", "--shape", "16", "--sparse"
    assert "16 rows" in run(*sparse)[1] and "16 rows" in run(*sparse, "--batch-invariant")[1]


def test_check_passes(run, device):
    status, out, _ = run("check", "Tables", "--device", device)
    assert status == 0 and re.search(r"^tables +pass ", out, re.MULTILINE) and out.endswith("1 of 1 passed.\n")


def test_check_reports_a_fault_with_what_a_bug_report_needs(run, device, monkeypatch):
    monkeypatch.setenv("MLA_CHECK", "perhaps")  # Only the ops read it.
    status, out, _ = run("check", "tables", "--device", device)
    assert status == 1 and re.search(r"^tables +FAIL ", out, re.MULTILINE)
    assert all(text in out for text in (torch.__version__, "MLA_CHECK is 'perhaps'", "With seed 0", "bug report"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_check_stops_its_children(number, device):
    psutil = pytest.importorskip("psutil")
    command = [sys.executable, "-m", "mla_core", "check", "--device", str(device)]
    check = psutil.Popen(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))  # Even under nohup.
    while not (children := [child for child in check.children() if "mla_core.testing.features" in child.cmdline()]):
        assert check.poll() is None
        time.sleep(0.05)
    try:
        check.send_signal(number)
        assert check.wait(15) == 128 + number
    finally:
        _, left = psutil.wait_procs([check, *children], timeout=0)
        for process in left:
            process.kill()
    assert not left


def test_check_ends_a_hang(run, device, monkeypatch):
    monkeypatch.setattr("mla_core.cli.check.TIME_LIMIT", 0.01)
    status, out, _ = run("check", "tables,merge", "--device", device)
    assert status == 1 and "did not finish" in out and "2 of 2 failed" in out


def test_check_does_not_pass_the_references(run, device, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "torch")
    status, out, err = run("check", "--device", device)
    assert (status, out) == (1, "") and "references with themselves" in err


def test_report_compares_with_the_best_peer_of_each_cell(run, stored):
    status, out, _ = run("report", stored)
    table = [[text.strip() for text in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("|")]
    assert status == 0
    assert table[0] == ["shape", "traffic", "floor", "a", "b", "mla-core", "speed-up", "of floor", "GB/s", "TFLOP/s"]
    assert table[2] == ["16x1", "won", "5.0", "40.0", "80.0", "10.0", "4.00x", "50%", "1000", "100"]
    assert "geometric mean 1.26x. Cells lost: 1 of 3: 16x1 lost (0.500x)." in out
    assert "mla-core against each peer: a 1.44x, b 2.28x." in out
    assert "mla-core 0.0020" in out and "Ran without c." in out and "cut short" in out
    assert "### host" in out and "### host" not in run("report", stored, "Decode")[1]
    assert run("report", stored, " ALL")[1] == out


def test_a_file_of_the_first_format_still_opens(run):
    """Never regenerate the file: users keep theirs."""
    status, out, _ = run("report", Path(__file__).parent / "format_1.json")
    assert status == 0 and out.startswith("NVIDIA H100")
    assert "16x1 | 8x2k | 9.6 | 27.7 | 20.5 | 20.5 | 24.7 | 0.83x" in " ".join(out.split())


def test_report_ignores_added_fields_and_refuses_a_later_format(run, stored):
    before, content = run("report", stored), json.loads(stored.read_text())
    content["added"] = content["rows"][0]["added"] = content["rows"][0]["timings"][0]["added"] = 1
    stored.write_text(json.dumps(content))
    assert run("report", stored) == before
    stored.write_text(json.dumps(content | {"format": 2}))
    assert "upgrade" in run("report", stored)[2]


@pytest.mark.parametrize("spell", [str.upper, str.title, " {}\\t".format], ids=["upper", "title", "spaces"])
@pytest.mark.parametrize("field", ["role", "suite", "unit", "name", "table", "shape"])
def test_report_ignores_letter_case_and_spaces(run, stored, field, spell):
    """Free text is shown as the file first spells it, so there the first row stays as it is."""
    before, text = run("report", stored, "decode"), stored.read_text()
    start = 0 if field in ("role", "suite", "unit") else text.index('"flops"')
    rest, count = re.subn(f'"{field}": "(.*)"', lambda found: f'"{spell(field)}": "{spell(found[1])}"', text[start:])
    stored.write_text(text[:start] + rest)
    assert count and run("report", stored, "decode") == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"peer"', '"rival"', "the role of a is 'rival'; it must be "), ("false", '"false"', "complete is 'false'")],
)
def test_report_names_a_word_that_it_does_not_know(run, stored, old, new, message):
    stored.write_text(stored.read_text().replace(old, new))
    status, out, err = run("report", stored)
    assert (status, out) == (1, "") and message in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_report_reads_a_file_that_was_saved_again(run, stored, encoding):
    before = run("report", stored)
    stored.write_text(stored.read_text(), encoding=encoding)
    assert run("report", stored) == before


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        "{}",
        '{"format": 1, "rows": [{"timings": [{}]}]}',
        '{"format": 1, "rows": [], "device": {}, "versions": {}, "date": ""}',
        '{"format": 1, "rows": [], "device": {"name": "H100"}, "versions": null, "date": ""}',
    ],
)
def test_report_refuses_other_files(run, stored, content):
    stored.write_text(content)
    status, out, err = run("report", stored)
    assert (status, out) == (1, "") and "is not a result file" in err


def test_plot(run, stored, tmp_path):
    pytest.importorskip("matplotlib")
    assert run("report", stored, "--plot", tmp_path / "plot.svg")[0] == 0
    picture = (tmp_path / "plot.svg").read_text()
    assert "geometric mean 1.26x" in picture and "4.00" in picture and "33.0" in picture


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench decoed", "it must be decode, "),
        ("bench --shapes 16x1,16y2", "shape is '16y2'"),
        ("bench --shapes 0x1", "from 1 to 1024"),
        ("bench --traffic lots", "such as 64x4k"),
        ("bench --traffic 1x2 --shapes 16x4", "needs at least 4"),
        ("bench --dtypes int8", "bf16, fp16 or fp8"),
        ("bench --dtypes bf16 --query-dtype fp8", "only an fp8 cache"),
        ("bench --page-sizes big", "whole number"),
        ("bench --layouts shuffled --page-sizes 8", "multiple of 16"),
        ("bench layouts --page-sizes 64 --layouts plain", "nothing to compare"),
        ("bench host --layouts plain", "--layouts has no effect on host"),
        ("bench --peers missing", "does not exist"),
        ("bench --peers .", "holds none of vLLM's libraries"),
        ("bench --plot plot.doc", ".png, .svg or .pdf"),
        ("bench -o missing/results.json", "a folder that exists"),
        ("report", "required: FILE\n"),
        ("check decoed", "it must be decode, "),
        ("check --device gpu", "such as 'cuda'"),
        ("check --device cuda:99", "device is cuda:99"),
        ("info --format fp8_ds_mla --dtype bf16", "format needs"),
        ("info --latent-dim 500", "latent_dim is 500"),
        ("info --gpu v100", "h100"),
        ("report missing.json", "missing.json"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(*arguments.split())
    assert status != 0 and out == "" and message in err
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_bench_needs_a_gpu(run):
    status, _, err = run("bench", "ALL", "--shapes", "16x1,", "128 x 2", "--dtypes", "BF16, fp8")
    assert status == 1 and "needs a GPU" in err


@pytest.mark.gpu
def test_bench_prints_the_json_that_it_stores(run, tmp_path):
    path = tmp_path / "results.json"
    status, out, _ = run("bench", "--shapes", "16x1", "--traffic", "8x2k", "--json", "-o", path)
    assert status == 0 and out == path.read_text()
    results = json.loads(out)
    assert results["complete"] and results["device"]["name"] == torch.cuda.get_device_name()
    assert [row["table"] for row in results["rows"]] == ["bf16 cache", "fp8 cache"]
    assert "| 16x1 " in run("report", path)[1]


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_the_manuals_stored_results_open(card, capsys):
    assert cli.main(["report", str(Path(__file__).parents[2] / "docs" / f"{card}.json")]) == 0
    assert card.upper() in (text := capsys.readouterr().out) and "### decode: fp8 cache" in text
