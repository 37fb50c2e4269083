"""Quantises the indexer's keys and queries, scores the keys, and selects the best."""
