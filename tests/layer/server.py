import torch

import mla_core as mla


class Server:
    """A layer with a cache of NaN, and shuffled pages for eight requests."""

    def __init__(self, layer, **spec):
        weight = next(layer.parameters())
        self.layer, self.device, self.dtype = layer, weight.device, weight.dtype
        spec = mla.CacheSpec(**{"latent_dim": layer.latent_dim, "rope_dim": layer.rope_dim, "dtype": self.dtype} | spec)
        pages = 8 * 1024 // spec.page_size
        storage = torch.full((pages, spec.page_size, spec.width), torch.nan, device=self.device)
        self.cache = mla.KVCache(spec, storage.to(spec.dtype), scale=0.05)
        self.table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(8, -1).to(self.device)
        self.builder = mla.MetadataBuilder(spec, layer.heads, max_requests=8, max_tokens=2048, device=self.device)

    def step(self, news, prefix_lens):
        """`news` has each request's new hidden states."""
        query_lens = [len(new) for new in news]
        self.last = self.layer.plan(self.builder, self.table[: len(news)], query_lens, prefix_lens)
        out = self.layer(torch.cat(news).to(self.device, self.dtype), self.cache, self.last)
        return out.float().cpu().split(query_lens)

    def serve(self, hidden, cuts):
        """One request, in steps that end at `cuts`."""
        return torch.cat([self.step([hidden[a:b]], [a])[0] for a, b in zip([0, *cuts], cuts, strict=False)])
