"""Kernels that merge partial results by their LSEs."""
