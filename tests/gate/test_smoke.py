"""The smoke suite can fail. That it can pass is for `make smoke` to show, and for the first test here."""

import tomllib

import pytest
import torch

from tests.gate import faults, reports

pytestmark = pytest.mark.slow

FP8_CASE, OTHER_CASE = "deepseek-v3-fp8", "glm-4.7-flash"
LIMITS = tomllib.loads(reports.CASES)["smoke"]["max_gap"]
FAULTS = [faults.softmax_scale, faults.causal_mask, faults.swapped_pages, faults.rope_style, faults.fp8_scale]
FAULTS += [faults.swapped_pages_in_prefill]  # Only a prefill that reads a prefix meets it.
PLANTED = [(engine, fault) for engine in ("core", "vllm", "sglang") for fault in FAULTS]
PLANTED += [("core", faults.softmax_scale_in_prefill), ("core", faults.causal_mask_in_prefill)]


@pytest.fixture
def smoke(host, tmp_path):
    def smoke(engine, fault, *replacements):
        arguments = ["--engine", engine, "--suite", "smoke", "--output", tmp_path]
        arguments += ["--case", FP8_CASE if fault is faults.fp8_scale else OTHER_CASE]
        arguments += ["--cases", reports.edited_cases(tmp_path, *replacements)]
        status = host(engine, faults.run_gate_with, fault, arguments)
        [case] = reports.read(tmp_path)
        assert status == (0 if case["status"] == "passed" else 1)
        return case

    return smoke


def test_without_a_fault_the_core_passes(smoke):
    assert smoke("core", None)["status"] == "passed"


@pytest.mark.parametrize(("engine", "fault"), PLANTED)
def test_a_planted_fault_is_a_miss(engine, fault, smoke):
    """It would be one under the wider limits of a GPU, too."""
    if engine == "sglang" and torch.cuda.is_available():
        pytest.skip("on a GPU, SGLang spawns its workers, and they would not have the fault")
    case = smoke(engine, fault)
    print(f"{engine}, {fault.__name__}: {case['detail']}")
    assert case["status"] == "missed"
    assert case["measured"] > 1.5 * LIMITS["fp8" if fault is faults.fp8_scale else "bfloat16"]


@pytest.mark.parametrize(
    ("fault", "status", "detail"),
    [
        (faults.not_a_number, "missed", "not finite"),
        (faults.segfault, "crashed", "ended with status -11"),
        (faults.exception, "crashed", "RuntimeError: out of memory <&>"),
    ],
)
def test_the_core_fails_in_other_ways(fault, status, detail, smoke):
    case = smoke("core", fault)
    assert case["status"] == status
    assert detail in case["detail"]


def test_a_hung_core_times_out(smoke):
    case = smoke("core", faults.hang, ("seconds = 1200", "seconds = 0.5"))
    assert (case["status"], case["detail"]) == ("timed out", "no result after 0.5 seconds")


STOCK = {
    "vllm": ("vllm = { ", 'vllm = { attention_backend = "TRITON_MLA", dtype = "float16", '),
    "sglang": ("vllm = { ", 'sglang = { attention_backend = "triton" }\nvllm = { '),
}


@pytest.mark.parametrize("engine", STOCK)
def test_a_stock_backend_does_not_count(engine, smoke):
    assert smoke(engine, None, STOCK[engine])["status"] == "wrong backend"
