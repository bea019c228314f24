"""Scaled, masked and causal softmax, with attention sinks."""
