"""The torch twins: each op as its plain formula in float32. They specify the kernels and serve the CPU."""
