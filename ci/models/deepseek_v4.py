"""Small random checkpoints of DeepSeek-V4 and V4.1, with the names of the published ones."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.deepseek_v4 import modeling_deepseek_v4
from transformers.models.deepseek_v4.modeling_deepseek_v4 import eager_attention_forward

from ci.models import pooled_keys
from ci.models.checkpoints import SHARPNESS, Weights
from ci.models.pooled_keys import FACTS, HIDDEN, IS_SILENT, ONE, wire

VOCABULARY = 1024  # While vLLM sizes its cache the logits are NaN, and its sampler picks any token of a block.
WIDTH, INDEX_WIDTH, NARROW, STREAMS, EXPERTS = 512, 128, 128, 4, 8
CONFIG: dict[str, Any] = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 1,
    "head_dim": WIDTH,
    "qk_rope_head_dim": 64,
    "q_lora_rank": NARROW,
    "o_lora_rank": NARROW,
    "sliding_window": 128,
    "index_head_dim": INDEX_WIDTH,
    "max_position_embeddings": 8192,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
    "hc_mult": STREAMS,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "moe_intermediate_size": NARROW,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 0,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_nextn_predict_layers": 1,
}
DSPARK: dict[str, Any] = {"dspark_markov_rank": NARROW, "dspark_block_size": 4, "dspark_noise_token_id": 7}


def v4(
    path: Path,
    *,
    heads: int = 8,
    top_k: int = 512,
    mtp: bool = False,
    dspark: bool = False,
    vocabulary: int = VOCABULARY,
) -> Path:
    """One layer of each kind, for `pooled_keys.batches`. With `mtp`, drafts are mostly right if their attention is."""
    ratios = [0, 4, 128] + [0] * dspark  # SGLang wants four layers under DSpark.
    config = _config(heads, ratios) | {"index_n_heads": 64, "index_topk": top_k, "vocab_size": vocabulary}
    weights = _ends(vocabulary) | _mixer("hc_head", STREAMS, 1)
    for number, ratio in enumerate(ratios):
        layer = _layer(heads, gain=(1 / 8 if mtp else 2) if number else 1)
        if ratio:
            layer |= _under("attn.compressor", _v4_compressor(WIDTH, ratio))
            layer["attn.kv_norm.weight"] *= 0.6  # The entries are few, and would be lost beside the window.
        if ratio == pooled_keys.GROUP:
            layer |= _under("attn.indexer", _indexer(64) | _under("compressor", _v4_compressor(INDEX_WIDTH, ratio)))
            _plant(layer)
        weights |= _under(f"layers.{number}", layer)
    if mtp:  # A copy of the first layer, fed the embedding alone.
        draft = {
            name.removeprefix("layers.0."): w for name, w in weights.items() if name.startswith(("layers.0", "hc"))
        }
        draft |= {f"{name}.weight": weights["norm.weight"] for name in ("enorm", "hnorm", "norm")}
        draft |= {"e_proj.weight": torch.eye(HIDDEN), "h_proj.weight": torch.zeros(HIDDEN, HIDDEN)}
        weights |= _under("mtp.0", draft)
    elif dspark:
        config |= DSPARK | {"dspark_target_layer_ids": [2]}
        weights |= _under("mtp.0", _dspark(heads, vocabulary, 1) | _mixer("hc_head", STREAMS, 1))
    return _save(path, config | {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}, weights)


def v41(path: Path, *, heads: int = 8, dspark_reads: tuple[int, ...] = (3, 4)) -> Path:
    """Layers that own a cache and a list, that reuse both, and that search an earlier one's best blocks; and DSpark."""
    ratios, owners, selectors = [0, 2, 2, 1, 1], [1, 3], [1, 3, 4]
    text = _config(heads, ratios) | {"index_n_heads": 32, "index_topk": 512}
    text |= {"kv_source_layer_ids": owners, "index_source_layer_ids": selectors}
    text |= {"candidate_source_layer_id": 3, "candidate_topk_blocks": 256, "candidate_block_size": 8}
    text |= DSPARK | {"dspark_target_layer_ids": dspark_reads}
    weights = _ends(VOCABULARY) | {f"image_{mark}": torch.zeros(HIDDEN) for mark in ("start", "newline", "end")}
    for number, ratio in enumerate(ratios):
        layer = _layer(heads)
        layer["attn.wq_b.weight"] *= 0.8  # Nothing normalises the query.
        if number in owners:
            gate = _matrices(wgate=(WIDTH, HIDDEN)) if ratio > 1 else {}
            layer |= _under("attn.compressor", _matrices(wkv=(WIDTH, HIDDEN)) | gate | _norms(WIDTH, "norm"))
            layer |= _under("attn.indexer", _matrices(wk=(INDEX_WIDTH, WIDTH)) | _norms(INDEX_WIDTH, "k_norm"))
            layer["attn.compressor.norm.weight"] *= SHARPNESS
        if number in selectors:
            layer |= _under("attn.indexer", _indexer(32))
        weights |= _under(f"layers.{number}", layer)
    config = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "text_config": text}
    weights |= _under("mtp.0", _dspark(heads, VOCABULARY, len(dspark_reads)))
    return _save(path, config | {"dtype": "bfloat16"}, weights)


def load_reference(model: Path, device: str) -> Any:
    """transformers' model in float32. It takes and gives tensors on the host."""
    transformers.logging.set_verbosity_error()
    modeling_deepseek_v4.eager_attention_forward = _attend_in_strips
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
    reference = architecture.from_pretrained(model, dtype=torch.float32, use_kernels=False).to(device)
    reference.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    reference.register_forward_hook(lambda _, inputs, output: type(output)(logits=output.logits.cpu()))
    return reference.eval()


