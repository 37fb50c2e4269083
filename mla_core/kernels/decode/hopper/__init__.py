"""Absorbed attention over a 512 + 64 cache. `kernel.py` has the overview."""
