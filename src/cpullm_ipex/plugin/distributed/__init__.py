"""Load one rank's shard of a model."""
