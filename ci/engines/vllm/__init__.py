"""Starts, probes and times vLLM."""
