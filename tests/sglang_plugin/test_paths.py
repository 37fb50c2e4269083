"""Which path a batch of prefills takes. The engine tests move the break-even, so the real one is tested here."""

from types import SimpleNamespace

import pytest
import torch

import mla_core as mla

metadata = pytest.importorskip("mla_sglang.backend.metadata")

BATCHES = {
    "a long prompt": ([4096], [0], True),
    "a long chunk over a long prefix": ([2048], [30_000], True),
    "many prompts": ([512] * 16, [0] * 16, True),
    "a short extend over a long prefix": ([16], [30_000], False),
    "many short extends": ([32] * 64, [8000] * 64, False),
    "a prompt among many decodes": ([1024] + [1] * 100, [0] + [8000] * 100, False),
    "a long prompt beside a few decodes": ([8000, 1, 1], [0, 2000, 2000], True),
}


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("batch", BATCHES)
def test_only_batches_with_many_queries_to_a_key_are_expanded(batch, heads):
    news, prefixes, expanded = BATCHES[batch]
    backend = SimpleNamespace(spec=mla.CacheSpec(), heads=heads, head_dims=(128, 128), shard=None)
    assert metadata.should_expand(backend, news, prefixes) == expanded


def test_an_idle_ranks_made_up_request_fits_its_row_of_the_table(monkeypatch):
    """Under DP attention it is as long as the other ranks' step. The core would give NaN for a length past the row."""
    modes = pytest.importorskip("sglang.srt.model_executor.forward_batch_info").ForwardMode
    monkeypatch.setenv("MLA_KERNELS", "torch")
    monkeypatch.setenv("MLA_CHECK", "1")
    pool, lens = SimpleNamespace(req_to_token=torch.zeros(5, 128, dtype=torch.int32)), torch.tensor([300])
    batch = SimpleNamespace(forward_mode=modes.EXTEND, req_pool_indices=torch.tensor([0]), seq_lens=lens)
    vars(batch).update(extend_seq_lens=lens, extend_seq_lens_cpu=[300], extend_prefix_lens_cpu=[0])
    spec = mla.CacheSpec(dtype=torch.float32)
    [keys] = metadata.Metadata(
        SimpleNamespace(spec=spec, req_to_token_pool=pool, shard=None, has_adapters=False), batch
    ).parts
    step = mla.MetadataBuilder(spec, 1, 1, 300, "cpu").build(**keys._asdict())
    assert not mla.decode(torch.ones(300, 1, spec.width), mla.KVCache.allocate(spec, 1, "cpu"), step, scale=1).any()
