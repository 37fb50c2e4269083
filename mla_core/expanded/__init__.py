"""Expanded attention: latents become each head's keys and values first. For many queries."""
