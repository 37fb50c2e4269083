"""Starts, probes and times SGLang."""
