"""Runs one attention layer of a checkpoint on random hidden states: a prompt, then a few decode steps.

python examples/run_layer.py DeepSeek-V2-Lite/ --prefix model.layers.0.self_attn
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors import safe_open

import mla_core as mla

PROMPT, STEPS = 300, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path, help="a folder with config.json and *.safetensors")
parser.add_argument("--prefix", default="model.layers.0.self_attn")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

config = json.loads((args.checkpoint / "config.json").read_text())
tensors = {}
for path in args.checkpoint.glob("*.safetensors"):
    with safe_open(path, "pt") as file:
        tensors |= {name: file.get_tensor(name) for name in file.offset_keys() if name.startswith(args.prefix)}
layer = mla.MLAAttention(config, tensors, prefix=args.prefix, device=device)

spec = mla.CacheSpec(latent_dim=layer.latent_dim, rope_dim=layer.rope_dim, layout="segmented")
cache = mla.KVCache.allocate(spec, pages=8, device=device)
builder = mla.MetadataBuilder(spec, heads=layer.heads, max_requests=1, max_tokens=512, device=device)
page_table = torch.arange(8, device=device)[None]


def attend(hidden: torch.Tensor, cached: int) -> torch.Tensor:
    step = layer.plan(builder, page_table, query_lens=[len(hidden)], prefix_lens=[cached])
    return layer(hidden, cache, step)


hidden = torch.randn(PROMPT + STEPS, layer.hidden_dim, dtype=torch.bfloat16, device=device)
attend(hidden[:PROMPT], 0)
decoded = torch.cat([attend(hidden[at : at + 1], at) for at in range(PROMPT, PROMPT + STEPS)]).float()
prefilled = attend(hidden, 0)[PROMPT:].float()
difference = (decoded - prefilled).norm() / prefilled.norm()
print(f"{layer.heads} heads; decoding differs from one long prefill by {difference:.4f}")
