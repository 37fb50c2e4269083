"""Small generated checkpoints, and how an engine's answers are compared with transformers'."""
