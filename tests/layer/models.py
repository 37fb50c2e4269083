"""Small models, and what their attention must give: by transformers, or for Kimi K3 by its formula."""

import functools

import torch
import transformers

LENGTH = 330
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
DENSE = {"first_k_dense_replace": 1, "intermediate_size": 16}
SPARSE = DENSE | {"index_n_heads": 2}

# Each model's attention as its checkpoint has it, but with few heads and a narrow residual stream.
MODELS = {
    "deepseek-v2-lite": ("deepseek_v2", DENSE | {
        "q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    }),
    "deepseek-v3": ("deepseek_v3", DENSE | {"rope_parameters": YARN | MSCALE}),
    "deepseek-v3.2": ("deepseek_v32", SPARSE | {"rope_parameters": YARN | MSCALE}),
    "kimi-k2": ("deepseek_v3", DENSE | {
        "rope_parameters": YARN | MSCALE | {"rope_theta": 5e4, "factor": 32.0, "beta_fast": 1.0},
    }),
    "kimi-linear": ("kimi_linear", DENSE | {"q_lora_rank": None, "layer_types": ["full_attention"]}),
    "glm-4.7-flash": ("glm4_moe_lite", DENSE | {"mlp_layer_types": ["dense"]}),
    "glm-5": ("glm_moe_dsa", SPARSE),
    "minicpm3": ("minicpm3", {"v_head_dim": 64, "intermediate_size": 16}),
    "longrope": ("minicpm3", {"v_head_dim": 64, "intermediate_size": 16, "rope_parameters": {
        "rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192,
        "short_factor": [1 + pair / 4 for pair in range(16)], "long_factor": [9.0] * 16,
    }}),
    "longcat-flash": ("longcat_flash", {
        "num_layers": 1, "ffn_hidden_size": 16, "expert_ffn_hidden_size": 16, "n_routed_experts": 2, "moe_topk": 2,
        "zero_expert_num": 1, "num_hidden_layers": 2,
    }),
    "mistral-small-4": ("mistral4", DENSE | {"rope_parameters": YARN | {
        "factor": 128.0, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 128,
        "llama_4_scaling_beta": 0.1,
    }}),
    "mistral-large-3": ("mistral4", DENSE | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "rope_parameters": YARN | {
        "factor": 36.0, "attention_factor": 1.0, "original_max_position_embeddings": 128, "llama_4_scaling_beta": 0.1,
    }}),
    "neox-yarn": ("deepseek_v3", DENSE | {"rope_interleave": False, "rope_parameters": YARN}),
}  # fmt: skip
KIMI_K3 = {
    "hidden_size": 64, "num_attention_heads": 96, "q_lora_rank": 32, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "max_position_embeddings": 4096, "mla_use_nope": True,
    "mla_use_output_gate": True,
}  # fmt: skip
SMALL = KIMI_K3 | {"num_attention_heads": 2, "mla_use_nope": False}


def random_like(tensor, generator):
    """Values that bfloat16 holds exactly, sized so that attention is far from uniform."""
    values = torch.randn(tensor.shape, generator=generator)
    return (values * tensor.shape[1] ** -0.5 if tensor.ndim == 2 else 1 + values / 4).bfloat16().float()


@functools.cache
def run_transformers(name):
    """A one-layer model, its attention's name, and what went into and came out of that over a prompt and two steps."""
    model_type, options = MODELS[name]
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    tokens = {"vocab_size": 512, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | tokens | {"q_lora_rank": 48} | options)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    prefix, module = next(named for named in model.named_modules() if hasattr(named[1], "kv_b_proj"))
    for parameter in module.parameters():
        parameter.copy_(random_like(parameter, generator))
    model.get_input_embeddings().weight.normal_(generator=generator)
    inputs, outputs, past = [], [], None

    def round_input(_, args, kwargs):
        inputs.append(kwargs["hidden_states"].bfloat16().float())
        return args, kwargs | {"hidden_states": inputs[-1]}

    module.register_forward_pre_hook(round_input, with_kwargs=True)
    module.register_forward_hook(lambda _, args, result: outputs.append(result[0]))
    for ids in torch.randint(512, (1, LENGTH), generator=generator).split([LENGTH - 2, 1, 1], 1):
        past = model.eval()(ids, past_key_values=past, use_cache=True).past_key_values
    return model, prefix, torch.cat(inputs, 1)[0], torch.cat(outputs, 1)[0]


def checkpoint(config):
    hidden, heads, rank = (config[key] for key in ("hidden_size", "num_attention_heads", "q_lora_rank"))
    shapes = {
        "q_a_proj": (rank, hidden), "q_a_layernorm": (rank,), "q_b_proj": (heads * 192, rank),
        "kv_a_proj_with_mqa": (576, hidden), "kv_a_layernorm": (512,), "kv_b_proj": (heads * 256, 512),
        "g_proj": (heads * 128, hidden), "o_proj": (hidden, heads * 128),
    }  # fmt: skip
    generator = torch.Generator().manual_seed(0)
    return {f"{name}.weight": random_like(torch.empty(shape), generator) for name, shape in shapes.items()}


def hidden_states(tokens, seed=1):
    return torch.randn(tokens, 64, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def kimi_k3_formula(tensors, hidden, epsilon=1e-6):
    def project(name, x):
        return x @ tensors[f"{name}.weight"].T

    def norm(name, x):
        return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * tensors[f"{name}.weight"]

    q = project("q_b_proj", norm("q_a_layernorm", project("q_a_proj", hidden))).unflatten(1, (-1, 192))
    latent, shared = project("kv_a_proj_with_mqa", hidden).split([512, 64], 1)
    k, v = project("kv_b_proj", norm("kv_a_layernorm", latent)).unflatten(1, (-1, 256)).split(128, 2)
    scores = torch.einsum("thd,khd->htk", q[..., :128], k) + torch.einsum("thd,kd->htk", q[..., 128:], shared)
    scores = scores * 192**-0.5 + torch.full(scores.shape[1:], -torch.inf).triu(1)
    attended = torch.einsum("htk,khd->thd", scores.softmax(-1), v).flatten(1)
    return project("o_proj", attended * project("g_proj", hidden).sigmoid())
