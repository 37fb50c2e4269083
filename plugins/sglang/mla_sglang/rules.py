"""What a model's config and the arguments rule out. Each refusal gives the reason and the way out.

Nothing here imports SGLang, so the rules can be asked where it is not installed.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import mla_core as mla
from mla_sglang import BACKEND_OPTIONS, NAME
from mla_sglang.compressed import rules as compressed
from mla_sglang.launch import Model, Options
from mla_sglang.sparse import rules as sparse

KINDS: dict[str, Any] = {"sparse": sparse, "compressed": compressed}
"""The further rules of the models that SGLang's own backends serve, with the core's kernels inside."""

MAX_TREE = 64  # A token's mask is one word.
ALGORITHMS = ("NEXTN", "EAGLE", "EAGLE3")
CACHE_DTYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp8_e4m3": "fp8"}

# For each flag, the value that turns it off, and why it has to be off.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "attn_cp_size": (1, "it splits a prompt over ranks, and leaves it to the backend to gather the keys"),
    "cuda_graph_persistence": (None, "it restores graphs without running them, and so without the plans they read"),
    "dllm_algorithm": (None, "diffusion needs attention that is not causal inside a block"),
    "enable_amd_monokernel": (False, "its kernels take the place of the attention backend"),
    "enable_kv_cache_sharding": (False, "it keeps a request's pages on other ranks, for the backend to fetch"),
    "enable_nvidia_megakernel": (False, "its kernels take the place of the attention backend"),
    "enable_page_major_kv_layout": (False, "it interleaves the layers' rows, in the pool of --enable-unified-memory"),
    "enable_prefill_cp": (False, "it splits a prompt over ranks, and leaves it to the backend to gather the keys"),
    "enable_unified_memory": (False, "its tables hold virtual slots, which the backend would have to translate"),
    "prefill_only_disable_kv_cache": (False, "it allocates no cache, and this backend writes every key to one"),
    "training_free_loop": (None, "SGLang loops the layers of no MLA model"),
    "use_ray": (False, "Ray's workers load no plugin"),
}
ONLY_FOR_V4 = {"kv_canary": ("none", "SGLang has one for no cache of latents but DeepSeek-V4's")}

# These copy tokens out of the pool and back as rows. The value is the one that turns each off.
COPY_ROWS: dict[str, Any] = {
    "disaggregation_mode": "null",
    "enable_flexkv": False,
    "enable_hierarchical_cache": False,
    "enable_lmcache": False,
    "enable_unified_cache_external_linker": False,
    "radix_cache_backend": None,
}

# These are taken, but no GPU has run them with this backend; each of `KINDS` adds its own. The value turns each off.
UNTRIED: dict[str, Any] = {"enable_flexkv": False, "enable_unified_cache_external_linker": False}

# Nothing in these models reads a page as rows. Any other gets plain pages, on which such a reader does no harm.
ANY_LAYOUT = frozenset(
    {
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
        "DeepseekV3ForCausalLMNextN",
        "Eagle3DeepseekV2ForCausalLM",
        "Glm4MoeLiteForCausalLM",
        "Glm4MoeLiteForCausalLMNextN",
        "KimiK25ForConditionalGeneration",
        "KimiK3ForConditionalGeneration",
        "KimiK3LinearForCausalLM",
        "KimiLinearForCausalLM",
    }
)


def refuse(reasons: Iterable[str]) -> None:
    if reasons := list(dict.fromkeys(reasons)):
        raise ValueError(f"{NAME} cannot start. " + "; ".join(reasons))


def model_refusals(model: Model) -> Iterator[str]:
    name, config, drop = model.architecture, model.config, f"drop --attention-backend {NAME}"
    if model.attention in KINDS:
        yield from (f"{name} {fault}: {drop}" for fault in KINDS[model.attention].model_faults(model))
    elif model.attention != "mla":
        yield f"{name} does not use MLA: {drop}"
    else:
        try:
            mla.CacheSpec(latent_dim=config["kv_lora_rank"], rope_dim=config["qk_rope_head_dim"])
        except ValueError as error:
            yield f"{name} has keys that the kernels do not take ({error}): {drop}"
        if "mrope_section" in (config.get("rope_parameters") or config.get("rope_scaling") or {}):
            yield f"{name} rotates by a position in time, height and width, and the kernels take only one: {drop}"
        if (layout := mla.settings.cache_layout()) != "plain" and name not in ANY_LAYOUT:
            yield f"MLA_CACHE_LAYOUT is {layout}, but {name} gets only plain pages: unset MLA_CACHE_LAYOUT"


def option_refusals(option: Options, model: Model, drafter: Model | None = None) -> Iterator[str]:
    """`drafter` is the draft model, if it has a checkpoint of its own."""
    yield from _unsupported(option, UNSUPPORTED)
    yield from _unsupported(option, {} if model.attention == "compressed" else ONLY_FOR_V4)
    if option("model_impl") not in (None, "auto", "sglang"):
        yield f"--model-impl {option('model_impl')} builds none of SGLang's MLA layers: drop it"
    yield from _dtypes(option, model, drafter)
    if model.attention in KINDS:
        yield from inner_refusals(option, model)
    else:
        yield from _other_backends(option, model)
        yield from _layout(option)
    if option("speculative_algorithm"):
        yield from _drafting(option, model, drafter)
    if option("enable_two_batch_overlap") and model.config.get("llama_4_scaling"):
        yield "SGLang's split batches leave out this model's query scaling: drop --enable-two-batch-overlap"


def inner_refusals(option: Options, model: Model) -> Iterator[str]:
    """Whatever would lead past the core's kernels, in a backend of SGLang's."""
    kind, layout, page_size = KINDS[model.attention], mla.settings.cache_layout(), mla.settings.page_size()
    if option("attention_backend") != NAME or {_backend(option, "prefill"), _backend(option, "decode")} != {NAME}:
        others = " and ".join(_flag(name) for name in BACKEND_OPTIONS[1:3] if option(name)) or "the others"
        yield f"this model needs one backend for all phases: give --attention-backend {NAME}, and drop {others}"
    for name, default in kind.ROUTES.items():
        if option(name) not in (None, default):
            yield f"{NAME} chooses this model's kernels itself: drop {_flag(name)}"
    if layout != "plain":
        yield f"MLA_CACHE_LAYOUT is {layout}, but SGLang writes this model's cache: unset MLA_CACHE_LAYOUT"
    if page_size not in (None, kind.PAGE_SIZE):
        yield f"MLA_PAGE_SIZE is {page_size}, but SGLang gives this model pages of {kind.PAGE_SIZE}: unset it"
    yield from _unsupported(option, kind.UNSUPPORTED)
    yield from kind.option_refusals(option, model)


def device_refusals(model: Model, arch: str) -> Iterator[str]:
    drop = f"drop --attention-backend {NAME}"
    if model.attention in KINDS and arch != "sm90":
        yield f"off Hopper, SGLang gives this model other kernels and caches than the plugin takes over: {drop}"
    elif not arch.startswith(("sm", "cpu")):
        yield f"SGLang takes other paths off NVIDIA GPUs: {drop}"


def option_warnings(option: Options, model: Model) -> Iterator[str]:
    for name, off in (UNTRIED | (KINDS[model.attention].UNTRIED if model.attention in KINDS else {})).items():
        if option(name) not in (off, None):
            what = f"{_flag(name)} has never been run on a GPU with {NAME} and such a model"
            yield f"{what}: compare its answers with another backend's"


def advise(model: Any, arch: str, layout: str, fp8: bool, drafts: int) -> dict[str, Any]:
    """The entry point of `mla-core info MODEL`, which describes the arguments and the answer."""
    options: dict[str, Any] = {"attention_backend": NAME} | ({"kv_cache_dtype": "fp8_e4m3"} if fp8 else {})
    if drafts and "NEXTN" not in algorithms(model):
        options |= {"speculative_algorithm": "DSPARK", "speculative_dspark_block_size": drafts}
    elif drafts:
        options |= {"speculative_algorithm": "NEXTN", "speculative_num_steps": drafts, "speculative_eagle_topk": 1}
        options |= {"speculative_num_draft_tokens": drafts + 1}
    reasons = [*model_refusals(model), *option_refusals(options.get, model), *device_refusals(model, arch)]
    kind = KINDS.get(model.attention)
    return {
        "refusals": reasons,
        "flags": " ".join(f"{_flag(name)} {value}" for name, value in options.items()),
        "is_known": model.architecture in (kind.ARCHITECTURES if kind else ANY_LAYOUT),
        "format": kind.cache_format(fp8) if kind else "uniform",
        "warning": kind.SLOWER if kind is compressed or (kind and not fp8) else None,
    }


def algorithms(model: Model) -> tuple[str, ...]:
    return compressed.algorithms(model) if model.attention == "compressed" else ALGORITHMS


def drafts_with_mla(drafter: Model | None) -> bool:
    """Any other drafter has a cache of its own kind, and one of SGLang's backends."""
    return drafter is None or drafter.attention != "other"


