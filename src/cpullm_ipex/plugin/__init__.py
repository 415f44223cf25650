"""The transformers integration: patching, generation and loading."""
