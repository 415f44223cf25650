"""Lower a transformers model to a step program, and verify the result."""