def _unsupported(option: Options, flags: Mapping[str, tuple[Any, str]]) -> Iterator[str]:
    for name, (off, reason) in flags.items():
        if option(name) not in (off, None):
            yield f"{_flag(name)} is not supported, since {reason}: drop it"


def _dtypes(option: Options, model: Model, drafter: Model | None) -> Iterator[str]:
    if model.dtype == "float32" and option("device") != "cpu":
        yield "the model is float32, which the GPU kernels do not take: use --dtype bfloat16 or float16"
    for name in ("kv_cache_dtype", *["speculative_draft_kv_cache_dtype"] * drafts_with_mla(drafter)):
        if option(name) not in (None, "auto") and CACHE_DTYPES.get(option(name)) not in (model.dtype, "fp8"):
            yield f"a cache in {option(name)} is not supported for {model.dtype}: use {_flag(name)} auto or fp8_e4m3"


def _other_backends(option: Options, model: Model) -> Iterator[str]:
    if (decode := _backend(option, "decode")) != NAME:
        yield f"decoding uses {decode}: use --attention-backend {NAME} or --decode-attention-backend {NAME}"
    elif _backend(option, "prefill") != NAME:
        if option("kv_cache_dtype") == "fp8_e4m3":
            yield "other backends' prefill ignores the scale of an FP8 cache: drop --prefill-attention-backend"
        if (option("dcp_size") or 1) > 1:
            yield "--dcp-size needs one backend for all phases: drop --prefill-attention-backend"
        if model.config.get("llama_4_scaling"):
            yield "other backends' prefill leaves out this model's query scaling: drop --prefill-attention-backend"


