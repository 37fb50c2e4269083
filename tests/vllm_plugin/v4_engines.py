"""The engines for DeepSeek-V4, V4.1 and GLM-5.3-Flash, and what is done with each."""

import functools
from dataclasses import dataclass

import torch
import transformers

from ci.engines.vllm import engine as vllm_engine
from ci.engines.vllm.probe import Probe
from ci.models import agreement, deepseek_v4, pooled_keys
from ci.models.glm_flash import glm_flash
from tests.vllm_plugin import drafts
from tests.vllm_plugin.engines import LAZY_CACHE, Engine, Outcome

CHECKPOINTS = {
    "v4-flash": deepseek_v4.v4,
    "v4-flash-mtp": functools.partial(deepseek_v4.v4, mtp=True),
    "v4-pro": functools.partial(deepseek_v4.v4, heads=16, top_k=1024),
    # As the published vocabulary does, this one fills the sampler's first block of 8192, and ends within a later one.
    "v4-pro-whole": functools.partial(deepseek_v4.v4, heads=128, top_k=1024, mtp=True, vocabulary=8192 + 128),
    "v4.1": deepseek_v4.v41,
    "glm-flash": glm_flash,
    "glm-flash-mtp": functools.partial(glm_flash, mtp=True),
}
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 6144,
    "max_num_batched_tokens": pooled_keys.STEP_TOKENS,
    "enable_prefix_caching": True,
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
}
TEXT = {"language_model_only": True}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}, "disable_log_stats": False}
DSPARK = {"speculative_config": {"method": "dspark", "num_speculative_tokens": 4}}

ENGINES = {
    "v4-flash": Engine("v4-flash", LAZY_CACHE),
    "v4-flash-mtp": Engine("v4-flash-mtp", MTP),
    "v4-pro": Engine("v4-pro"),
    "v4-pro-whole": Engine("v4-pro-whole", MTP | LAZY_CACHE),
    "glm-flash": Engine("glm-flash", TEXT),
    "glm-flash-fp8-mtp": Engine("glm-flash-mtp", TEXT | MTP | {"kv_cache_dtype": "fp8_ds_mla"}),
    "v4.1-dspark": Engine("v4.1", TEXT | DSPARK, extras=("audit",)),
    "v4.1-four-bits": Engine("v4.1", TEXT | LAZY_CACHE | {"kv_cache_dtype": "nvfp4_ds_mla"}),
}


def stock(engine):
    """The same checkpoint without the flag, drafts or graphs. On Hopper vLLM has no four bits."""
    options = {"attention_backend": None, "enforce_eager": True}
    options |= {key: value for key, value in engine.options.items() if value in (True, "fp8_ds_mla")}
    return Engine(engine.checkpoint, options)


@dataclass
class Result(Outcome):
    agreement: "agreement.Agreement | None" = None
    layer_errors: dict | None = None


class V4Probe(Probe):
    def describe(self):
        """Of the layers that attend."""
        config, found = self.vllm_config, self.vllm_config.compilation_config.static_forward_context.values()
        own = [layer for layer in found if hasattr(layer, "swa_cache_layer")]
        layers = own or self._layers()
        caches = [layer.kv_cache for layer in (*layers, *(layer.swa_cache_layer for layer in own))]
        return {
            "layers": [type(layer).__name__ for layer in layers],
            "backends": {layer.get_attn_backend().get_name() for layer in layers},
            "heads": {layer.padded_heads if own else layer.num_heads for layer in layers},
            "token_bytes": {cache[0, 0].nbytes for cache in caches if cache.numel()},
            "graphs": config.compilation_config.cudagraph_mode.name,
        }


def audit_layers():
    """Each call also runs the stock layer's attention. The tensors keep a token's largest error, in graphs too."""
    from vllm.forward_context import get_forward_context

    from mla_vllm.backend.compressed import CompressedAttention

    attend, worst = CompressedAttention.forward_mqa, {}

    def attend_twice(layer, q, kv, positions, output):
        attend(layer, q, kv, positions, output)
        super(CompressedAttention, layer).forward_mqa(q, kv, positions, expected := torch.empty_like(output))
        error = worst.setdefault(layer.layer_id, q.new_zeros((), dtype=torch.float32))
        if metadata := get_forward_context().attn_metadata:
            step = metadata[layer.swa_cache_layer.prefix]
            tokens = step.num_decode_tokens + step.num_prefill_tokens
            got, want = (part[:tokens].flatten(1).float() for part in (output, expected))
            errors = ((got - want).norm(dim=1) / want.norm(dim=1)).where(step.is_valid_token[:tokens], 0)
            error.copy_(torch.cat([errors, error[None]]).max())

    CompressedAttention.forward_mqa = attend_twice
    return worst


def run(engine, model, folder):
    config = transformers.PreTrainedConfig.get_config_dict(model)[0]
    errors = audit_layers() if "audit" in engine.extras else {}
    vllm_engine.load_classes(*config["architectures"])
    if "speculative_config" in engine.options:
        drafters = {"deepseek_v4": "DeepSeekV4MTPModel", "deepseek_v41": "DSparkV41DraftModel"}
        vllm_engine.load_classes(drafters.get(config["model_type"], "Glm5NextMTPModel"))
    llm = vllm_engine.start(model, worker_extension_cls=f"{__name__}.V4Probe", **OPTIONS | engine.options)

    def ask(method):
        return llm.collective_rpc(method)[0]

    with torch.inference_mode():
        for error in errors.values():  # Start-up's batches hold junk.
            error.zero_()
    result = Result(ask("describe"), early_kernels=ask("compiled_kernels"), model=model, log=folder / "log")
    for batch in pooled_keys.batches(config.get("index_topk", 512)):
        result.completions += vllm_engine.generate(llm, batch)
    result.late_kernels = ask("compiled_kernels") - result.early_kernels
    result.layer_errors = {layer: float(error) for layer, error in errors.items()}
    if engine.options.get("disable_log_stats") is False:
        result.accepted_drafts = drafts.accepted_shares(llm)
    if not llm.model_config.enforce_eager:
        ask("start_trace")
        vllm_engine.generate(llm, [[8, 9, 10]])
        result.trace = ask("stop_trace")
    if config["model_type"] != "deepseek_v41":
        reference = deepseek_v4.load_reference(model, "cuda" if vllm_engine.ON_GPU else "cpu")
        result.agreement = agreement.compare(reference, result.completions)
        del reference
        torch.cuda.empty_cache()
    print(vars(result) | {"completions": [one.cached_tokens for one in result.completions]}, flush=True)
    return result
