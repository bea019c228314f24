"""`forward(input, scale)` and `backward(output_grad, softmax_results, scale)`."""

from steadfuse.integrations.apex.softmax import binding

forward = binding("scaled_softmax_forward")
backward = binding("scaled_softmax_backward")
