"""The scheduler and the KV block pool. They hold integers, never tensors."""
