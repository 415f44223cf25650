"""Checkpoint readers. They repack one tensor at a time and never requantize its values."""
