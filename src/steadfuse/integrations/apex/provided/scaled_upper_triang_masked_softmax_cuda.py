"""`forward(input, scale)` and `backward(output_grad, softmax_results, scale)`."""

from steadfuse.integrations.apex.softmax import binding

forward = binding("scaled_upper_triang_masked_softmax_forward")
backward = binding("scaled_upper_triang_masked_softmax_backward")
