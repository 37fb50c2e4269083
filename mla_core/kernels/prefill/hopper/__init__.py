"""Expanded attention over ragged requests. `kernel.py` has the overview."""
