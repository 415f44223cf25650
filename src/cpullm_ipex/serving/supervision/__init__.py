"""Start, monitor and restart the engine's processes."""
