"""A linear layer whose three products are in FP8."""
