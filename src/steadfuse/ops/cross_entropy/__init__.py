"""A linear layer and its cross-entropy, without all of the logits."""