def _attend_in_strips(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
    """transformers' own attention, for 256 queries at a time. A long prompt's 128 heads would take 16 GB."""
    strips = zip(query.split(256, -2), mask.split(256, -2), strict=True)
    outs = [eager_attention_forward(module, rows, key, value, seen, **options)[0] for rows, seen in strips]
    return torch.cat(outs, 1), None


def _config(heads: int, ratios: list[int]) -> dict[str, Any]:
    torch.manual_seed(0)
    layers = {"num_hidden_layers": len(ratios), "compress_ratios": [*ratios, 0]}
    return CONFIG | layers | {"num_attention_heads": heads, "o_groups": heads // 8}


def _ends(vocabulary: int) -> Weights:
    embedding = {"embed.weight": pooled_keys.embedding(vocabulary)}
    return embedding | _matrices(head=(vocabulary, HIDDEN)) | _norms(HIDDEN, "norm")


def _layer(heads: int, gain: float = 1) -> Weights:
    """Its sinks range from idle to taking most of a long context's softmax. Every token takes the same experts."""
    groups = heads // 8 * NARROW
    attention = _matrices(wq_a=(NARROW, HIDDEN), wq_b=(heads * WIDTH, NARROW), wkv=(WIDTH, HIDDEN))
    attention |= _matrices(wo_a=(groups, 8 * WIDTH), wo_b=(HIDDEN, groups))
    attention |= _norms(NARROW, "q_norm") | _norms(WIDTH, "kv_norm") | {"attn_sink": torch.linspace(0, 10, heads)}
    attention["kv_norm.weight"] *= SHARPNESS
    experts = _matrices(gate=(EXPERTS, HIDDEN)) | {"gate.bias": 100.0 * (torch.arange(EXPERTS) < 2)}
    for name in ("shared_experts", *(f"experts.{expert}" for expert in range(EXPERTS))):
        experts |= _under(name, _matrices(w1=(NARROW, HIDDEN), w2=(HIDDEN, NARROW), w3=(NARROW, HIDDEN)))
    layer = _under("attn", attention) | _under("ffn", experts) | _norms(HIDDEN, "attn_norm", "ffn_norm")
    for name, weight in layer.items():
        if name.endswith(("wo_b.weight", "w2.weight")):
            weight *= gain if "wo_b" in name else gain / 4
            weight[:FACTS] = 0
    mixes = STREAMS * (STREAMS + 2)
    return layer | _mixer("hc_attn", mixes, 3) | _mixer("hc_ffn", mixes, 3)


def _dspark(heads: int, vocabulary: int, reads: int) -> Weights:
    """One layer, whose drafts are random. SGLang builds as many as it `reads` of the model's."""
    draft = _layer(heads) | _matrices(main_proj=(HIDDEN, reads * HIDDEN)) | _norms(HIDDEN, "main_norm", "norm")
    return draft | _under("markov_head", _matrices(embed=(vocabulary, NARROW), head=(vocabulary, NARROW)))


def _v4_compressor(width: int, ratio: int) -> Weights:
    """At ratio 4 an entry also draws on the group before, through the first half of the columns."""
    columns = width * (2 if ratio == pooled_keys.GROUP else 1)
    weights = _matrices(wkv=(columns, HIDDEN), wgate=(columns, HIDDEN)) | _norms(width, "norm")
    weights["norm.weight"] *= SHARPNESS
    return weights | {"ape": torch.randn(ratio, columns)}


def _indexer(heads: int) -> Weights:
    return _matrices(wq_b=(heads * INDEX_WIDTH, NARROW), weights_proj=(heads, HIDDEN))


def _plant(layer: Weights) -> None:
    """A group's last token decides its class, and the first column of a silent entry repels every query."""
    index_key = layer["attn.indexer.compressor.wkv.weight"].zero_()[INDEX_WIDTH:]
    pooled_keys.rank_keys(index_key, layer["attn.indexer.wq_b.weight"], layer["attn.indexer.weights_proj.weight"])
    layer["attn.indexer.compressor.ape"][-1, INDEX_WIDTH:] = layer["attn.compressor.ape"][-1, WIDTH] = 40
    layer["attn.wkv.weight"][0] = layer["attn.compressor.wkv.weight"][0] = 0
    wire(layer["attn.compressor.wkv.weight"], WIDTH, IS_SILENT, 32)
    wire(layer["attn.wq_a.weight"], 0, ONE, 1)
    wire(layer["attn.wq_b.weight"], slice(0, None, WIDTH), 0, -24)
    layer["attn.compressor.norm.weight"] *= 1.25  # That column takes a share of the normalised query.


def _mixer(name: str, mixes: int, scales: int) -> Weights:
    parts = {"fn": _matrix(mixes, STREAMS * HIDDEN), "base": torch.randn(mixes), "scale": torch.full([scales], 0.25)}
    return {f"{name}_{part}": weight for part, weight in parts.items()}


def _matrix(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns) * columns**-0.5


def _matrices(**shapes: tuple[int, int]) -> Weights:
    return {f"{name}.weight": _matrix(*shape) for name, shape in shapes.items()}


def _norms(width: int, *names: str) -> Weights:
    return {f"{name}.weight": torch.ones(width) for name in names}


def _under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def _save(path: Path, config: dict[str, Any], weights: Weights) -> Path:
    (path / "config.json").write_text(json.dumps(config))
    stored = {name: w.bfloat16() if name.endswith(".weight") else w.clone() for name, w in weights.items()}
    save_file(stored, path / "model.safetensors", metadata={"format": "pt"})
    return path
