"""LoRA on `kv_b_proj`.

vLLM adds such an adapter where it absorbs the query and projects the result, but expands a prefill's keys with the
base weights. So the tokens of a step with an adapter all take the absorbed way, however long their chunks are.
"""

from typing import Any

from vllm.lora.layers import BaseLayerWithLoRA
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

WAY_OUT = "give --lora-target-modules without kv_b_proj"


def is_adapted(layer: Any) -> bool:
    """Whether an adapter may be loaded into the layer's `kv_b_proj`."""
    return isinstance(layer.kv_b_proj, BaseLayerWithLoRA)


def is_active(projection: Any) -> bool:
    """Whether a token of this step has an adapter. It waits for the GPU, as vLLM does whenever the batch changes."""
    with gpu_sync_allowed():
        return bool((projection.punica_wrapper.token_lora_indices >= 0).any())


def check(layer: Any) -> None:
    """Refuses the layers whose absorbed way has no adapter either."""
    if not is_adapted(layer):
        return
    if not hasattr(layer.kv_b_proj, "apply_mla_absorbed_kv_b_lora"):
        raise ValueError(f"this vLLM's absorbed attention would drop a LoRA on kv_b_proj: {WAY_OUT}")
    if getattr(layer, "use_sp_shardq", False):
        raise ValueError(f"sparse_mla_shard_q_mode fuse_sp would drop a LoRA on kv_b_proj: turn it off, or {WAY_OUT}")
