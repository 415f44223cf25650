"""Tensor and pipeline parallelism over several processes or hosts, with torch.distributed."""
