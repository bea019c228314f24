"""The Triton kernels of quantization."""
