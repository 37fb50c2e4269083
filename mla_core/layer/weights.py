"""From a checkpoint's tensors to one rank's weights."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton

from mla_core.layer.config import Geometry
from mla_core.runtime import checks

FP8_BLOCK = 128  # An FP8 checkpoint has a scale for each square of this side.
# Not the layer's business: a sparse model's indexer, and an engine's cache scales and rotary buffers.
_IGNORED = ("indexer.", "rotary_emb.", "k_scale", "v_scale", "kv_scale")


class Weights(NamedTuple):
    """One rank's weights. Matrices are `[outputs, inputs]`, as in the checkpoint."""

    input: torch.Tensor  # All that reads the hidden state, stacked: the query or its LoRA, KV-A, and the gate.
    query_norm: torch.Tensor | None
    query_up: torch.Tensor | None
    latent_norm: torch.Tensor
    latent_up: torch.Tensor  # KV-B, as `[heads, key rows + value rows, latent_dim]`.
    output: torch.Tensor


def load(geometry: Geometry, tensors: Mapping[str, torch.Tensor], prefix: str, rank: int, ranks: int) -> Weights:
    """Picks one rank's weights out of a checkpoint, as views where it can. A head's rows stay together."""
    checks.instance("tensors", tensors, Mapping)
    checks.integer("tp_size", ranks, 1)
    checks.integer("tp_rank", rank, 0, ranks - 1)
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    hidden, heads, query_rank, latent, nope, rope, value = geometry[:7]
    kv_b_rows = f": {heads} heads, each with {nope} rows for its key and then {value} for its value"
    if heads % ranks:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise ValueError(
            f"tp_size is {ranks}, which cannot share out {prefix}kv_b_proj.weight, "
            f"[{heads * (nope + value)}, {latent}]{kv_b_rows}; it must be one of {sizes}"
        )
    unread = {
        name for name in tensors if name.startswith(prefix) and not name.removeprefix(prefix).startswith(_IGNORED)
    }

    def read(module: str, *shape: int, layout: str = "") -> torch.Tensor:
        name = f"{prefix}{module}.weight"
        unread.difference_update((name, f"{name}_scale_inv"))
        return _real_values(tensors, name, shape, layout)

    def own(tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return tensor.chunk(ranks, dim)[rank]

    kv_b = read("kv_b_proj", heads * (nope + value), latent, layout=kv_b_rows)
    latent_up = own(kv_b).unflatten(0, (-1, nope + value))
    query_norm = query_up = None
    if query_rank:
        inputs = [read("q_a_proj", query_rank, hidden)]
        query_norm = read("q_a_layernorm", query_rank)
        query_up = own(read("q_b_proj", heads * (nope + rope), query_rank))
    else:
        inputs = [own(read("q_proj", heads * (nope + rope), hidden))]
    inputs.append(read("kv_a_proj_with_mqa", latent + rope, hidden))
    if geometry.gated:
        inputs.append(own(read("g_proj", heads * value, hidden)))
    latent_norm, output = read("kv_a_layernorm", latent), own(read("o_proj", hidden, heads * value), 1)
    if unread:  # A bias, say, or a gate that the config does not mention: leaving it out would give wrong answers.
        raise ValueError(f"tensors has {min(unread)}, which this layer would ignore; it must have only the layer's own")
    return Weights(torch.cat(inputs), query_norm, query_up, latent_norm, latent_up, output)


def _real_values(tensors: Mapping[str, torch.Tensor], name: str, shape: tuple[int, ...], layout: str) -> torch.Tensor:
    """The tensor of that name, dequantised if it is FP8."""
    tensor = _find(tensors, name, shape, layout)
    if tensor.dtype in checks.FLOATS:
        return tensor
    if tensor.dtype != checks.FP8 or len(shape) != 2:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; it must be a 16-bit or 32-bit float, or FP8 with block scales"
        )
    blocks = tuple(triton.cdiv(size, FP8_BLOCK) for size in shape)
    scales = _find(tensors, f"{name}_scale_inv", blocks, f": one scale for each {FP8_BLOCK} x {FP8_BLOCK} FP8 weights")
    scales = scales.float().repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    return tensor.float() * scales[: shape[0], : shape[1]]


def _find(tensors: Mapping[str, torch.Tensor], name: str, shape: tuple[int, ...], layout: str) -> torch.Tensor:
    if name not in tensors:
        raise ValueError(f"tensors has no {name}; it must be there with shape {list(shape)}{layout}")
    checks.instance(name, tensor := tensors[name], torch.Tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}{layout}")
    return tensor
