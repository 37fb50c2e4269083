"""The least engine around the core: `MLAAttention` in a dense decoder, with chunked prefill and shared pages."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

import mla_core as mla
from ci.models.agreement import LONG_CONTEXT, LONG_STEP_TOKENS, NEW_TOKENS, TOP_TOKENS, Completion

MAX_REQUESTS = 8
STEP_TOKENS = 320  # The gate's second step then holds decodes, an absorbed chunk and an expanded prompt.


@dataclass
class Request:
    completion: Completion
    pages: list[int]
    cached: int = field(init=False)

    def __post_init__(self) -> None:
        self.cached = self.completion.cached_tokens

    @property
    def waiting(self) -> list[int]:
        return (self.completion.prompt + self.completion.tokens)[self.cached :]


class Engine:
    def __init__(self, model: Path, *, layout: str, page_size: int, fp8: bool) -> None:
        self.device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
        self.config = config = json.loads((model / "config.json").read_text())
        tensors = load_file(model / "model.safetensors")
        self.weights = {name: tensor.to(self.device, dtype) for name, tensor in tensors.items()}
        widths = config["kv_lora_rank"], config["qk_rope_head_dim"]
        spec = mla.CacheSpec(page_size, *widths, torch.float8_e4m3fn if fp8 else dtype, layout)
        heads, self.row_pages = config["num_attention_heads"], -(-LONG_CONTEXT // page_size)
        self.free_pages = random.Random(0).sample(range(pages := MAX_REQUESTS * self.row_pages), pages)
        self.builder = mla.MetadataBuilder(spec, heads, MAX_REQUESTS, LONG_STEP_TOKENS, self.device)
        self.finished: list[Request] = []
        self.layers = []
        for layer in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{layer}."
            attention = mla.MLAAttention(config, tensors, prefix=prefix + "self_attn", dtype=dtype, device=self.device)
            cache = mla.KVCache.allocate(spec, pages, self.device, float(tensors.get(prefix + "self_attn.k_scale", 1)))
            cache.storage.view(torch.uint8).fill_(0xFF)  # NaN in every format, so that a stray read shows.
            self.layers.append((prefix, attention, cache))
        print(f"mla_core: {mla.choose_decode(spec, heads, device=self.device, query_dtype=dtype).summary}", flush=True)

    def generate(self, prompts: list[list[int]]) -> list[Completion]:
        requests = [self._admit(prompt) for prompt in prompts]
        while running := [request for request in requests if len(request.completion.tokens) < NEW_TOKENS]:
            self._step(running)
        self.finished += requests
        return [request.completion for request in requests]

    def _admit(self, prompt: list[int]) -> Request:
        """A request takes over the whole pages that it has in common with a finished one."""
        size = self.builder.spec.page_size
        prefixes = (
            old.pages[:count]
            for old in self.finished
            for count in range(1, (len(prompt) - 1) // size + 1)
            if old.completion.prompt[: count * size] == prompt[: count * size]
        )
        shared: list[int] = max(prefixes, key=len, default=[])
        own = [self.free_pages.pop() for _ in range(self.row_pages - len(shared))]
        return Request(Completion(prompt, [], [], len(shared) * size), shared + own)

    def _step(self, requests: list[Request]) -> None:
        """Gives the step's tokens to the requests in order, so a long prompt comes in chunks beside decodes."""
        budget = LONG_STEP_TOKENS if len(requests) == 1 else STEP_TOKENS  # Alone, it keeps nobody waiting.
        chunks: list[list[int]] = []
        for request in requests:
            chunks.append(request.waiting[: budget - sum(map(len, chunks))])
        lengths = [len(chunk) for chunk in chunks]
        table = torch.tensor([request.pages for request in requests], device=self.device)
        step = self.layers[0][1].plan(self.builder, table, lengths, [request.cached for request in requests])

        hidden = self.weights["model.embed_tokens.weight"][[token for chunk in chunks for token in chunk]]
        for prefix, attention, cache in self.layers:
            hidden = hidden + attention(self._norm(hidden, prefix + "input_layernorm"), cache, step)
            inner = self._norm(hidden, prefix + "post_attention_layernorm")
            gate, up = (self._linear(inner, f"{prefix}mlp.{name}_proj") for name in ("gate", "up"))
            hidden = hidden + self._linear(functional.silu(gate) * up, prefix + "mlp.down_proj")
        logprobs = self._linear(self._norm(hidden, "model.norm"), "lm_head").float().log_softmax(-1)

        for request, rows in zip(requests, logprobs.split(lengths), strict=True):
            request.cached += len(rows)
            if not request.waiting:
                values, tokens = (part.tolist() for part in rows[-1].topk(TOP_TOKENS))
                request.completion.tokens.append(tokens[0])
                request.completion.logprobs.append(dict(zip(tokens, values, strict=True)))

    def _norm(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        weight = self.weights[f"{name}.weight"]
        return functional.rms_norm(hidden, weight.shape, weight, self.config["rms_norm_eps"])

    def _linear(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(hidden, self.weights[f"{name}.weight"])
