"""DeepSeek-V4: the kernels of the core, inside SGLang's `dsv4` backend."""
