"""`steadfuse demo`: a small GPT on these ops, beside the same model in plain PyTorch."""
