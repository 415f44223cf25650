"""Build the model runner and the engine that serve a patched model."""
