"""Fused transformer-training ops. Importing this registers `torch.ops.steadfuse`."""

from steadfuse import nn
from steadfuse.ops.softmax.ops import softmax

__version__ = "0.1.0"
__all__ = ["nn", "softmax"]
