"""The softmax kernels. A row is *held* in registers when it fits, and *streamed* when not."""

from steadfuse.ops.softmax.kernels.backward import (
    held_bwd_kernel,
    sink_grad_kernel,
    streamed_bwd_kernel,
)
from steadfuse.ops.softmax.kernels.forward import held_fwd_kernel, streamed_fwd_kernel

__all__ = [
    "held_bwd_kernel",
    "held_fwd_kernel",
    "sink_grad_kernel",
    "streamed_bwd_kernel",
    "streamed_fwd_kernel",
]
