"""Gluon building blocks for Hopper: rings of shared memory, barriers and register tricks."""
