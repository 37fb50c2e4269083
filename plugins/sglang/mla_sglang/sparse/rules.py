"""What a model with an indexer rules out. `mla_sglang.rules` asks, and nothing here imports SGLang."""

from collections.abc import Iterator
from typing import Any

from mla_sglang.launch import Model, Options

# SGLang gives V3.2 and the draft layers other names than their checkpoints do.
ARCHITECTURES = frozenset(
    {
        "DeepseekV32ForCausalLM",
        "DeepseekV3ForCausalLM",
        "DeepseekV3ForCausalLMNextN",
        "GlmMoeDsaForCausalLM",
        "GlmMoeDsaForCausalLMNextN",
    }
)
PAGE_SIZE = 64

MANY_HEADS = 64
SLOWER = (
    f"from {MANY_HEADS} heads a rank, a prefill's attention over a bfloat16 cache runs at about 0.95x of FlashMLA's "
    "speed: time both"
)

# The flags that choose the backend's kernels, each with its default. The user may give no other value.
ROUTES: dict[str, Any] = {"dsa_prefill_backend": None, "dsa_decode_backend": None}
# For each flag, the value that turns it off, and why it has to be off.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "dcp_size": (1, "SGLang merges a sparse model's shards only from other libraries' kernels"),
    "enable_deterministic_inference": (False, "SGLang's indexer chooses and orders keys differently from run to run"),
    "enable_hisparse": (False, "SGLang allows it only with FlashMLA's kernels"),
    "enable_torch_compile": (False, "SGLang's indexer has no path that it can compile, under any backend"),
}
UNTRIED: dict[str, Any] = {"enable_multi_layer_eagle": False}


def routes(option: Options) -> dict[str, Any]:
    """None is declared: each backend gets its route as it is built."""
    return {}


def cache_format(fp8: bool) -> str:
    return "fp8_ds_mla" if fp8 else "uniform"


def model_faults(model: Model) -> Iterator[str]:
    config = model.config
    if (config.get("index_kpool") or 1) > 1:
        yield "has an indexer that pools its keys, and lists that the plugin does not read"
    elif config.get("learnable_sink"):
        yield "has attention sinks, which SGLang gives only to FlashMLA"
    elif model.architecture not in ARCHITECTURES:
        yield "has sparse attention of its own kind, and the plugin takes only that of DeepSeek-V3.2 and GLM-5"
    elif (widths := (config["kv_lora_rank"], config["qk_rope_head_dim"])) != (512, 64):
        yield "has keys of {} + {}, and SGLang's sparse cache needs 512 + 64".format(*widths)


def option_refusals(option: Options, model: Model) -> Iterator[str]:
    if model.dtype == "float16":
        yield "the model is float16, but SGLang keeps a sparse model's keys in bfloat16 or FP8: use --dtype bfloat16"
    if (option("speculative_eagle_topk") or 1) > 1:
        yield "SGLang's sparse backend verifies no tree of drafts: use --speculative-eagle-topk 1"
