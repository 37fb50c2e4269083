"""Kernels that deal a step's work to the workers, from lengths that stay on the device."""
