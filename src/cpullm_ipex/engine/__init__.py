"""Continuous batching: the scheduler, the block pool, the sampler and the step program."""
