"""Plain Triton: NVIDIA from SM80, AMD, and the interpreter."""
