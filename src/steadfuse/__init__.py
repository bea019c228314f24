"""Fused transformer-training ops. Importing this registers `torch.ops.steadfuse`."""

from steadfuse import multi_tensor, nn, optim, quant
from steadfuse.integrations.transformers import accelerate, explain_accelerate
from steadfuse.ops.attention.ops import alibi_slopes, attention, explain_attention
from steadfuse.ops.attention.packing import split_packed
from steadfuse.ops.cross_entropy.ops import linear_cross_entropy
from steadfuse.ops.grouped.ops import grouped_linear, moe
from steadfuse.ops.norm.ops import layer_norm, rms_norm
from steadfuse.ops.rope.ops import rope
from steadfuse.ops.softmax.ops import softmax
from steadfuse.ops.swiglu.form import SwiGLU
from steadfuse.ops.swiglu.ops import swiglu

__version__ = "0.1.0"
__all__ = [
    "SwiGLU",
    "accelerate",
    "alibi_slopes",
    "attention",
    "explain_accelerate",
    "explain_attention",
    "grouped_linear",
    "layer_norm",
    "linear_cross_entropy",
    "moe",
    "multi_tensor",
    "nn",
    "optim",
    "quant",
    "rms_norm",
    "rope",
    "softmax",
    "split_packed",
    "swiglu",
]
