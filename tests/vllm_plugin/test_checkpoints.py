"""The engine tests are worth only as much as their checkpoints are sensitive to attention."""

import pytest


@pytest.mark.parametrize("name", ["deepseek", "mtp"])
def test_one_wrong_key_shows_in_the_answers(name, checkpoint):
    from ci.models import agreement

    reference, faulty = (agreement.load_reference(checkpoint(name)) for _ in range(2))

    def lose_a_key(module, inputs, latents):
        latents[:, 40] = 0

    faulty.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(lose_a_key)
    completions = [agreement.Completion(agreement.batches(512)[0][1], list(range(2, 18)), [], 0)]
    assert agreement.compare(reference, agreement.replay(reference, completions)).worst_gap == 0
    assert agreement.compare(reference, agreement.replay(faulty, completions)).worst_gap > 0.1
