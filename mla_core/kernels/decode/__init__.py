"""Absorbed attention over the pieces of a plan, once for each family of kernels."""
