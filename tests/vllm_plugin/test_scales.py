"""vLLM drops a DeepSeek checkpoint's FP8 scales, and the plugin must not bring them back.

They are calibrated on other tensors than the ones that vLLM would scale with them, which would then saturate.
"""

import pytest

pytest.importorskip("transformers")

from ci.engines.vllm import engine as vllm_engine
from tests.vllm_plugin import engines, models

pytestmark = pytest.mark.slow


def describe(model):
    options = models.OPTIONS["scales"] | {"enforce_eager": True, "worker_extension_cls": "ci.engines.vllm.probe.Probe"}
    return vllm_engine.start(model, **options).collective_rpc("describe")[0]


def test_a_checkpoints_scales_are_dropped_as_with_any_backend(pool, checkpoint, tmp_path):
    facts = vllm_engine.run(describe, checkpoint("scales"), log=tmp_path / "log", variables=engines.REFERENCE)
    assert facts["key_scales"] == facts["q_scales"] == {1.0}
    assert "k_scale is not loaded" in (tmp_path / "log").read_text()
