"""The case file and the command line: they read as people write them, and a mistake is named before anything starts."""

import json
import re
import signal
import sys
import urllib.request

import pytest

pytest.importorskip("pydantic")

from ci import accuracy
from ci.engines import processes
from ci.gate import cases, full
from ci.gate.results import Failure, Result
from tests.gate import reports

SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "capitals": lambda text: re.sub(r"(?m)^(?!vllm =|sglang =).*", lambda line: line[0].upper(), text),
    "spaces in words": lambda text: re.sub(r'= "([^"]*)"', r'= " \1\t"', text),
    "spaces in keys": lambda text: text.replace("page_size", '"Page size "').replace("max_gap", "max-gap"),
    "quoted numbers": lambda text: text.replace("= 16", '= " 16"'),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_case_file_reads_the_same_however_it_was_saved(form, tmp_path):
    (path := tmp_path / "cases.toml").write_bytes(SAVED[form](reports.CASES).encode())
    assert cases.read(path) == cases.read(cases.DEFAULT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("page_size = 16", "pagesize = 16", "smoke.cases #2: pagesize is no key here; the keys are name, model, "),
        ("page_size = 16", "page_size = 16\nPage_Size = 32", "smoke.cases #2: page_size is given twice"),
        (
            "page_size = 16",
            "page_size = 0",
            "smoke.cases #2.page_size is 0: Input should be greater than or equal to 1",
        ),
        ("page_size = 32", "page_size = 24", "smoke.cases #3: page_size is 24; the shuffled layout needs a multiple"),
        ('"segmented"', '"tiled"', "layout is 'tiled': Input should be 'plain', 'segmented' or 'shuffled'"),
        ('name = "deepseek-v3-fp8"', 'name = "DeepSeek-V3"', "smoke.cases: two cases are named deepseek-v3"),
        ('name = "deepseek-v3-fp8"', 'name = "../log"', "smoke.cases #4.name is '../log'"),
        ("fp8 = 0.15", "fp8 = inf", "smoke.max_gap.fp8 is inf: Input should be a finite number"),
        ("fp8 = 0.15", "fp8 = true", "smoke.max_gap: fp8 is true or false; it must be a number or a word"),
        ("fp8 = 0.15", "fp8 = 0,15", "is not TOML: Expected newline or end of document after a statement (at line "),
        ("fp8 = 0.15", "", "smoke.max_gap.fp8: Field required"),
        ("score = 0.95", "score = 95", "full.thresholds #5.score is 95: Input should be less than or equal to 1"),
        ("score = 0.95", "score = 0", "full.thresholds #5.score is 0: Input should be greater than 0"),
        ("fp8 = 0.15", "fp8\xa0= 0.15", "that line has a NO-BREAK SPACE"),
        ("fp8 = 0.15", "fp8 = 0.15\n\x1a", "that line has a control character"),
        ('"segmented"', "\u201csegmented\u201d", "that line has a LEFT DOUBLE QUOTATION MARK"),
        ('model = "glm-5.2"', 'model = "GLM-5.1"', "full.thresholds: two rows are for glm-5.1 in vllm"),
    ],
)
def test_a_mistake_in_the_case_file_is_named(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=f"cases.toml.*{re.escape(message)}"):
        cases.read(reports.edited_cases(tmp_path, (old, new)))


def test_a_task_and_its_metric_may_have_capitals(tmp_path):
    """The harness tells such names apart by their letter case."""
    edits = ('"gsm8k"', '" tinyGSM8k"'), ("flexible-extract", " maj@K")
    settings = cases.read(reports.edited_cases(tmp_path, *edits)).full
    report = {"results": {"tinyGSM8k": {"exact_match,maj@K": 0.5}}, "n-samples": {"tinyGSM8k": {"effective": 100}}}
    (path := tmp_path / "results.json").write_text(json.dumps(report))
    assert settings.task == "tinyGSM8k" and full._read_score(path, settings) == (0.5, 100)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_another_encoding_is_named(encoding, tmp_path):
    (path := tmp_path / "cases.toml").write_text(reports.CASES, encoding=encoding)
    with pytest.raises(ValueError, match="save it as UTF-8"):
        cases.read(path)


