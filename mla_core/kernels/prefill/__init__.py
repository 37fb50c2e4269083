"""Expanded attention over ragged requests, once for each family of kernels."""
