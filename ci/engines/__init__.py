"""Starts, probes and times the real engines."""
