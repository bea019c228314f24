"""Indexing and re-laying of tensors, for the planners and kernels of every family."""
