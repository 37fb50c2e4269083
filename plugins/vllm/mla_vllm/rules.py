"""What a model's config and the GPU rule out. Each refusal gives the reason and the way out.

Nothing here imports vLLM or the core, so start-up and `mla-core info` can both ask.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from mla_vllm import NAME

# How the architectures begin whose layers choose their own kernels. Any other is found out once it is loaded.
OWN_KERNELS = ("DeepseekV4", "Dots3Note", "HYV4Flash")
# Other code takes a page for plain rows, and would give wrong tokens without an error. These models were read: they
# reach the cache only through vLLM's shared MLA layer.
ANY_LAYOUT_MODELS = frozenset(
    {
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
        "DeepSeekMTPModel",
        "Glm4MoeLiteForCausalLM",
        "Glm4MoeLiteMTPModel",
        "KimiK25ForConditionalGeneration",
    }
)
KIMI_LAYER_MODELS = ("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration", "KimiK31ForConditionalGeneration")
# These were read. Other sparse models bring layers of their own, with sinks, windows or other rows.
SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel")
LIST_MULTIPLE = 128  # The tile of vLLM's kernel that turns positions into rows.
ORDERED_LIST = 4096  # That kernel keeps the order of a longer list only if its length is a power of two.
INDEXER_MAJOR = 9  # Of the first GPUs that have vLLM's own indexer.
DROP = "drop --attention-backend"  # Either name leads here.


def model_refusals(architecture: str, uses_mla: bool, name: str = NAME) -> Iterator[str]:
    if architecture.startswith(OWN_KERNELS):
        yield (
            f"the layers of {architecture} choose their own attention kernels, so none would use {name}: {DROP} {name}"
        )
    elif not uses_mla:
        yield f"{architecture} runs without MLA here, and non-MLA not supported: {DROP} {name}"


def sparse_refusals(architecture: str, top_k: int, batch_invariant: bool = False) -> Iterator[str]:
    if architecture not in SPARSE_MODELS:
        yield f"the sparse layers of {architecture} may differ from DeepSeek-V3.2's and GLM-5's: {DROP}"
    elif top_k % LIST_MULTIPLE:
        yield f"index_topk is {top_k}, but vLLM needs a multiple of {LIST_MULTIPLE}: change it with --hf-overrides"
    elif batch_invariant and top_k > ORDERED_LIST and top_k.bit_count() > 1:
        yield f"index_topk is {top_k}, and vLLM keeps no order in such a list: unset VLLM_BATCH_INVARIANT"


def packed_refusals(dtype: str) -> Iterator[str]:
    """Of `fp8_ds_mla`, for a model of that dtype."""
    if dtype == "float16":
        yield (
            "the model is float16, but vLLM unpacks fp8_ds_mla only to bfloat16: "
            "use --dtype bfloat16, or --kv-cache-dtype fp8_e4m3"
        )


def fp8_refusals(architecture: str, is_sm100: bool, fp8_dtype: str) -> Iterator[str]:
    """Of an FP8 cache with one scale."""
    if architecture in KIMI_LAYER_MODELS and not is_sm100:
        yield "vLLM's Kimi layer prefills over an FP8 cache only on Blackwell: use --kv-cache-dtype auto"
    if fp8_dtype != "torch.float8_e4m3fn":
        yield f"FP8 here is {fp8_dtype}, which the kernels do not take: use --kv-cache-dtype auto"


def layout_refusals(
    layout: str, architectures: set[str], is_rocm: bool, readers: Iterable[tuple[str, str]] = ()
) -> Iterator[str]:
    """`readers` are what else takes a page for plain rows, each with a further way out."""
    models = [(f"the layers of {name} may expect", "") for name in architectures - ANY_LAYOUT_MODELS]
    if layout != "plain":
        for reader, way_out in (*models, *readers, *[("vLLM's ROCm paths may expect", "")] * is_rocm):
            yield f"MLA_CACHE_LAYOUT is {layout}, but {reader} plain pages: unset MLA_CACHE_LAYOUT{way_out}"


def advise(model: Any, arch: str, layout: str, fp8: bool, drafts: int) -> dict[str, Any]:
    """The entry point of `mla-core info MODEL`, which describes the arguments and the answer."""
    name, is_sparse, is_nvidia = model.architecture, model.attention == "sparse", arch.startswith("sm")
    reasons = [*model_refusals(name, model.attention in ("mla", "sparse"))]
    if is_sparse and not reasons:
        reasons += sparse_refusals(name, model.config.get("index_topk", 0))
        reasons += packed_refusals(model.dtype) if fp8 else ()
        if not is_nvidia:
            reasons.append(f"on ROCm, vLLM's sparse layer takes no other backend: {DROP}")
    elif fp8:
        reasons += fp8_refusals(name, arch.startswith("sm10"), "torch.float8_e4m3fn" + "uz" * (arch == "gfx942"))
    reasons += layout_refusals(layout, {name}, not is_nvidia)
    flags = [f"--attention-backend {NAME}", *["--kv-cache-dtype fp8"] * fp8]
    flags += [f"""--speculative-config '{{"method": "mtp", "num_speculative_tokens": {drafts}}}'"""] * (drafts > 0)
    return {
        "refusals": reasons,
        "flags": " ".join(flags),
        "is_known": name in (*ANY_LAYOUT_MODELS, *KIMI_LAYER_MODELS, *SPARSE_MODELS),
        "format": "fp8_ds_mla" if is_sparse and fp8 else "uniform",
    }
