"""Fused transformer-training ops. Importing this registers `torch.ops.steadfuse`."""

from steadfuse import multi_tensor, nn, optim, quant
from steadfuse.ops.attention.ops import alibi_slopes, attention, explain_attention
from steadfuse.ops.attention.packing import split_packed
from steadfuse.ops.grouped.ops import SwiGLU, grouped_linear, moe
from steadfuse.ops.softmax.ops import softmax

__version__ = "0.1.0"
__all__ = [
    "SwiGLU",
    "alibi_slopes",
    "attention",
    "explain_attention",
    "grouped_linear",
    "moe",
    "multi_tensor",
    "nn",
    "optim",
    "quant",
    "softmax",
    "split_packed",
]
