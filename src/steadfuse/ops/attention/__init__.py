"""Attention: kernels, vendor backends, and the choice between them."""
