"""Under the routing that ships, every smoke case reads its cache by both paths."""

import pytest
import torch

pytest.importorskip("pydantic")
pytest.importorskip("transformers")

import mla_core as mla
from ci.gate import cases
from ci.models import agreement, checkpoints


@pytest.mark.parametrize("case", cases.read(cases.DEFAULT).smoke.cases, ids=lambda case: case.name)
def test_the_long_prompt_is_expanded_over_its_prefix_and_then_absorbed(case):
    _, heads, attention = checkpoints.PUBLISHED[case.model]
    config = checkpoints.SIZES | attention
    sizes = {"heads": case.heads or heads, "nope_dim": config["qk_nope_head_dim"], "value_dim": config["v_head_dim"]}
    spec = mla.CacheSpec(dtype=torch.float8_e4m3fn if case.cache == "fp8" else torch.bfloat16)
    prompt, step, cached = agreement.long_prompt(512), agreement.LONG_STEP_TOKENS, 256

    assert prompt[:cached] == agreement.batches(512)[0][1][:cached] and cached % case.page_size == 0
    assert not mla.decode_is_cheaper(spec, step, cached, **sizes)
    assert mla.decode_is_cheaper(spec, len(prompt) - cached - step, cached + step, **sizes)
