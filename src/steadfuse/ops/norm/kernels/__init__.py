"""The Triton kernels of the norms."""
