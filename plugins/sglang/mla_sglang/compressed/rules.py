"""What a model with a compressed cache rules out. `mla_sglang.rules` asks, and nothing here imports SGLang."""

from collections.abc import Iterator
from typing import Any

from mla_sglang.launch import Model, Options

# SGLang gives V4.1 the name of V4, and the drafters names of their own.
ARCHITECTURES = frozenset(
    {"DeepseekV4ForCausalLM", "DeepseekV4ForCausalLMDSpark", "DeepseekV4ForCausalLMNextN", "DeepseekV41ForCausalLM"}
)
PAGE_SIZE = 256
FORMAT = "fp8_ds_mla_v4"

MANY_HEADS = 64
SLOWER = (
    f"from {MANY_HEADS} heads a rank, a prefill's attention runs at about 0.95x of FlashMLA's speed, and a large "
    "decode's may be slower too: time both, or leave the flag off a server that mostly prefills"
)

# The flags that choose the backend's kernels, each with its default. The user may give no other value.
ROUTES: dict[str, Any] = {"dsv4_attn_backend": "auto", "dsv4_prefill_backend": "auto"}
# For each flag, the value that turns it off, and why it has to be off.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "dcp_size": (1, "SGLang does not shard this model's caches"),
    "enable_deterministic_inference": (False, "SGLang's layers around this model's attention have no such mode"),
}
UNTRIED: dict[str, Any] = {
    "enable_encoder_swa_bounded_replay": False,
    "enable_hisparse": False,
    "enable_lora": False,
    "enable_multi_layer_eagle": False,
    "enable_torch_compile": False,
    "enable_two_batch_overlap": False,
    "speculative_adaptive": False,
}


def routes(option: Options) -> dict[str, Any]:
    """The values that lead to the hooks. NEXTN is another name for EAGLE, which SGLang's check of V4 does not know."""
    renamed = {"speculative_algorithm": "EAGLE"} if option("speculative_algorithm") == "NEXTN" else {}
    return {"dsv4_attn_backend": "flashmla"} | renamed


def algorithms(model: Model) -> tuple[str, ...]:
    """Those that SGLang drafts with. V4.1 is known by its ratios, and has no MTP layer."""
    return ("DSPARK",) if {1, 2} & set(model.config.get("compress_ratios", ())) else ("NEXTN", "EAGLE", "DSPARK")


def cache_format(fp8: bool) -> str:
    return FORMAT


def model_faults(model: Model) -> Iterator[str]:
    if model.architecture not in ARCHITECTURES:
        yield "has a compressed cache, but not DeepSeek-V4's layers"


def option_refusals(option: Options, model: Model) -> Iterator[str]:
    if model.dtype != "bfloat16":
        yield f"the model is {model.dtype}, but this model's packed caches take only bfloat16: use --dtype bfloat16"
    for name in ("kv_cache_dtype", "speculative_draft_kv_cache_dtype"):
        if option(name) not in (None, "auto", "fp8_e4m3"):
            yield f"SGLang keeps this model's caches in FP8: drop --{name.replace('_', '-')}"
    if (option("speculative_eagle_topk") or 1) > 1:
        yield "SGLang drafts no trees for this model: use --speculative-eagle-topk 1"