def _drafting(option: Options, model: Model, drafter: Model | None) -> Iterator[str]:
    if (algorithm := option("speculative_algorithm")) not in algorithms(model):
        yield f"--speculative-algorithm {algorithm} is not supported: use {' or '.join(algorithms(model))}"
        return
    if (option("speculative_eagle_topk") or 1) > 1:
        if (option("speculative_num_draft_tokens") or 0) > MAX_TREE:
            yield f"a tree holds at most {MAX_TREE} drafts: lower --speculative-num-draft-tokens"
        if (option("dcp_size") or 1) > 1:
            yield "under --dcp-size, a tree's keys would have to move between ranks: use --speculative-eagle-topk 1"
    if option("enable_two_batch_overlap"):
        yield "outside a graph, SGLang fails to split a batch that verifies drafts: drop --enable-two-batch-overlap"
    backends, own = {_backend(option, "prefill")}, option("speculative_draft_attention_backend")
    if drafts_with_mla(drafter):
        backends.add(own or NAME)
        yield from model_refusals(drafter) if drafter else ()
        if drafter and drafter.attention != model.attention:
            yield f"the drafter has {drafter.attention} attention, and the model has not: use another drafter"
        if option("speculative_draft_window_size") is not None:
            yield "an MLA drafter attends to all of its keys: drop --speculative-draft-window-size"
    elif (option("dcp_size") or 1) > 1:
        yield "under --dcp-size, the drafter has to use MLA too: drop --dcp-size"
    elif drafter and own == NAME:
        yield f"the drafter {drafter.architecture} does not use MLA: drop --speculative-draft-attention-backend"
    if backends != {NAME}:
        yield f"speculation needs one backend for all phases: give only --attention-backend {NAME}"


def _layout(option: Options) -> Iterator[str]:
    layout, variable, page_size = mla.settings.cache_layout(), mla.settings.page_size(), option("page_size")
    if variable and page_size and variable != page_size:
        yield f"MLA_PAGE_SIZE is {variable}, but the prefill backend needs {page_size}: unset it"
    if layout == "shuffled" and (size := page_size or variable) and size % 16:
        yield f"the page size is {size}, but the shuffled layout needs a multiple of 16"
    readers = [name for name, off in COPY_ROWS.items() if option(name) not in (off, None)]
    readers += ["prefill_attention_backend"] * (_backend(option, "prefill") != NAME)
    for name in readers if layout != "plain" else ():
        yield f"MLA_CACHE_LAYOUT is {layout}, but {_flag(name)} expects plain pages: unset MLA_CACHE_LAYOUT, or drop it"


def _backend(option: Options, phase: str) -> str | None:
    return option(f"{phase}_attention_backend") or option("attention_backend")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
