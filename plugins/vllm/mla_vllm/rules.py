"""What a model's config and the GPU rule out. Each refusal gives the reason and the way out.

Importing this loads neither vLLM nor the core, so start-up and `mla-core info` can both ask.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from mla_vllm import NAME

# How the architectures begin whose layers choose their own kernels. Any other is found out once it is loaded.
OWN_KERNELS = ("Dots3Note", "HYV4Flash")
WITHOUT_MLA = ("MiniCPM3ForCausalLM",)  # Its config has a latent, but vLLM's class caches whole keys and values.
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
V4, V41 = COMPRESSED_MODELS = "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM"
PAGE_SIZES = {V4: 256, V41: 64}  # The only ones that their indexers take.
GLM_FLASH = ("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration", "Glm5NextMTPModel")
# These were read. Other sparse models bring layers of their own, with sinks, windows or other rows.
SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel", *GLM_FLASH)
# What these need beyond the models that are served, by how their architectures begin.
UNSERVED = {
    "DeepseekV4ForConditionalGeneration": "windows that widen over images",
    "HYV4": "sinks, which vLLM passes only to backends made for it",
    "MistralLarge4": "layers that read one another's cache, and an indexer of its own",
}
UNSERVED_IF_SPARSE = {"KimiK31": "an indexer and a cache writer of its own"}
# Those served on Hopper alone, and what stops them on older GPUs.
HOPPER_MODELS = {
    V4: "hyper-connections, indexer and output projection need DeepGEMM",
    V41: "indexer needs DeepGEMM, except in a layer for the A100 that takes no backend",
    **dict.fromkeys(GLM_FLASH, "pooled indexer needs DeepGEMM"),
}
# Where the flag displaces something of vLLM's that may be faster.
RIVALS = {
    V4: "a prefill's attention runs at about 0.95x of FlashMLA's speed up to 16 heads a rank, and 0.75x from 64; the "
    "flag gains in decode",
    V41: "vLLM's own layer for DeepSeek-V4.1 is specialised for Hopper, and its attention is faster in a prefill at 8 "
    "to 32 heads a rank; the flag gains in decode from 16 heads up, and allows a 4-bit cache",
    **dict.fromkeys(
        GLM_FLASH,
        "on 4 or 8 ranks, vLLM's own backend fuses GLM-5.3-Flash's indexer and attention in steps of up to 64 tokens; "
        "that is off here, has not been compared, and may be faster",
    ),
}
FOUR_BITS = "nvfp4_ds_mla"
LIST_MULTIPLE = 128  # The tile of vLLM's kernel that turns positions into rows.
ORDERED_LIST = 4096  # That kernel keeps the order of a longer list only if its length is a power of two.
INDEXER_PAGE = 64  # A sparse model's pages are multiples of it.
INDEXER_MAJOR = 9  # Of the first GPUs that have vLLM's own indexer.
DROP = "drop --attention-backend"  # Either name leads here.
PAGE_WAY_OUT = f"give a --block-size or MLA_PAGE_SIZE that is a multiple of {INDEXER_PAGE}"


def model_refusals(architecture: str, uses_mla: bool, name: str = NAME) -> Iterator[str]:
    if architecture.startswith(OWN_KERNELS):
        yield (
            f"the layers of {architecture} choose their own attention kernels, so none would use {name}: {DROP} {name}"
        )
    elif unserved := [*_unserved(architecture, UNSERVED)]:
        yield from unserved
    elif not uses_mla:
        yield f"{architecture} runs without MLA here, and non-MLA not supported: {DROP} {name}"


def _unserved(architecture: str, needs: dict[str, str]) -> Iterator[str]:
    for name in filter(architecture.startswith, needs):
        yield f"{NAME} does not serve {architecture}, which has {needs[name]}: {DROP}"


def hopper_refusals(architecture: str, arch: str, dtype: str, cache_dtype: str) -> Iterator[str]:
    """Of one of `HOPPER_MODELS`, on a GPU such as "sm90"."""
    if arch.startswith(("sm7", "sm8")):
        yield f"{architecture} needs Hopper, since vLLM's {HOPPER_MODELS[architecture]}: {DROP}"
    elif arch != "sm90":
        yield f"{NAME} serves {architecture} only on Hopper, and this is {arch}: {DROP}"
    if dtype != "bfloat16":
        yield f"the model is {dtype}, but vLLM's layers for {architecture} take only bfloat16: use --dtype bfloat16"
    if cache_dtype == FOUR_BITS and architecture != V41:
        yield f"{architecture} has no 4-bit format: use --kv-cache-dtype auto or fp8"


def fixed_page_refusals(architecture: str, setting: str, size: int | None) -> Iterator[str]:
    """`setting` names what gave the size."""
    if size and size != (needed := PAGE_SIZES.get(architecture, size)):
        yield f"{setting} is {size}, but {architecture} has pages of {needed}: leave it out"


def sparse_refusals(architecture: str, top_k: int, batch_invariant: bool = False) -> Iterator[str]:
    if unserved := [*_unserved(architecture, UNSERVED_IF_SPARSE)]:
        yield from unserved
    elif architecture not in SPARSE_MODELS:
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
        yield (
            "vLLM's Kimi layer prefills over an FP8 cache only on Blackwell: "
            "use --kv-cache-dtype auto, or bfloat16 if the checkpoint asks for FP8"
        )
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
    from mla_core import settings

    name, is_sparse, is_nvidia = model.architecture, model.attention == "sparse", arch.startswith("sm")
    uses_mla = model.attention != "other" and name not in WITHOUT_MLA and model.config.get("is_causal", True)
    reasons, page_size = [*model_refusals(name, uses_mla)], settings.page_size()
    if name in HOPPER_MODELS:
        reasons += hopper_refusals(name, arch, model.dtype, "auto")
        reasons += fixed_page_refusals(name, "MLA_PAGE_SIZE", page_size)
    elif model.attention == "compressed" and not reasons:
        reasons.append(f"the compressed layers of {name} may differ from DeepSeek-V4's: {DROP}")
    if is_sparse and not reasons:
        reasons += sparse_refusals(name, model.config.get("index_topk", 0))
        reasons += packed_refusals(model.dtype) if fp8 else ()
        if page_size and page_size % INDEXER_PAGE:
            reasons.append(f"block_size not supported: {PAGE_WAY_OUT}")
        if not is_nvidia:
            reasons.append(f"on ROCm, vLLM's sparse layer takes no other backend: {DROP}")
    elif fp8:
        native = "torch.float8_e4m3fnuz" if arch == "gfx942" else "torch.float8_e4m3fn"
        reasons += fp8_refusals(name, arch.startswith("sm10"), native)
    reasons += layout_refusals(layout, {name}, not is_nvidia)
    flags = [f"--attention-backend {NAME}", *["--kv-cache-dtype fp8"] * fp8]
    method = "dspark" if name == V41 else "mtp"
    flags += [f"""--speculative-config '{{"method": "{method}", "num_speculative_tokens": {drafts}}}'"""] * (drafts > 0)
    form = "fp8_ds_mla_v4" if name in COMPRESSED_MODELS else "fp8_ds_mla" if is_sparse and fp8 else "uniform"
    return {
        "refusals": reasons,
        "flags": " ".join(flags),
        "is_known": name in (*ANY_LAYOUT_MODELS, *KIMI_LAYER_MODELS, *SPARSE_MODELS, *COMPRESSED_MODELS),
        "format": form,
        "warning": RIVALS.get(name),
    }
