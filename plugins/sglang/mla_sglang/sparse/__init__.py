"""DeepSeek-V3.2 and GLM-5: the kernels of the core, inside SGLang's `dsa` backend."""
