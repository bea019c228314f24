"""Modules, with TransformerEngine's arguments where it has the same module."""

from steadfuse.nn.amax_history import AmaxHistory
from steadfuse.nn.attention import DotProductAttention
from steadfuse.nn.experts import GroupedMLP, MoE
from steadfuse.nn.grouped_linear import GroupedLinear
from steadfuse.nn.linear import Linear
from steadfuse.nn.multihead import MultiheadAttention
from steadfuse.nn.norm import LayerNorm, RMSNorm
from steadfuse.nn.softmax import FusedScaleMaskSoftmax

__all__ = [
    "AmaxHistory",
    "DotProductAttention",
    "FusedScaleMaskSoftmax",
    "GroupedLinear",
    "GroupedMLP",
    "LayerNorm",
    "Linear",
    "MoE",
    "MultiheadAttention",
    "RMSNorm",
]