@pytest.mark.parametrize(
    ("engine", "model", "row"),
    [
        ("vllm", "deepseek-ai/DeepSeek-R1-0528", (0.93, None)),
        ("sglang", "/models/DeepSeek-R1/", (0.91, None)),
        ("vllm", "zai-org/GLM-5.1-FP8", (0.88, 20)),
        ("sglang", "zai-org/GLM-5.1-FP8", (0.90, None)),
        ("sglang", "hub/models--moonshotai--Kimi-K3/snapshots/0a1b", (0.94, 5)),
        ("vllm", "/runs/kimi-k2-thinking/DeepSeek-R1-0528", (0.93, None)),
        ("vllm", "deepseek-ai/DeepSeek-V2-Lite", None),
    ],
)
def test_a_model_finds_its_threshold(engine, model, row):
    found = cases.read(cases.DEFAULT).full.threshold(engine, model)
    assert (found and (found.score, found.shots)) == row


SMOKE, FULL = "--engine core --suite smoke", "--engine vllm --suite full --model DeepSeek-R1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--engine CORE --suite Smoke --case v4", "--case is v4; it must be one of deepseek-v3, "),
        (f"{SMOKE} --cases none.toml", "none.toml cannot be read: No such file"),
        (f"{SMOKE} --baseline", "--baseline belongs to --suite full"),
        (f"{FULL} --case deepseek-v3", "--case belongs to --suite smoke"),
        ("--engine core --suite full --model m", "the core has none: use --engine vllm or sglang"),
        ("--engine vllm --suite full", "--suite full needs --model"),
        ("--engine vllm --suite full --model mine", "no threshold for mine in vllm: give --baseline or --threshold"),
        (f"{FULL} --threshold 93", "--threshold is 93; it must be above 0 and at most 1"),
        (f"{FULL} --threshold nan", "--threshold is nan"),
        (f"{FULL} --threshold 0.9 --baseline", "not allowed with"),
        (f"{FULL} --baseline MLA_CORE", "it must be another backend"),
        (f"{FULL} --engine sglang --backend MLA_CORE_SPARSE", "--backend is mla_core_sparse, which only vLLM has"),
        (f"{FULL} --limit 0", "--limit is 0; it must be at least 1"),
        (f"{FULL} --task-dir none", "--task-dir is none; it must be a folder"),
        (f"{FULL} --harness none", "none is no program: install lm-eval[api]"),
    ],
)
def test_a_mistake_on_the_command_line_is_named_and_nothing_is_written(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit, match="2"):
        accuracy.main(arguments.split())
    assert message in capsys.readouterr().err
    assert (list(tmp_path.iterdir()), signal.getsignal(signal.SIGINT)) == ([], handler)


@pytest.mark.parametrize(
    ("stock", "ours", "failure"),
    [
        (0.95, 0.93, None),
        (0.95, 0.9299, "below the limit of 0.9300"),
        (0.02, 0.02, "any backend would pass"),
        (0.95, float("nan"), "the score is nan"),
        (float("nan"), 0.95, "the score is nan"),
    ],
)
def test_the_limit_follows_from_the_baseline(stock, ours, failure, tmp_path, monkeypatch):
    scores = iter([stock, ours])
    monkeypatch.setattr(processes.Runner, "run", lambda *job, **options: full.Score(next(scores), 1319))
    (log := tmp_path / "log").write_text("mla_core: hopper kernels")
    trial = full.Trial("vllm", "mla_core", "model", [], sys.executable, None, None, cases.read(cases.DEFAULT).full)
    try:
        for check in full.checks(trial, threshold=None, baseline=""):
            check.run(Result(check.name), log)
    except Failure as error:
        assert failure in error.detail
    else:
        assert failure is None


@pytest.mark.parametrize(("variable", "hosts"), [("no_proxy", "hub.test"), ("NO_PROXY", "hub.test"), ("NO_PROXY", "*")])
def test_the_server_and_the_users_own_hosts_bypass_a_proxy(variable, hosts, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv(variable, hosts)
    monkeypatch.setenv("no_proxy", full.hosts_without_proxy())
    assert all(map(urllib.request.proxy_bypass_environment, ["127.0.0.1", "hub.test"]))
