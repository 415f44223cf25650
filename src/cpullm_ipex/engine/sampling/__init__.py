"""Select tokens from logits."""
