"""apex's masked softmax for rows of any length. steadfuse has one for all lengths."""

from steadfuse.integrations.apex.provided.scaled_masked_softmax_cuda import backward, forward

__all__ = ["backward", "forward"]
