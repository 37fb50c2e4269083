"""`MLAAttention` reads YaRN's keys as SGLang's own layer does."""

import pytest
import torch

from mla_core.layer.config import read_config
from mla_core.layer.rope import rotary

yarn = pytest.importorskip("sglang.srt.layers.rotary_embedding.yarn")
model_config = pytest.importorskip("sglang.srt.configs.model_config")

SIZES = {
    "hidden_size": 64, "num_attention_heads": 2, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "max_position_embeddings": 4096,
}  # fmt: skip
RAMP = {"beta_fast": 32, "beta_slow": 1, "extrapolation_factor": 1}
TEMPERATURE = {"mscale": 1, "mscale_all_dim": 0, "attn_factor": 1}
CASES = [
    {},
    {"mscale": 0.7},
    {"mscale_all_dim": 0.7},
    {"mscale": 0, "mscale_all_dim": 1},
    {"mscale": 0.5, "mscale_all_dim": 1, "apply_yarn_scaling": False},
    {"mscale_all_dim": 1, "apply_scale": False},
    {"attn_factor": 0.8, "extrapolation_factor": 0.5, "beta_fast": 8, "beta_slow": 2},
    {"extrapolation_factor": 0},
    {"factor": 0.5, "mscale_all_dim": 1},
]


@pytest.mark.parametrize("keys", CASES, ids=str)
def test_the_table_and_the_scale_are_sglangs(keys):
    scaling = {"rope_type": "deepseek_yarn", "factor": 8.0, "original_max_position_embeddings": 512} | keys
    geometry = read_config(SIZES | {"rope_scaling": scaling}, "")
    assert geometry.scale == pytest.approx(model_config.compute_mla_mscale_scaling(scaling, 192**-0.5))

    ramp, temperature = ({key: scaling.get(key, value) for key, value in part.items()} for part in (RAMP, TEMPERATURE))
    sizes = {"base": 1e4, "rotary_dim": 64, "max_position_embeddings": 512, "scaling_factor": scaling["factor"]}
    angles = torch.outer(torch.arange(100), yarn.deepseek_yarn_inv_freq(**sizes, **ramp))
    want = torch.cat([angles.cos(), angles.sin()], 1) * yarn.deepseek_yarn_mscale(scaling["factor"], **temperature)
    torch.testing.assert_close(rotary(geometry.rope, 100, torch.device("cpu")).cos_sin, want, atol=1e-4, rtol=0)
