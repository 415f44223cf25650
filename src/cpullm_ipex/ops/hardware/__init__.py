"""The host's instruction set, cores and memory."""
