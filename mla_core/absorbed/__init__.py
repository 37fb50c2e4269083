"""Absorbed attention: every head attends to the cached latents themselves. For few queries over many keys."""
