"""What the engine tests stand on, and what the plugin may import. No engine runs here."""

import ast
from pathlib import Path

import pytest

import mla_core

PLUGIN = Path(__file__).parents[2] / "plugins" / "vllm"


def test_the_plugin_uses_only_public_names_of_the_core():
    used = set()
    for path in PLUGIN.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.ImportFrom(module, names) if module.startswith("mla_core"):
                    used |= {f"{module}.{alias.name}".removeprefix("mla_core.") for alias in names}
                case ast.alias(name) if name.startswith("mla_core."):
                    used.add(name.removeprefix("mla_core."))
                case ast.Attribute(ast.Name("mla" | "mla_core"), name):
                    used.add(name)
    assert "decode" in used
    assert used <= set(mla_core.__all__)


@pytest.mark.parametrize("name", ["deepseek", "mtp"])
def test_one_wrong_key_shows_in_the_answers(name, checkpoint):
    from ci import agreement

    reference, faulty = (agreement.load_reference(checkpoint(name)) for _ in range(2))

    def lose_a_key(module, inputs, latents):
        latents[:, 40] = 0

    faulty.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(lose_a_key)
    completions = [agreement.Completion(agreement.batches(512)[0][1], list(range(2, 18)), [], 0)]
    assert agreement.compare(reference, agreement.replay(reference, completions)).worst_gap == 0
    assert agreement.compare(reference, agreement.replay(faulty, completions)).worst_gap > 0.1
