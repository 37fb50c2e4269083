"""Kernels that move tokens into and out of the cache, and that translate an engine's indices."""
