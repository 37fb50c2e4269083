"""Absorbed attention on Hopper. `kernel.py` has the overview."""
