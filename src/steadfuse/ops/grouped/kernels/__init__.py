"""The Triton kernels of grouped products and routing."""
