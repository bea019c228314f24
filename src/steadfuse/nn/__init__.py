"""Modules, with TransformerEngine's arguments where it has the same module."""

from steadfuse.nn.attention import DotProductAttention
from steadfuse.nn.multihead import MultiheadAttention
from steadfuse.nn.softmax import FusedScaleMaskSoftmax

__all__ = ["DotProductAttention", "FusedScaleMaskSoftmax", "MultiheadAttention"]
