"""The replacement for `model.generate`."""
