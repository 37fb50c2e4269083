"""The sparse models' indexer: its cache, its scores, and the keys that it selects for `sparse_attention`."""
