"""`forward(input, mask, scale)` and `backward(output_grad, softmax_results, scale)`."""

from steadfuse.integrations.apex.softmax import binding

forward = binding("scaled_masked_softmax_forward")
backward = binding("scaled_masked_softmax_backward")


def get_batch_per_block(query_seq_len: int, key_seq_len: int, batches: int, attn_heads: int) -> int:
    """Callers take the kernels only for row counts that this divides. Ours take any."""
    return 1
