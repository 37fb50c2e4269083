"""The whole-model benchmark, rehearsed in the real engine."""

import json

import pytest

pytest.importorskip("transformers")

from ci.engines import throughput, traffic
from ci.engines.vllm.throughput import ENGINE


@pytest.mark.slow
def test_a_rehearsal_compares_answers_and_times_both_backends(pool, tmp_path, capsys):
    arguments = ["--rehearse", "--cases", "Shared+512", "--json", str(tmp_path / "results.json")]
    assert throughput.main("", ENGINE, arguments) == 0
    stock, ours = json.loads((tmp_path / "results.json").read_text()).values()
    assert ours["backend"] == "MLA_CORE" != stock["backend"]
    assert 0 < max(ours["gaps"].values()) < 0.05
    for result in (stock, ours):
        (figures,) = result["rounds"]["shared+512"]
        assert figures.keys() == {traffic.FIRST_TOKEN, traffic.DECODE}
    assert "its times mean nothing" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.hopper
def test_a_sparse_rehearsal_takes_the_sparse_backends(pool, tmp_path):
    arguments = ["--rehearse", "--sparse", "--cases", "1x32k", "--json", str(tmp_path / "results.json")]
    assert throughput.main("", ENGINE, arguments) == 0
    stock, ours = json.loads((tmp_path / "results.json").read_text()).values()
    assert ours["backend"] == "MLA_CORE_SPARSE" != stock["backend"]
    assert ours["rounds"].keys() == stock["rounds"].keys() == {"1x32k"}
