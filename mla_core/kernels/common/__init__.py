"""Device functions that every family of kernels shares: one softmax, one mask, one address formula."""
